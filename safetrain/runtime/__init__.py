"""What every layer needs: nested tensors, random streams and ranks."""
