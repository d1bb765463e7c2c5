#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

# Usage: sbatch [--gpus-per-node=8] train.sbatch python train.py
#
# srun starts one trainit on each node, and that starts a rank for each GPU. With more tasks a
# node, each task is one rank instead. Hosts, ranks and ports all come from Slurm's variables.

# Other users share these hosts, so the nodes prove a secret to each other. srun passes it on.
TRAINIT_TOKEN=$(head -c 32 /dev/urandom | base64)
export TRAINIT_TOKEN

srun trainit --nproc-per-node auto -- "$@"
