# Plain PyTorch's arithmetic; bad batches are still dropped.
dtype: fp32
