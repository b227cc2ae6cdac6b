# @package _global_
model:
  anchor_scale: 2.5
