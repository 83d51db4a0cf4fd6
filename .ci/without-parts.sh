#!/usr/bin/env bash
# Runs a command as on a machine that has only Python and make: in a copy of the checkout without .tools and
# .git, with an empty environment, and with only make and Debian's essential programs on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch"/{bin,checkout,home}

essential=$(dpkg-query -Wf '${Essential} ${Package}\n' | sed -n 's/^yes //p')
dpkg -L $essential | grep -E '^(/usr)?/bin/.' | xargs ln -sf -t "$scratch/bin" "$(command -v make)"

tar -c --anchored --exclude=./{.git,.tools,.venv,'.*_cache'} . | tar -x -C "$scratch/checkout"
ln -s "$(realpath .venv)" "$scratch/checkout/.venv"

cd "$scratch/checkout"
env -i PATH="$scratch/bin" HOME="$scratch/home" LANG=C.UTF-8 PYTHONPATH="$PWD/src" "$@"
