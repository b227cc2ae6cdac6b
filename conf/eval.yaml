defaults:
  - common
  - running
  - _self_
  - recipe: null
  - dataset: toy # without dataset=..., the one that the checkpoint was trained on
  - logger: local
  - override recipe: null # a dataset names its recipe, which only training has use for

checkpoint: ???
split: null # by default the dataset's validation split
submission: false # predict on every photo of the split and write submission.csv, without scoring
micro_batch: 4
trust_code: false # let the checkpoint import and run the user's classes that it was trained with

model: # null keeps the checkpoint's
  score_threshold: null
  soft_nms: null
  flip: null
  max_detections: null
  norcal: null # NorCal's exponent; auto chooses it on training photos
