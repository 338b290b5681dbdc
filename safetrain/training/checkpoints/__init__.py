"""What a checkpoint holds, and how it reaches the disk and comes back."""
