# @package _global_
model:
  first_level: 2
  anchor_scale: 8
  hidden: 1024
  anchor_samples: 256
  proposals: 1000
  roi_samples: 512
