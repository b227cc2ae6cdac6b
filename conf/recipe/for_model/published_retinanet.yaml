# @package _global_
model:
  first_level: 3
  anchor_scale: 4
  head_convs: 4
