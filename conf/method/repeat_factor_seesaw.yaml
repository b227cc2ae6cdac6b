# @package _global_
defaults:
  - override /sampler: repeat_factor
  - override /loss: seesaw
