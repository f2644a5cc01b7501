"""A process that is told to stop takes its compilers with it, and one that runs for long does not grow."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ckdsl
from ckdsl.frontend import SourceModule
from ckdsl.runtime import module

SLOW = "kernel f(x: f32[N]) -> (y: f32[N]):\n    grid i in range(0, N, 8192)\n    t = x[i:i + 8192]\n"
SLOW += "".join(f"    t = sin(t) + {n}.5\n" for n in range(24)) + "    y[i:i + 8192] = t\n"
CONFIGS = [{"arch": "gfx942", "signature": {"data_type": "bf16", "hdim_q": size}} for size in (88, 104, 120)]
COMMANDS = {
    "threads": ["-m", "ckdsl", "compile", "slow.ckd", "--arch", "gfx942,gfx90a,gfx950"],
    "processes": ["-m", "ckdsl", "compile", "configs.json", "-o", "."],
    "python": ["-c", "import ckdsl; ckdsl.load('slow.ckd')['f'].compile(arch='gfx942')"],
}


def processes_in(folder):
    """The command lines of those whose TMPDIR lies in the folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"TMPDIR={folder}".encode() in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_bytes())
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("command", "number"),
    [
        ("threads", signal.SIGINT),
        ("python", signal.SIGTERM),
        ("processes", signal.SIGINT),
        pytest.param("threads", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("python", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("processes", signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_hipcc_at_once_and_leaves_no_folder(tmp_path, command, number):
    (tmp_path / "slow.ckd").write_text(SLOW)
    (tmp_path / "configs.json").write_text(json.dumps(CONFIGS))
    (scratch := tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [sys.executable, *COMMANDS[command]],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch), "CKDSL_CACHE": str(tmp_path / "cache")},
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: any(b"-cc1" in line for line in processes_in(scratch)), 120)
        process.send_signal(number)
        wait_until(lambda: process.poll() and not processes_in(scratch), 3)
        assert not list(scratch.iterdir())
    finally:
        process.kill()


KILLED = """
import os, signal, subprocess, sys
from ckdsl.backends.rocm.scratch import scratch_folder

def die_at(moment):
    if moment == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)

with scratch_folder() as scratch:
    (scratch.path / "source").touch()
    die_at("before a command")
    scratch.run("true", ["true"], os.environ, 60)
    die_at("after a command")
    subprocess.Popen.__enter__ = lambda process: die_at("as a command starts")
    scratch.run("sleep", ["sh", "-c", "sleep 60 & wait"], os.environ, 60)
"""


@pytest.mark.parametrize("moment", ["before a command", "as a command starts", "after a command"])
def test_a_process_killed_at_any_moment_of_a_build_leaves_nothing(tmp_path, moment):
    done = subprocess.run([sys.executable, "-c", KILLED, moment], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == -signal.SIGKILL
    wait_until(lambda: not processes_in(tmp_path) and not any(tmp_path.iterdir()), 10)


@pytest.mark.parametrize(("texts", "most"), [(1, 1), (12, 4)], ids=["one text", "new texts"])
def test_loading_a_function_for_each_call_keeps_few_of_them(monkeypatch, texts, most):
    monkeypatch.setattr(module, "MOST_KERNELS", 4)
    kernel = ckdsl.loads("kernel f[G = None]() -> (y: i32[]):\n    y[...] = G()")["f"]
    for call in range(12):
        function = ckdsl.loads(f"fn g():\n    return {call % texts}", f"fresh{texts}.ckd")["g"]
        assert kernel(G=function, y=np.zeros((), np.int32), arch="cpu") == call % texts
    gc.collect()
    assert sum(type(x) is SourceModule and x.path == f"fresh{texts}.ckd" for x in gc.get_objects()) <= most
