# @package _global_
# The toy set's own values are for a tiny model that starts from scratch.
recipe:
  lr: 1e-4

model:
  short_side: 128
  long_side: null
