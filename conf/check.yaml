# Training's settings, so that the check shows photos as that run would see them.
defaults:
  - train
  - _self_

photos: true # decode every photo
out: runs/check-${dataset.name}
