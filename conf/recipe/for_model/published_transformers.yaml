# @package _global_
# No run of these models on Open Images is published. These are DETR's own optimiser settings.
recipe:
  optimizer: adamw
  lr: 1e-4
  warmup_steps: 1000
  clip_norm: 0.1
  augmentation: [multi_scale, flip]

backbone_lr_scale: 0.1

model:
  frozen: false
  short_side: null # the model's own
  long_side: null
