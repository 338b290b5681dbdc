# @package _global_
# The networks and the training of the authors' current code, for recipe=dreamer on a GPU, with an
# env.id of your own.
defaults:
  - override /model: size200m

model:
  design: official
env:
  action_repeat: 1
  copies: 16
  # 32 replayed steps for each one played.
  steps_per_update: 32
  # Until the buffer holds 1,024 sequences.
  prefill: 2048
  eval_episodes: 4
  eval_explores: true
  max_frames: 1000000
replay:
  capacity: 1000000
  length: 64
  keep_states: true
  newest_first: true
loss:
  vector: 1.0
  continuation: 1.0
  dynamics: 1.0
  representation: 0.1
  free_nats: 1.0
agent:
  laprop: true
  actor_lr: ${optimizer.lr}
  critic_lr: ${optimizer.lr}
  horizon: 15
  imagine_last: ${replay.length}
  # 1 - 1/333.
  discount: 0.996996997
  predict_discount: true
  entropy: 3.0e-4
  slow_critic_rate: 0.02
  replay_critic: 0.3
trainer:
  max_steps: null
  batch_size: 16
  clip_grad_norm: null
  log_every: 100
  eval_every: 5000
  checkpoint_every: 5000
optimizer:
  lr: 4.0e-5
  betas: [0.9, 0.999]
  eps: 1.0e-20
scheduler:
  name: constant
  warmup_steps: 1000
