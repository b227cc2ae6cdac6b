# @package _global_
defaults:
  - override /sampler: instance_repeat_factor
