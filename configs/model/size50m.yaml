# DreamerV3's published size50m.
recurrent: 4096
blocks: 8
latents: 32
classes: 32
units: 512
layers: 3
channels: 32
bins: 255
image_size: 64
