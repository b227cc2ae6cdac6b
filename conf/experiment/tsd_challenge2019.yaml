# @package _global_
# TSD's head and sampler. The first stage is MMDetection's; docs/published.md lists the differences.
defaults:
  - override /recipe: published
  - override /dataset: oi_challenge2019
  - override /model: faster_rcnn
  - override /sampler: class_aware_tsd

model:
  head: tsd

published:
  by: TSD's authors
  mAP: 0.722
  protocol: tsd

trainer:
  precision: 32
