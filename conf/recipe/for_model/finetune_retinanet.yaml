# @package _global_
model:
  anchor_scale: 2.5
  head_convs: 1
