#!/bin/sh
# Runs a sweep on a node:  sweep.sh NODE NODES SECONDS COMMAND...
#
# A node that is only a suspect is in service, and stays so.
#
# Slurm starts nothing on a drained node. So this lifts the drain inside a maintenance reservation, and drains
# the node again as soon as the sweep runs; a running job survives that. Meanwhile a second reservation, named
# laggard-NODE, tells Laggard that the node is still its own. If this script dies, that one keeps jobs away.
#
# Run it as a Slurm operator, from a folder that the nodes can write. SBATCH_GPUS_PER_NODE, SBATCH_PARTITION
# and sbatch's other variables apply.
set -eu
node=$1 nodes=$2 minutes=$(($3 / 60 + 20))
shift 3
hold=laggard-$node sweep=sweep-$node-$$ job=
script=$PWD/$sweep.sh output=$PWD/$sweep.out

reserve() {
    scontrol create reservation ReservationName="$1" Nodes="$2" Duration="$3" StartTime=now \
        Users="$(id -un)" Flags=MAINT,IGNORE_JOBS >/dev/null
}
reason() { scontrol show node "$node" | sed -n 's/^ *Reason=\(.*\) \[[^][]*\]$/\1/p'; }
state() { squeue --noheader --states=PD,R,CF,CG --name="$sweep" --format=%T; }
clean_up() {
    if [ -n "$job" ]; then
        scancel --quiet "$job"
        while [ -n "$(state)" ]; do sleep 1; done
    fi
    scontrol delete ReservationName="$sweep" || true
    rm -f "$script" "$output"
}

why=$(reason)
drained=yes
if ! scontrol show reservation | grep -qF "ReservationName=$hold "; then
    case $why in laggard:*) reserve "$hold" "$node" UNLIMITED ;; *) drained= ;; esac
fi
case $why in laggard:* | '') ;; *) echo "$node is drained by someone else" >&2 && exit 2 ;; esac

trap clean_up EXIT
trap 'exit 143' TERM INT
reserve "$sweep" "$nodes" $((minutes + 30))
printf '#!/bin/sh\nexec "$@"\n' >"$script"
job=$(sbatch --parsable --job-name="$sweep" --reservation="$sweep" --nodelist="$nodes" --exclusive \
    --no-requeue --time="$minutes" --output="$output" "$script" "$@" | cut -d';' -f1)
[ -n "$job" ]
if [ -n "$drained" ]; then
    case $(reason) in laggard:*) scontrol update NodeName="$node" State=RESUME ;; esac
    while case $(state) in PENDING | CONFIGURING) true ;; *) false ;; esac do sleep 1; done
    [ -n "$(reason)" ] || scontrol update NodeName="$node" State=DRAIN Reason="${why:-laggard: sweeping}"
    scontrol delete ReservationName="$hold"
fi

while [ -n "$(state)" ]; do sleep 1; done
cat "$output"
