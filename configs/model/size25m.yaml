# DreamerV3's published size25m.
recurrent: 3072
blocks: 8
latents: 32
classes: 24
units: 384
layers: 3
channels: 24
bins: 255
image_size: 64
