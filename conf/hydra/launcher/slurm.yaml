# python train.py -m hydra/launcher=slurm hydra.launcher.partition=NAME sampler=group,class_aware
defaults:
  - submitit_slurm

nodes: 4
tasks_per_node: 8 # one for each GPU
gpus_per_node: 8
cpus_per_task: 6
timeout_min: 1440
signal_delay_s: 180
max_num_timeout: 20 # a job that runs out of time is requeued, and resumes
