import json
import subprocess
from pathlib import Path

import numpy as np


def simgrid_finish_times(python, cases):
    """For (links, capacity, sizes, starts) cases: all flows' ends, and SimGrid's CPU time less its set-up."""
    names = ("links", "capacity", "sizes", "starts")
    given = [{name: array.tolist() for name, array in zip(names, case, strict=True)} for case in cases]
    script = Path(__file__).with_name("simgrid_flows.py")
    ran = subprocess.run([python, script], input=json.dumps(given), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    answer = json.loads(ran.stdout)
    return np.array(answer["ends"]), answer["cpu_seconds"]
