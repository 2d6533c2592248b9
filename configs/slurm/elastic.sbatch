#!/bin/bash
# An elastic job that goes on when a node fails, and queues again when its time is up:
#   sbatch elastic.sbatch muster-train --model ... --global-batch-size 64 \
#     --checkpoint-dir saved --checkpoint-every 100 --keep-checkpoints 3
#SBATCH --nodes=2-4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# srun passes the signal on to the launchers, and the ranks save and stop.
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1

srun --no-kill --kill-on-bad-exit=0 --wait=0 \
  muster launch --num-machines "2:$SLURM_JOB_NUM_NODES" --max-restarts 3 --grace-period 25 "$@" &
step=$!
wait "$step"
status=$?
if $out_of_time; then
  wait "$step"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
