"""What can be checked of `make test-gpu` on any machine."""

import subprocess
import sys

from tests.support import ROOT

ON_CPU = """
import sys, unittest
from tests.gpu.cuda_paths import CudaPaths
CudaPaths.device = "cpu"
names = [name for name in dir(CudaPaths) if name.startswith(("test_workers", "test_the_sweep"))]
sys.exit(not unittest.TextTestRunner().run(unittest.TestSuite(map(CudaPaths, names))).wasSuccessful())
"""


def test_it_skips_with_a_reason():
    command = ["make", "test-gpu", f"PYTHON={sys.executable} -S"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0 and "skipped" in ran.stderr and "has no torch" in ran.stderr


def test_the_checks_that_need_no_stream_pass_on_cpu(torch_python):
    ran = subprocess.run([torch_python, "-c", ON_CPU], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0 and "Ran 2 tests" in ran.stderr, ran.stderr
