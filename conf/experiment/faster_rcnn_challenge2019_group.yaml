# @package _global_
defaults:
  - override /recipe: published
  - override /dataset: oi_challenge2019
  - override /model: faster_rcnn
  - override /sampler: group

published: # by MMDetection
  mAP: 0.549
  protocol: mmdet

trainer:
  precision: 32
