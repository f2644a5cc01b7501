"""What a new process loads. benchmarks/load_time.py times it."""

import os
import subprocess
import sys

import pytest

import ckdsl
from ckdsl.frontend import parsed, parser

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
def test_a_cached_kernel_needs_no_parser_and_no_pass(arch):
    assert ckdsl.loads(TEXT)["count"].compile(arch=arch).binary
    loaded = loaded_by(f"ckdsl.loads({TEXT!r})['count'].compile(arch={arch!r})")
    assert "ckdsl.compiler" in loaded and not {"lark", "networkx", "ckdsl.lowering", "elftools"} & set(loaded)


def test_kept_trees_are_few_and_damage_costs_only_a_parse(tmp_path, monkeypatch):
    monkeypatch.setattr(parsed.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(parsed, "_MOST_TREES", 6)
    parses = []
    monkeypatch.setattr(parser, "parse", lambda *given, parse=parser.parse: parses.append(given) or parse(*given))
    assert [parsed.parse(TEXT, path)[0].span.path for path in "aab"] == [*"aab"] and len(parses) == 2
    for file in (tmp_path / "trees").iterdir():
        file.write_bytes(file.read_bytes().replace(b"count", b"mount"))
    assert parsed.parse(TEXT, "a")[0].name == "count" and len(parses) == 3
    for number in range(20):
        assert parsed.parse(TEXT.replace("count", f"k{number}"), "a")[0].name == f"k{number}"
    assert len(os.listdir(tmp_path / "trees")) <= 6
