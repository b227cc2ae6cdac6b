# The groups of config files, for every command. A later one replaces the values of an earlier one.
# The settings and their defaults are in the schema, which `oidet settings` prints. oidet chooses
# the options that a command leaves open.
defaults:
  - _self_
  - recipe: null
  - recipe/for_model: null
  - recipe/for_dataset: null
  - recipe/for_both: null
  - dataset: null
  - model: null
  - sampler: null
  - loss: null
  - logger: null
  - experiment: null
  - method: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra: # oidet writes the run directory, so Hydra writes nothing
  run:
    dir: .
  sweep:
    subdir: .
  output_subdir: null
  job:
    chdir: false
