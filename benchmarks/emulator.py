"""Emulates 16,384 GPUs into Parquet as a whole process, and compares its time with the time emulated.

python -m benchmarks.emulator [STEPS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES = 2048


def main(steps):
    for scenario in ("healthy", "mixed"):
        with tempfile.TemporaryDirectory() as folder:
            options = ["--nodes", str(NODES), "--steps", str(steps), "--out", folder, "--json"]
            before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
            output = subprocess.check_output(
                [sys.executable, "-m", "laggard", "simulate", scenario, *options]
            )
            wall_s, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
            written = sum(path.stat().st_size for path in Path(folder).iterdir())
        run = json.loads(output)
        cpu_s = used.ru_utime + used.ru_stime - before.ru_utime - before.ru_stime
        print(
            f"{scenario}: {run['gpus']:,} GPUs, {steps} steps of {run['seconds'] / steps:.1f} s, "
            f"{sum(run['rows'].values()):,} rows ({written / 1e9:.2f} GB) "
            f"in {wall_s:.1f} s ({cpu_s:.1f} s of CPU): "
            f"{run['seconds'] / wall_s:.0f}x real time; peak memory so far {used.ru_maxrss / 2**20:.2f} GiB"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
