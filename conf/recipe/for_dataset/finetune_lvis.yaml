# @package _global_
model:
  score_threshold: 1e-4 # a rare class among 1,203 seldom scores higher than the usual threshold
