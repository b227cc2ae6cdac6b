defaults:
  - common
  - running
  - _self_
  - recipe: quick
  - dataset: toy
  - model: faster_rcnn
  - sampler: class_aware
  - loss: standard
  - logger: local
  - optional recipe/for_model: ${recipe}_${model}
  - optional recipe/for_dataset: ${recipe}_${dataset}
  - optional recipe/for_both: ${recipe}_${model}_${dataset}
  - method: null # a sampler with a loss, so that one sweep can list some pairs and not all
  - experiment: null

seed: 0
global_batch: ${recipe.global_batch} # images for each optimiser step, over all devices
micro_batch: null # images whose losses are normalised together; by default the recipe's
micro_batches_per_pass: auto # at most so many share a forward pass; auto is 4 on a large GPU, else 1
compile: false # torch.compile for the dense parts of the training step
group_of: keep # keep, ignore or drop
ema: null # a decay such as 0.999 scores and keeps a running average of the weights
retrain_classifier: 0 # the last share of the steps, in which only the classifier trains
backbone_lr_scale: 1 # the backbone learns at this times the rate of the rest
layer_decay: 1 # and each of its layers at this times the rate of the next
feature_cache_gb: 10 # disk for a frozen backbone's output on a CPU; 0 keeps none
init_from: null
checkpoint_minutes: 15
resume_lr_scale: null # after a divergence, 0.5 goes on from the checkpoint at half the rate
max_unreadable: 100 # distinct training photos that may be skipped
published: null

# Each takes a _target_; null is the recipe's.
augmentation: null # also flip, multi_scale, jitter, ssd, none, or a list
optimizer: null
parameter_groups: null
schedule: null

model:
  head: null # Faster R-CNN's second stage: standard, tsd, or a _target_
  soft_nms: false
  flip: false
  max_detections: null # on a photo; by default 300 on LVIS, and otherwise the model's own number
  norcal: null # NorCal's exponent; auto chooses it on training photos after the last step

trainer:
  precision: auto # bf16-mixed on a GPU that has it, otherwise 32
  max_steps: null
  max_epochs: null
  check_val_every_n_epoch: auto # each epoch, but at least 200 steps apart
  log_every_n_steps: 20
