# @package _global_
# DreamerV3 on a gymnasium environment; a quick default that learns CartPole-v1.
defaults:
  - /model: dreamer_quick
  - _self_

trainer_class: safetrain.recipes.world_model.trainer.DreamerTrainer
env:
  id: CartPole-v1
  float_images: true
  # On CartPole each imagined step then covers twice the time, which shows the cart's slow drift.
  action_repeat: ${safetrain.for:${env.id},{CartPole-v1:2},1}
replay:
  capacity: 100000
  length: 12
loss:
  vector: 30.0
  continuation: 5.0
agent:
  actor_lr: 1.5e-3
  critic_lr: 3.0e-3
  horizon: 12
  imagine_last: 8
  discount: 0.99
  entropy: 3.0e-3
  slow_critic_rate: 0.1
trainer:
  # Given a budget, that ends the run: it is spent before it has paid for an update a frame.
  max_steps: ${oc.select:env.max_frames,1000}
  batch_size: 16
  clip_grad_norm: 100
  eval_every: 200
  checkpoint_every: 200
  monitor: eval_return
optimizer:
  lr: 4.0e-3
  betas: [0.9, 0.99]
scheduler:
  name: linear
