# @package _global_
# Crafter for 1M steps, for recipe=dreamer. It needs `pip install crafter`.
defaults:
  - dreamer_official
  - _self_

env:
  id: crafter/Reward-v1
  copies: 1
  steps_per_update: 2
  prefill: 1088
trainer:
  eval_every: 25000
  checkpoint_every: 25000
