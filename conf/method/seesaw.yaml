# @package _global_
defaults:
  - override /sampler: group
  - override /loss: seesaw
