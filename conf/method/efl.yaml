# @package _global_
defaults:
  - override /model: retinanet
  - override /sampler: group
  - override /loss: efl
