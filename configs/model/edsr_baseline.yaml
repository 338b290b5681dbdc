# The published EDSR baseline: 1.4 million parameters.
architecture: edsr
scale: 2
width: 64
blocks: 16
res_scale: 1.0
