"""Loss scaling, and optimizers that are safe in 16 bits."""
