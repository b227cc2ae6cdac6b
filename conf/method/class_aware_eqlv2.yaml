# @package _global_
defaults:
  - override /sampler: class_aware
  - override /loss: eqlv2
