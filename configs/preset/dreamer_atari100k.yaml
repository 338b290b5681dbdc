# @package _global_
# Atari for 100,000 actions, for recipe=dreamer. It needs `pip install ale-py`.
defaults:
  - dreamer_atari
  - _self_

model:
  image_size: 64
env:
  kwargs:
    obs_type: rgb
    repeat_action_probability: 0.0
    full_action_space: false
  copies: 1
  steps_per_update: 4
  prefill: 1088
  max_frames: 400000
replay:
  capacity: 100000
trainer:
  eval_every: 5000
  checkpoint_every: 5000
