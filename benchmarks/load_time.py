"""The CPU time that a new process takes to get attention's binary from the cache, or from a saved library."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/attention.ckd"
PLAN = "ckdsl.attention.plan(*[numpy.empty((1, 2, 512, 128), 'f2')] * 3, arch=arch)"
CASES = {
    "Python and numpy alone": "",
    "a kernel of one's own": f"ckdsl.load({str(EXAMPLE)!r})['attention'].compile(arch=arch)",
    "ckdsl.attention": f"{PLAN}.kernels()[0].binary",
    "a saved library": PLAN.replace("ckdsl.attention", "ckdsl.Library.open('saved').function(ckdsl.attention)"),
}


def seconds(statement: str, arch: str, folder: str) -> float:
    script = f"import time, numpy, ckdsl\narch = {arch!r}\n{statement}\nprint(time.process_time())"
    # An installed package has its bytecode, and a thread pool's start is no part of loading.
    settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder, "OPENBLAS_NUM_THREADS": "1"}
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=os.environ | settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="gfx942")
    target = parser.parse_args().arch
    with tempfile.TemporaryDirectory() as scratch:
        seconds(
            f"library = ckdsl.Library(); library.add({PLAN}, general=False); library.save('saved')", target, scratch
        )
        for name, case in CASES.items():
            _, *warm = (seconds(case, target, scratch) for _ in range(6))
            print(f"{name:24} {statistics.median(warm):.2f} s")
