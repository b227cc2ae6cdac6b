# @package _global_
# The baseline for method=efl.
defaults:
  - override /model: retinanet
  - override /sampler: group
  - override /loss: focal
