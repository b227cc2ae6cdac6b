# @package _global_
defaults:
  - override /sampler: class_aware
  - override /loss: seesaw
