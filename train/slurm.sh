#!/usr/bin/env bash
# sbatch train/slurm.sh --preset llama3-8b --parallel fsdp --data_path corpus.bin --out_dir /shared/run
#
# Five minutes before the time limit Slurm signals every rank. They save and exit, and the job goes back into
# the queue, to resume from that step. Activate minilm's environment first; sbatch's options override these.
#SBATCH --job-name=minilm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# A task for each rank, and no torchrun: that would die of the signal, and Slurm would end its workers unsaved.
# shellcheck disable=SC2016
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=120 bash -c \
  'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec minilm pretrain "$@"' minilm "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
