# DreamerV3's published size12m.
recurrent: 2048
blocks: 8
latents: 32
classes: 16
units: 256
layers: 3
channels: 16
bins: 255
image_size: 64
