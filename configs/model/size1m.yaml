# DreamerV3's published size1m.
recurrent: 512
blocks: 8
latents: 32
classes: 4
units: 64
layers: 3
channels: 4
bins: 255
image_size: 64
