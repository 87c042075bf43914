#!/bin/bash
# A job that survives preemption and time limits. Submit it with the flags of a training command:
#   sbatch examples/slurm.sbatch grpo --config run.yaml --output_dir outputs/run
#SBATCH --gpus=1 --time=4:00:00 --requeue --open-mode=append
#SBATCH --signal=B:USR1@600

umbel "$@" --resume_from_checkpoint auto &
trainer=$!

# SIGTERM makes the trainer finish its step and save. Slurm itself requeues a job that it preempts.
trap 'kill -TERM $trainer; wait $trainer; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'wait $trainer; exit' TERM  # Slurm sends this to the trainer too, and a second signal would stop it before it saves.
wait $trainer
