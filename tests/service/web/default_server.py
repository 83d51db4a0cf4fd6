"""`laggard serve` as a user first starts it: in its database's folder, with no token."""

import os
import sys
from contextlib import chdir, contextmanager

from tests.service.live import Process


@contextmanager
def default_server(folder, *flags):
    env = {name: value for name, value in os.environ.items() if not name.startswith("LAGGARD_")}
    command = [sys.executable, "-m", "laggard", "serve", "--port", 0, *flags]
    with chdir(folder):
        process = Process(command, folder / "server.log", env)
    try:
        process.says("changes need the token in")
        yield process
    finally:
        process.kill()
