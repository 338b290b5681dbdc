# @package _global_
# The EDSR paper's training, for recipe=edsr with data.train=DIV2K.
defaults:
  - override /model: edsr_baseline

data:
  patch: 48
  candidates: 1
  shuffle_channels: false
trainer:
  max_steps: 300000
  batch_size: 16
  workers: 4
  log_every: 100
  eval_every: 5000
  checkpoint_every: 5000
optimizer:
  lr: 1.0e-4
scheduler:
  name: step
  milestones: [200000]
  gamma: 0.5
