#!/usr/bin/env bash
# From the checkout: sbatch examples/train.sbatch dataset.root=/path/to/OpenImages
#SBATCH --job-name=oidet
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=6
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Three minutes before the time limit, USR1 makes the job save and requeue itself.
srun .venv/bin/python train.py \
  experiment=faster_rcnn_challenge2019_class_aware run_dir=runs/challenge-class-aware "$@"
