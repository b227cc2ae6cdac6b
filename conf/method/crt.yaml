# @package _global_
# Classifier retraining within one run, so that it takes as many steps as the other methods.
defaults:
  - override /sampler: group

retrain_classifier: 0.25
