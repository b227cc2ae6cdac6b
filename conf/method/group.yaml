# @package _global_
defaults:
  - override /sampler: group
