"""Running in fp16 a model that was trained in fp32."""
