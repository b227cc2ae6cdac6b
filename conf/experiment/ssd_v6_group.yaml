# @package _global_
defaults:
  - override /recipe: published
  - override /dataset: oi_v6
  - override /model: ssd
  - override /sampler: group

published: # by MMDetection
  mAP: 0.354
  protocol: mmdet

trainer:
  precision: 32
