# @package _global_
model:
  head: probe
  anchor_scale: 3.5
  hidden: 256
  anchor_samples: 64
  proposals: 100
  roi_samples: 64
