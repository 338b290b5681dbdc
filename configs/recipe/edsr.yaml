# @package _global_
# EDSR super-resolution; a quick default that needs no download.
defaults:
  - /model: edsr_quick
  - _self_

trainer_class: safetrain.recipes.super_resolution.trainer.SuperResolutionTrainer
data:
  patch: 24
  candidates: 4
  shuffle_channels: true
trainer:
  max_steps: 1200
  batch_size: 8
  eval_every: 500
  checkpoint_every: 500
  monitor: psnr
optimizer:
  lr: 1.0e-3
scheduler:
  name: one_cycle
