# @package _global_
# Continuous actions, for recipe=dreamer: swing Pendulum-v1 up and hold it there.
env:
  id: Pendulum-v1
  action_repeat: ${safetrain.for:${env.id},{Pendulum-v1:2},1}
agent:
  discount: 0.97
