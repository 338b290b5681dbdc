"""What a replay restores."""
