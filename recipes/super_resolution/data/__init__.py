"""Pictures on disk, and the training and evaluation data made from them."""
