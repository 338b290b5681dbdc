# The published lightweight SwinIR: 0.9 million parameters.
architecture: swinir
scale: 2
width: 60
groups: 4
blocks: 6
heads: 6
window: 8
mlp_ratio: 2
