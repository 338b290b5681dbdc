# The root of every run's config. Each later group is applied over those before it, and the command
# line over all. The keys and their defaults are the dataclasses of training/config/schema.py.
defaults:
  - _self_
  - precision: null
  - optimizer: null
  - recipe: null
  - preset: null

trainer: {}
precision: {}
optimizer: {}
scheduler: {}
