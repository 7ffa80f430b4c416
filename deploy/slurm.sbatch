#!/bin/bash
# Runs a program as a Ringleader job on Slurm. Each task is a rank, and task 0 runs the coordinator.
#
#   sbatch deploy/slurm.sbatch ringleader worker --duration 60s

#SBATCH --job-name=ringleader
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
set -euo pipefail

# srun exports the environment to every task, so the nodes need not share a home directory.
RINGLEADER_TOKEN=$(ringleader token --new)
export RINGLEADER_TOKEN

srun --label "$@"
