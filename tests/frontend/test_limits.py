"""What is past a limit is refused in little time and memory, and what is large but legal compiles in linear time."""

import itertools
import multiprocessing
import resource
import time
from pathlib import Path

import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.frontend import limits
from ckdsl.ir import affine
from support import ROOT

HEAD = "kernel k(x: f32[N], n: i32) -> (y: f32[N]):\n    grid i in range(0, N, 4)\n    t = x[i:i + 4]\n"
SPARE_BYTES, SECONDS = 256 * 2**20, 10


def numbered(step, count):
    return "".join(step.format(n=n, before=n - 1, indent="    " * n) for n in range(1, count))


LIMITS = {
    "256 KiB": "#" * 300_000,
    "nested more than 100": HEAD + "    z = " + "-" * 500 + "t",
    "nested more than": HEAD + "    z = " + " + ".join(["t"] * 500),
    "nested more": HEAD + "    z = " + "(" * 120_000 + "1" + ")" * 120_000,
    "100 deep": HEAD + numbered("{indent}if n > 0:\n", 300),
    "200 characters": HEAD + "    z = " + "a" * 200_000,
    "256 parameters": f"kernel k({numbered('a{n}: f32[N], ', 300)}): pass",
    "a tensor may have 16 axes": f"kernel k(a: f32[{'N, ' * 17}]): pass",
    "a grid may have 16 axes": f"kernel k(): grid {numbered('a{n} in range(2), ', 18)}",
    "256 lines": HEAD + "schedule default for k:\n" + "    waves 1\n" * 300,
    "extend each other more than 32 deep": HEAD
    + numbered("schedule s{before} for k extends s{n}: pass\n", 40)
    + "schedule default for k extends s0: pass",
    "more than 256 bits": HEAD + "    z = 2 ** 2 ** 99",
    "256 bits": HEAD + "    z = 1 << 10 ** 20",
    "not a valid number": HEAD + "    z = " + "9" * 10_000,
    "too large for a float": HEAD + "    z = 10.0 ** 400",
    "the limit is 1048576 elements": HEAD + "    z = zeros([2 ** 20, 2 ** 20], f32)",
    "is too large": HEAD + "    z = arange(2048)[:, None] + arange(2048)",
    "f32[2097152] is too large": HEAD + "    t = concat([t, t])\n" * 60,
    "the limit is 1024; use a smaller tile": "kernel k(a: f16[1024, 1024]) -> (y: f32[1024, 1024]): y[:] = dot(a, a)",
    "more than 8 axes": HEAD + "    z = t[" + "None, " * 9 + "]",
    "more than 1024 items": HEAD + "    z = 1, 1\n" + "    z = z, z\n" * 60,
    "more than 1000 operations": HEAD + "    n = n * n\n" * 60 + "    require n > 0",
    "nest more than 32 deep": "fn f(a):\n    return f(a)\n" + HEAD + "    f(t)",
    "recursion must end": HEAD + "    f = lambda f: f(f)\n    f(f)",
    "nested too deeply": "fn f(a):\n    return " + "-" * 90 + "f(a)\n" + HEAD + "    f(t)",
    "more than 100000 expressions": "fn g0(a): return a\n"
    + numbered("fn g{n}(a): return g{before}(g{before}(a))\n", 30)
    + f"{HEAD}    g29(t)",
    "more than 20000 operations": "fn d0(x): return sin(x) * x\n"
    + numbered("fn d{n}(x): return differentiate(d{before}, x)[1] * x\n", 14)
    + f"{HEAD}    d13(t)",
    "100000 expressions": HEAD + f"    a = {'1, ' * 1000}\n" + "    z = 2 in a\n" * 1000,
    "has more than 100000": "fn f(a, n):\n"
    + "    if n > 1:\n        if n > 2:\n            return a\n" * 40
    + f"    return a\n{HEAD}    f(t, n)",
    "imports nest more than 32 deep": "from link1 import f",
    "these imports form a cycle": "from ring import f",
}


