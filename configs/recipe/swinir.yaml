# @package _global_
# SwinIR super-resolution; a quick default that needs no download.
defaults:
  - /model: swinir_quick
  - _self_

trainer_class: safetrain.recipes.super_resolution.trainer.SuperResolutionTrainer
data:
  patch: 16
  candidates: 4
  shuffle_channels: true
trainer:
  max_steps: 800
  batch_size: 8
  eval_every: 500
  checkpoint_every: 500
  monitor: psnr
optimizer:
  lr: 3.0e-3
scheduler:
  name: one_cycle
