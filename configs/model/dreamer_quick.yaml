# A Dreamer small enough to learn classic control on a CPU in minutes.
recurrent: 64
blocks: 1
latents: 8
classes: 8
units: 64
layers: 2
channels: 8
bins: 41
image_size: 32
