# @package _global_
# DeepMind Control from its sensors for 1M steps, for recipe=dreamer.
# It needs `pip install dm_control shimmy`.
defaults:
  - dreamer_official
  - _self_
  - override /model: size1m

env:
  id: dm_control/walker-walk-v0
  time_limit: 1000
  steps_per_update: 1
trainer:
  eval_every: 50000
  checkpoint_every: 50000
