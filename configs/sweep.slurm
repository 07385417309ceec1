#!/usr/bin/env bash
# sbatch configs/sweep.slurm: one sweep shared among eight tasks. Submit it again to resume.
#SBATCH --array=1-8
#SBATCH --gpus=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=01:00:00

shardiff sweep configs/sweep-llama.json --backend cuda --dir "results/$SLURM_JOB_PARTITION" \
  --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" --devices 0,1,2,3
