# @package _global_
# Pendulum-v1 from 32x32 frames alone, for recipe=dreamer. Drawing them needs pygame-ce.
env:
  id: Pendulum-v1
  action_repeat: ${safetrain.for:${env.id},{Pendulum-v1:2},1}
  pixels: true
  copies: 8
  steps_per_update: 8
  eval_episodes: 4
loss:
  image: 10.0
agent:
  discount: 0.97
trainer:
  max_steps: 600
