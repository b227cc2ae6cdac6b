# @package _global_
defaults:
  - override /recipe: published
  - override /dataset: oi_v6
  - override /model: faster_rcnn
  - override /sampler: group

published: # by MMDetection
  mAP: 0.516
  protocol: mmdet

trainer:
  precision: 32
