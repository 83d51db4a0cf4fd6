#!/bin/bash
# Runs a command with srun, and requeues the job only if a restart is likely to help:
#
#   sbatch --nodes=8 requeue.sbatch torchrun ... train.py
# Add your other options as #SBATCH lines, so that a job that takes over from this one has them too.
#
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
restarts=${SLURM_RESTART_COUNT:-0}
log=attempt-$SLURM_JOB_ID-$restarts.log
# The id of an array's last task stands for the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

srun --kill-on-bad-exit "$@" 2>&1 | tee "$log"
status=${PIPESTATUS[0]}
if [ "$status" -eq 0 ] || [ "$restarts" -ge "${MAX_RESTARTS:-3}" ]; then
    exit "$status"
fi

advice=$(laggard replay "$log" --restart-check)
answer=$?
echo "$advice"
case $answer in
0) scontrol requeue "$job" ;;
4)
    # Slurm changes the nodes to leave out only while a job is pending, and a requeue kills this script.
    # So a new job takes over, which starts when this one has ended.
    nodes=$(echo "$advice" | sed -n 's/^Exclude: //p')
    export LEFT_OUT=${LEFT_OUT:+$LEFT_OUT,}$nodes MAX_RESTARTS=$((${MAX_RESTARTS:-3} - restarts - 1))
    sbatch --nodes="$SLURM_JOB_NUM_NODES" --exclude="$LEFT_OUT" --dependency="afterany:$job" "$0" "$@"
    ;;
esac
exit "$status"
