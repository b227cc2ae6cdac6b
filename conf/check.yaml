defaults:
  - common
  - _self_
  - recipe: null
  - dataset: toy
  - override recipe: null # a dataset names its recipe, which only training has use for

photos: true # decode every photo
out: runs/check-${dataset.name}
