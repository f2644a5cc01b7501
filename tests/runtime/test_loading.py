"""What a new process loads. benchmarks/load_time.py times it."""

import os
import subprocess
import sys

import pytest

import ckdsl

TEXT = "kernel count() -> (y: i32[N]):\n    grid i in range(N)\n    y[i] = i\n"


def loaded_by(statement):
    script = f"import sys, ckdsl\n{statement}\nprint(*sys.modules, *open('/proc/self/maps'))"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_importing_loads_neither_torch_nor_a_gpu_library():
    assert "numpy" not in loaded_by("")
    loaded = loaded_by("from ckdsl import *")
    libraries = [os.path.basename(name) for name in loaded if name.startswith("/")]
    assert "ckdsl.runtime.driver" in loaded and not {"torch", "cupy", "cuda.bindings", "rocm.bindings"} & set(loaded)
    assert libraries and not [name for name in libraries if name.startswith(("libcu", "libnv", "libamd", "libtorch"))]


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_a_cached_kernel_needs_no_pass(arch):
    assert ckdsl.loads(TEXT)["count"].compile(arch=arch).binary
    loaded = loaded_by(f"ckdsl.loads({TEXT!r})['count'].compile(arch={arch!r})")
    assert "ckdsl.compiler" in loaded and not {"networkx", "ckdsl.lowering", "elftools"} & set(loaded)
