# @package _global_
defaults:
  - override /recipe: published

dataset:
  name: oi_v6
  root: data/OpenImages
