# @package _global_
# Atari with sticky actions for 200M frames, for recipe=dreamer. It needs `pip install ale-py`.
defaults:
  - dreamer_official
  - _self_

model:
  image_size: 96
env:
  id: ALE/Pong-v5
  kwargs:
    frameskip: 1
    obs_type: grayscale
    repeat_action_probability: 0.25
    full_action_space: true
  wrappers:
    - _target_: safetrain.recipes.world_model.wrappers.AtariFrames
      noops: 30
  action_repeat: 4
  time_limit: 108000
  max_frames: 200000000
replay:
  capacity: 5000000
trainer:
  eval_every: 50000
  checkpoint_every: 50000
