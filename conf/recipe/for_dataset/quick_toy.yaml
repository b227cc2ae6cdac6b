# @package _global_
recipe:
  global_batch: 16
  micro_batch: 8
  lr: 2e-3
  epochs: 1
  min_steps: 700
  repeat_threshold: 0.1
  sampled_classes: 8

model:
  backbone: tiny
  backbone_weights: none
  short_side: 96
  long_side: 128
  channels: 48
  anchor_samples: 32
  proposals: 40
  roi_samples: 24
