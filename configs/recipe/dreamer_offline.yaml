# @package _global_
# DreamerV3's world model alone, trained on a folder of .npz episodes: data.train=DIR.
defaults:
  - /model: dreamer_quick
  - _self_

trainer_class: safetrain.recipes.world_model.trainer.OfflineTrainer
data:
  by_shape: true
replay:
  capacity: 1000000000  # The buffer takes only what the files need.
  length: 16
loss:
  vector: 30.0
trainer:
  max_steps: 1000
  batch_size: 16
  clip_grad_norm: 100
  eval_every: 200
  checkpoint_every: 200
  monitor: open_loop_error
optimizer:
  lr: 4.0e-3
  betas: [0.9, 0.99]
scheduler:
  name: linear
