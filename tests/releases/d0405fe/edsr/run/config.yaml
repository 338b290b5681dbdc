format_version: 1
task: train
recipe: edsr
trainer_class: safetrain.recipes.super_resolution.trainer.SuperResolutionTrainer
trainer_path: null
seed: 0
checkpoint: null
weights: null
input: null
trainer:
  max_steps: 6
  max_epochs: null
  batch_size: 2
  eval_batch_size: null
  workers: 0
  accumulate: 1
  clip_grad_norm: null
  log_every: 1
  eval_every: 3
  checkpoint_every: 500
  keep_checkpoints: 3
  monitor: psnr
  monitor_mode: auto
  device: auto
  compile: false
  strategy: ddp
  loggers: []
  progress: false
precision:
  dtype: fp16
  fp32_modules: []
  fp32_distributions: true
  adam_eps: auto
  loss_scale:
    dynamic: true
    init: 65536.0
    min: 5.960464477539063e-08
    max: 1099511627776.0
    growth_interval: 2000
    hysteresis: 1
  on_overflow: repair
  audit_every: 1000
  max_bad_steps: 100
optimizer:
  name: adam
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  momentum: 0.9
scheduler:
  name: one_cycle
  warmup_steps: 0
  milestones: []
  gamma: 0.1
model:
  architecture: edsr
  scale: 2
  width: 4
  blocks: 1
  groups: null
  res_scale: 1.0
  reduction: null
  heads: null
  window: null
  mlp_ratio: null
  pixel_range: null
  mean: null
data:
  train: /tmp/release/pictures
  eval: /tmp/release/pictures
  patch: 8
  candidates: 4
  shuffle_channels: true
  cache_mb: 512
  reuse: 256
tile:
  size: 256
  margin: 32