def generate(text, arch="gfx942", path="limit.ckd"):
    kernel = ckdsl.loads(text, path)["k"].specialize(arch=arch)
    return compiler.generate(kernel.function, kernel.schedule, arch, kernel.variant)


def capped(action):
    """The error that `action` raises, in a process that has little time and memory."""

    def run():
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + SPARE_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS,) * 2)
        with pytest.raises(ckdsl.CompileError) as caught:
            action()
        said.put(str(caught.value)[:2000])

    processes = multiprocessing.get_context("fork")
    said, child = processes.SimpleQueue(), processes.Process(target=run)
    child.start()
    child.join()
    assert child.exitcode == 0
    return said.get()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    generate(f"{HEAD}    y[i:i + 4] = t")  # so that each child has the compiler loaded
    folder = tmp_path_factory.mktemp("limits")
    (folder / "ring.ckd").write_text("from ring import f")
    for n in range(40):
        (folder / f"link{n}.ckd").write_text(f"from link{n + 1} import f")
    return folder


@pytest.mark.parametrize("cause", LIMITS)
def test_a_limit_is_enforced_quickly(cause, folder):
    assert cause in capped(lambda: generate(LIMITS[cause], path=str(folder / "limit.ckd")))


def test_an_endless_file_is_not_read_to_its_end():
    assert "256 KiB" in capped(lambda: ckdsl.load("/dev/zero"))


def test_the_manual_states_every_limit():
    table = (ROOT / "docs/language.md").read_text().partition("## Limits")[2].replace(",", "")
    numbers = {value for name, value in vars(limits).items() if name.isupper()}
    assert all(f" {number}" in table for number in numbers - {limits.FILE_BYTES, limits.TILE_ELEMENTS})


LOOP = """\
    for j in range(0, N, 32):
        kt, vt = k[j + {n}:j + {n} + 32], v[j:j + 32]
        s = where(j + arange(32) < N, dot(qt, kt.T), -inf)
        top = maximum(peak, max(s, 1))
        acc = acc * exp(peak - top)[:, None] + dot(f16(exp(s - top[:, None])), vt)
        peak = top
"""
ARITHMETIC = "    acc = tanh(acc * {n}.5 + sum(acc, 1)[:, None]) - f32(k[i + {n}:i + {n} + 64])\n" * 5


@pytest.mark.parametrize(
    ("arch", "part"), [("gfx942", LOOP), ("sm_90", LOOP), ("gfx942", ARITHMETIC)], ids=["loops", "roles", "arithmetic"]
)
def test_compile_time_grows_about_linearly(arch, part):
    def seconds(count):
        start = time.process_time()
        generate(
            "kernel k(q: f16[N, 64], k: f16[N, 64], v: f16[N, 64]) -> (y: f32[N, 64]):\n    grid i in range(0, N, 64)\n"
            "    qt, acc, peak = q[i:i + 64], zeros([64, 64]), zeros([64])\n"
            f"{numbered(part, count + 1)}    y[i:i + 64] = acc",
            arch,
        )
        return time.process_time() - start

    # The best of three, since one collection of what earlier tests left on the heap can outlast a run.
    usual, large = (min(seconds(count) for _ in range(3)) for count in (1, 10))
    assert large < 35 * usual  # quadratic growth would give 100


def test_a_proof_about_tangled_indices_gives_up():
    text = HEAD + "    n = maximum(n * 2, n + 1) - minimum(n, 5)\n" * 8 + "    y[n] = 1"
    *_, store = ckdsl.loads(text)["k"].specialize(arch="cpu").function.body.ops
    steps = itertools.count()
    assert not affine.is_nonnegative(affine.scalar(store.operands[1]), steps=steps)
    assert affine.PROOF_STEPS < next(steps) < 3 * affine.PROOF_STEPS
