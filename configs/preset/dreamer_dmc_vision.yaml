# @package _global_
# DeepMind Control from pixels for 1M steps, for recipe=dreamer.
# It needs `pip install dm_control shimmy`.
defaults:
  - dreamer_official
  - _self_

env:
  id: dm_control/walker-walk-v0
  pixels: true
  kwargs:
    render_kwargs:
      height: ${model.image_size}
      width: ${model.image_size}
      # The authors watch the quadruped through camera 2.
      camera_id: 0
  time_limit: 1000
  steps_per_update: 4
trainer:
  eval_every: 12500
  checkpoint_every: 12500
