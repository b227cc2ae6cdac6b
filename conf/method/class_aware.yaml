# @package _global_
defaults:
  - override /sampler: class_aware
