# @package _global_
# DreamerV3 as the PyTorch ports train it, after the first release of the authors' code: three Adams
# and a dynamics weight of 0.5. For recipe=dreamer on a GPU. dreamer_official has today's settings.
defaults:
  - override /model: size12m

env:
  action_repeat: 1
  copies: 16
  steps_per_update: 2
replay:
  capacity: 1000000
  length: 64
  keep_states: false
loss:
  vector: 1.0
  continuation: 1.0
  dynamics: 0.5
  representation: 0.1
  free_nats: 1.0
agent:
  actor_lr: 3.0e-5
  critic_lr: 3.0e-5
  horizon: 15
  imagine_last: 64
  discount: 0.997
  entropy: 3.0e-4
  slow_critic_rate: 0.02
  replay_critic: 0.0
trainer:
  max_steps: 500000
  clip_grad_norm: 1000
  log_every: 100
  eval_every: 5000
  checkpoint_every: 5000
optimizer:
  lr: 1.0e-4
  betas: [0.9, 0.999]
scheduler:
  name: constant
