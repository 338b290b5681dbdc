# @package _global_
# DreamerV3 on a gymnasium environment; a quick default that learns CartPole-v1.
defaults:
  - /model: dreamer_quick
  - _self_

# CartPole is lost by a slow drift to the edge, which an action changes less than the model errs.
# The values that are for it alone make the model more exact, and the actor less able to exploit it.
trainer_class: safetrain.recipes.world_model.trainer.DreamerTrainer
env:
  id: CartPole-v1
  float_images: true
  # Each imagined step then covers twice the time.
  action_repeat: ${safetrain.for:${env.id},{CartPole-v1:2},1}
  # Twice the episodes, and so twice the ends to learn the edge from.
  copies: ${safetrain.for:${env.id},{CartPole-v1:32},16}
  steps_per_update: ${safetrain.for:${env.id},{CartPole-v1:32},16}
replay:
  capacity: 100000
  length: 12
  # A state that outlives its sequence knows the cart's position and the pole's angle far better.
  keep_states: ${safetrain.for:${env.id},{CartPole-v1:true},false}
loss:
  vector: 30.0
  continuation: ${safetrain.for:${env.id},{CartPole-v1:10.0},5.0}
  # A free nat would leave that much noise in each imagined step of a game that has none.
  free_nats: ${safetrain.for:${env.id},{CartPole-v1:0.0},1.0}
  dynamics: ${safetrain.for:${env.id},{CartPole-v1:1.0},0.5}
  representation: ${safetrain.for:${env.id},{CartPole-v1:0.3},0.1}
agent:
  actor_lr: 1.5e-3
  critic_lr: 3.0e-3
  horizon: 12
  imagine_last: ${safetrain.for:${env.id},{CartPole-v1:12},8}
  discount: ${safetrain.for:${env.id},{CartPole-v1:0.97},0.99}
  entropy: ${safetrain.for:${env.id},{CartPole-v1:0.02},0.003}
  slow_critic_rate: 0.1
  # The model blurs the edge, so the critic also learns it from real episodes.
  replay_critic: ${safetrain.for:${env.id},{CartPole-v1:0.3},0.0}
trainer:
  # Given a budget, that ends the run: it is spent before it has paid for an update a frame.
  max_steps: ${oc.select:env.max_frames,${safetrain.for:${env.id},{CartPole-v1:700},1000}}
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
