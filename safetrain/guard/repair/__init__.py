"""Finding the module that overflowed."""
