# @package _global_
# MMDetection's Open Images runs. for_model/ and for_dataset/ hold what differs among them.
recipe:
  name: published
  global_batch: 64
  micro_batch: 2
  optimizer: sgd
  lr: 0.08
  weight_decay: 1e-4
  warmup_steps: 26000
  warmup_start: 0.015625
  epochs: 12
  min_steps: 0
  decay_epochs: [8, 11]
  repeats: 1
  clip_norm: 35
  augmentation: flip
  repeat_threshold: 0.001
  sampled_classes: 50

model:
  backbone: resnet50
  backbone_weights: https://download.pytorch.org/models/resnet50-0676ba61.pth # IMAGENET1K_V1
  frozen: true
  short_side: 800
  long_side: 1024
  channels: 256
  score_threshold: 0.05
