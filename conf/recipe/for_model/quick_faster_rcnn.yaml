# @package _global_
model:
  anchor_scale: 3.5
  hidden: 256
  anchor_samples: 128
  proposals: 200
  roi_samples: 96
