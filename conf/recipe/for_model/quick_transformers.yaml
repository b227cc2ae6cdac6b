# @package _global_
# A pretrained transformer is ruined by the rates that suit a new head.
recipe:
  lr: 1e-4
  weight_decay: 1e-4
  clip_norm: 0.1

backbone_lr_scale: 0.1

model:
  frozen: true # the backbone
  short_side: 320
  long_side: null # in the model's own proportion; RT-DETR and D-FINE stretch photos to a square
