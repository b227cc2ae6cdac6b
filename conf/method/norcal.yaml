# @package _global_
defaults:
  - override /sampler: group

model:
  norcal: auto
