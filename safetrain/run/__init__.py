"""``python -m safetrain.run``: runs a script unedited, or compares precisions on it."""
