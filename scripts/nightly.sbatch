#!/usr/bin/env bash
# A fuzz run as a Slurm job array, one shard per task. docs/nightly.md shows how to merge the shards.
#   sbatch [SBATCH OPTIONS] scripts/nightly.sbatch DIR [OPTIONS OF karat fuzz]
# DIR has to be on a file system that the nodes share. KARAT names the program if it is not build/bin/karat.
# To submit only some tasks again, set SHARDS to the size of the first array.
#SBATCH --job-name=karat
#SBATCH --array=0-7
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --time=8:30:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=karat-%A_%a.log
set -euo pipefail

: "${SLURM_ARRAY_TASK_ID:?submit this script with sbatch}"
out=${1:?the first argument is the folder for reports and failures}
shift

# Slurm's SIGTERM has to reach karat itself, which then writes its report. A requeued task goes on from it.
exec "${KARAT:-build/bin/karat}" fuzz --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}" \
  --out "$out" --resume "$@"
