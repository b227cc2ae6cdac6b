# @package _global_
defaults:
  - override /sampler: soft_balance
