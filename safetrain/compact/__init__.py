"""``weights="compact"``: bf16 weights that keep the rest of their fp32 masters beside them."""
