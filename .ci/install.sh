#!/usr/bin/env bash
# Sets up a new Debian machine: make, the virtual environment, and the real parts in scripts/parts.py.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(make procps)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
bash .ci/apt-install.sh "${packages[@]}"
make -j 2 .venv/dev parts
