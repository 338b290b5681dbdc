format_version: 1
task: train
recipe: dreamer_offline
trainer_class: safetrain.recipes.world_model.trainer.OfflineTrainer
trainer_path: null
seed: 0
checkpoint: null
weights: null
input: null
trainer:
  max_steps: 6
  max_epochs: null
  batch_size: 4
  eval_batch_size: null
  workers: 0
  accumulate: 1
  clip_grad_norm: 100.0
  log_every: 1
  eval_every: 3
  checkpoint_every: 200
  keep_checkpoints: 3
  monitor: open_loop_error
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
  lr: 0.004
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
  weight_decay: 0.0
  momentum: 0.9
scheduler:
  name: linear
  warmup_steps: 0
  milestones: []
  gamma: 0.1
model:
  recurrent: 8
  blocks: 1
  latents: 2
  classes: 4
  units: 8
  layers: 1
  channels: 2
  bins: 21
  image_size: 8
loss:
  image: 1.0
  vector: 30.0
  reward: 1.0
  continuation: 1.0
  dynamics: 0.5
  representation: 0.1
  free_nats: 1.0
replay:
  capacity: 64
  length: 3
data:
  train: /tmp/release/episodes
  eval: null
  observations: []
