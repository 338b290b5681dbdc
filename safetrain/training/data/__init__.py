"""Batches for training and evaluation: seeded, shared out between ranks, resumable."""
