"""Ready-made training recipes, installed as ``safetrain.recipes``."""
