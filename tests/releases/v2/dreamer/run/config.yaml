format_version: 1
task: train
recipe: dreamer
trainer_class: safetrain.recipes.world_model.trainer.DreamerTrainer
trainer_path: null
seed: 0
checkpoint: null
weights: null
input: null
model_part: null
export_onnx: false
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
  monitor: eval_return
  monitor_mode: auto
  device: auto
  compile: false
  strategy: ddp
  loggers: []
  progress: false
  patience: null
  ema: null
  cuda_graph: auto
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
  weights: fp32
optimizer:
  name: adam
  lr: 0.004
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
  weight_decay: 0.0
  momentum: 0.9
  _target_: null
  kwargs: {}
scheduler:
  name: linear
  warmup_steps: 0
  milestones: []
  gamma: 0.1
  cycle_momentum: false
model:
  recurrent: 8
  blocks: 1
  latents: 2
  classes: 4
  units: 8
  layers: 1
  channels: 8
  bins: 21
  image_size: 32
  design: compact
loss:
  image: 1.0
  vector: 30.0
  reward: 1.0
  continuation: 10.0
  dynamics: 1.0
  representation: 0.3
  free_nats: 0.0
replay:
  capacity: 64
  length: 3
  keep_states: true
  newest_first: false
env:
  id: CartPole-v1
  kwargs: {}
  pixels: false
  action_repeat: 2
  time_limit: 14
  copies: 2
  steps_per_update: 3
  prefill: 8
  eval_episodes: 2
  eval_explores: false
  wrappers: []
  max_frames: null
  float_images: true
agent:
  actor_lr: 0.0015
  critic_lr: 0.003
  horizon: 2
  imagine_last: 12
  discount: 0.97
  return_lambda: 0.95
  entropy: 0.02
  slow_critic_rate: 0.1
  predict_discount: false
  replay_critic: 0.3
  laprop: false
  laprop_clip: 0.3
