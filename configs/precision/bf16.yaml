# bf16 matmuls: fp32's range with fewer digits than fp16.
dtype: bf16
