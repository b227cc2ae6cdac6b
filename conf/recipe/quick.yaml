# @package _global_
# A small backbone, small images and a short schedule, for a CPU or one GPU.
recipe:
  name: quick
  global_batch: 8
  micro_batch: 4
  optimizer: adamw
  lr: 6e-4
  weight_decay: 0.05
  warmup_steps: 40
  warmup_start: 0.05
  epochs: 3
  min_steps: 300
  decay_epochs: null # a cosine
  repeats: 1
  clip_norm: 10
  augmentation: flip
  repeat_threshold: 0.01
  sampled_classes: 50

model:
  backbone: resnet18
  backbone_weights: hf:timm/resnet18.a1_in1k
  frozen: false
  short_side: 288
  long_side: 384
  channels: 64
  first_level: 3
  score_threshold: 0.01
