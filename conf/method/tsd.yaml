# @package _global_
# TSD's head. Its sampler alone is method=class_aware_tsd.
defaults:
  - override /sampler: class_aware

model:
  head: tsd
