#!/usr/bin/env bash
# Installs the Debian packages given, and starts none of their servers.
set -euo pipefail

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

dpkg -s "$@" >/dev/null 2>&1 && exit
# Debian would start them on every address. The tests start their own, on loopback.
if [ ! -e /usr/sbin/policy-rc.d ]; then
    printf '#!/bin/sh\nexit 101\n' | as_root install /dev/stdin /usr/sbin/policy-rc.d
    trap 'as_root rm /usr/sbin/policy-rc.d' EXIT
fi
as_root apt-get -qq update
as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
