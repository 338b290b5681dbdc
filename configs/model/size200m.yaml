# DreamerV3's published size200m.
recurrent: 8192
blocks: 8
latents: 32
classes: 64
units: 1024
layers: 3
channels: 64
bins: 255
image_size: 64
