# @package _global_
# The baseline for method=tsd under recipe=finetune, whose own head is the probe.
defaults:
  - override /sampler: class_aware

model:
  head: standard
