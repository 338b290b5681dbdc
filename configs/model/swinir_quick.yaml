# A small SwinIR that trains in minutes on a CPU.
architecture: swinir
scale: 2
width: 32
groups: 2
blocks: 2
heads: 2
window: 8
mlp_ratio: 2
