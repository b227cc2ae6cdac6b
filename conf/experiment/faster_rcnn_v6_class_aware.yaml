# @package _global_
defaults:
  - override /recipe: published
  - override /dataset: oi_v6
  - override /model: faster_rcnn
  - override /sampler: class_aware

published: # by MMDetection
  mAP: 0.6
  protocol: mmdet

trainer:
  precision: 32
