# fp16 matmuls with loss scaling, and repair on overflow.
dtype: fp16
