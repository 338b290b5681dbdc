# The published RCAN: 15 million parameters.
architecture: rcan
scale: 2
width: 64
groups: 10
blocks: 20
reduction: 16
