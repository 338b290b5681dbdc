"""Replays a healthy pass from a CUDA graph. ``steps.py`` has the whole of it in outline."""
