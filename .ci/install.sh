#!/usr/bin/env bash
# Installs the real parts that the tests run against: Debian's packages, and conda-forge's under .tools.
set -euo pipefail
cd "$(dirname "$0")/.."

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

debian() {
    local packages=(chromium git kcat make munge openssl procps prometheus python3-simgrid slurm-client slurmctld slurmd)
    command -v java >/dev/null || packages+=(default-jre-headless)
    command -v mvn >/dev/null || packages+=(maven)
    python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
    dpkg -s "${packages[@]}" >/dev/null 2>&1 && return
    # Debian would start these servers on every address. The tests start their own, on loopback.
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        printf '#!/bin/sh\nexit 101\n' | as_root install /dev/stdin /usr/sbin/policy-rc.d
        trap 'as_root rm /usr/sbin/policy-rc.d' EXIT
    fi
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${packages[@]}" >/dev/null
}

conda() {
    local prefix="$PWD/.tools/$1" program=$2
    shift 2
    [ -x "$prefix/bin/$program" ] || micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@"
}

command -v micromamba >/dev/null || { echo "micromamba is needed, to install from conda-forge" >&2; exit 1; }

(debian && python3 scripts/kafka/broker.py fetch && make .venv/dev) &
system=$!
conda torch torchrun python=3.11 pytorch-cpu=2.13 numpy
conda kube kube-apiserver kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4
conda compose docker-compose docker-compose=5
wait $system
