"""Single-image super-resolution: EDSR, RCAN and SwinIR."""
