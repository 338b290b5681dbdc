# A small EDSR that trains in minutes on a CPU.
architecture: edsr
scale: 2
width: 32
blocks: 4
res_scale: 1.0
