# DreamerV3's published size100m.
recurrent: 6144
blocks: 8
latents: 32
classes: 48
units: 768
layers: 3
channels: 48
bins: 255
image_size: 64
