#!/bin/sh
# Sweeps drained nodes under Slurm:  sweep.sh ID SECONDS NODE PARTNER,...
#
# Slurm starts nothing on a drained node. So this reserves the nodes for maintenance, lifts the drain while
# the reservation keeps other jobs away, and drains the node again as soon as the sweep has its allocation.
# A running job survives a drain, so the node is in service for moments only, and never outside the reservation.
#
# Needs an account that may run `scontrol update` and `scontrol create reservation`.
# SWEEP_PYTHON has PyTorch; SWEEP_LAGGARD is the command on the nodes; SWEEP_GPUS is the GPUs per node.
set -eu
name=laggard-$1 seconds=$2 node=$3 nodes=$4
gpus=${SWEEP_GPUS:-8} minutes=$((seconds / 60 + 20))
output=${SWEEP_OUTPUT_DIR:-$PWD}/$name.out

reason() { scontrol show node "$node" | sed -n 's/^ *Reason=\(.*\) \[[^][]*\]$/\1/p'; }
drain_again() { [ -n "$(reason)" ] || scontrol update NodeName="$node" State=DRAIN Reason="$ours"; }
