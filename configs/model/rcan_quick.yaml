# A small RCAN that trains in minutes on a CPU.
architecture: rcan
scale: 2
width: 32
groups: 2
blocks: 2
reduction: 8
