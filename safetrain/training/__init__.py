"""The Trainer and what it is made of: config, data, updates, checkpoints and ranks."""
