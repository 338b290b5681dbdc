"""Hydra config groups, installed as ``safetrain.configs``."""
