# @package _global_
recipe:
  global_batch: 256
  micro_batch: 8
  lr: 0.04
  weight_decay: 5e-4
  warmup_steps: 20000
  warmup_start: 0.001
  repeats: 3
  clip_norm: null
  augmentation: ssd

model:
  backbone: vgg16
  backbone_weights: https://download.openmmlab.com/pretrain/third_party/vgg16_caffe-292e1171.pth
  frozen: false
  short_side: 300
  long_side: 300
  score_threshold: 0.02
