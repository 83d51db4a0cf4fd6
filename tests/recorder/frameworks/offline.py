"""Turns loopback on, then runs a command. Start it in a new network namespace, under `unshare --net`."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execv(sys.argv[1], sys.argv[1:])
