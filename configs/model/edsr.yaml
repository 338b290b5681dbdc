# The published EDSR: 41 million parameters.
architecture: edsr
scale: 2
width: 256
blocks: 32
res_scale: 0.1
