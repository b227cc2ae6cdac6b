# @package _global_
defaults:
  - override /recipe: published

dataset:
  name: oi_challenge2019
  root: data/OpenImages
