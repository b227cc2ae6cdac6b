# @package _global_
model:
  score_threshold: 0.01
