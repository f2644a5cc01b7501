"""Exported headers check and launch as the Python runtime does."""

import random
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from runtime.stand_in import Listener, with_counter

import ckdsl
from ckdsl import compiler
from ckdsl.cli import main
from ckdsl.runtime import driver
from ckdsl.runtime.arrays import Array, c_strides, describe
from support import F16, F32, ROOT, assert_close, needs_hopper, normal, poisoned, reference_attention

from .exported import STRICT, Exported, Launch, includes, sizes_of, split

# Its names are C's own, and its message tries to leave its string.
AWKWARD = r"""
kernel int(
    char: f32[M, 2 * N], fault: i32[M + 4], stream: f32, *, tensors: i64 = 3, half: f16 = 1.0, flip: bool = false,
    one: f32[],
) -> (errno: f32[M, 2 * N], sums: i64[M] = -2, marks: f16[N] = 1.5):
    require (tensors - 5) // 3 != -1 and (M == 0 or N % M != 3) and not (flip and stream < 0.25), 'é "??/ */ %s'
    grid i in range(0, M, 8), j in range(0, 2 * N, 32)
    assert tensors > 0
    errno[i:i + 8, j:j + 32] = char[i:i + 8, j:j + 32] * (-stream if flip else stream) * f32(half) * one[...]
    atomic_add(sums[i:i + 8], i64(fault[i:i + 8]) * tensors)
"""
PRODUCT = """
kernel product(a: f16[64, K], b: f16[K, 64]) -> (c: f32[64, 64]):
    acc = zeros([64, 64], f32)
    for k in range(0, K, 64):
        at, bt = a[:, k:k + 64], b[k:k + 64]
        acc += dot(at, bt)
    c[...] = acc

schedule default for product:
    at, bt in shared, async, stages 2
"""
ARENA = np.zeros(1 << 22, np.uint8)
START = ARENA.ctypes.data + -ARENA.ctypes.data % 256


class Witness(Listener):
    """Describes a tensor map as mock_cuda.cpp does."""

    def tensor_map(self, address, size, dims, strides, box, swizzle):
        words = [driver._MAP_TYPES[size], driver._SWIZZLES[swizzle], *dims, *strides, *box]
        return struct.pack(f"<Q{len(words)}I", address, *words).ljust(128, b"\0")

    def enqueue(self, function, shape, params, stream):
        self.launches.append((function.binary, (shape[0], shape[3], shape[6]), stream, params))


@pytest.fixture
def both(monkeypatch, tmp_path):
    """Gives a kernel of a library with the header's builds, and the header. They must agree on each call."""

    def prepare(kernel):
        gpu = Witness(kernel.arch)
        gpu.multiprocessors = 4
        monkeypatch.setattr(driver, "_search", lambda ordinal: gpu if ordinal == 0 else ["none here"])
        exported, library = Exported([kernel], ckdsl.export_header(kernel), tmp_path), ckdsl.Library()
        library.add(kernel)

        def comparable(launch):
            """Without the addresses of memory that each runtime keeps for itself."""
            plan = next(x.config for x in kernel.specialization.builds.values() if x.binary == launch.binary)
            arguments = launch.arguments
            arguments = split(arguments, sizes_of(kernel, plan)) if isinstance(arguments, bytes) else list(arguments)
            for place, argument in enumerate(plan.arguments):
                is_pointer = argument.kind in ("address", "tensor_map", "counter")
                if is_pointer and not 0 <= int.from_bytes(arguments[place][:8], "little") - START < ARENA.size:
                    arguments[place] = arguments[place][8:]
            return launch._replace(arguments=arguments)

        def call(**arguments):
            gpu.launches, exported.launches = [], []
            bits = [int(x.view(np.uint16)) if isinstance(x, np.float16) else x for x in arguments.values()]
            in_c = exported(0, *bits)
            try:
                library[kernel.name](**arguments)
            except ckdsl.ArgumentError as error:
                assert in_c is not None and not exported.launches, error
                return in_c
            assert in_c is None or "no gaps" in in_c
            if in_c is None:
                assert [comparable(Launch(*x)) for x in gpu.launches] == [*map(comparable, exported.launches)]
            return in_c or [launch.binary for launch in exported.launches]

        return call

    return prepare


def random_array(rng, place, shape, dtype, is_tame=False):
    """Now and then it has the wrong shape, odd strides or an odd address, or lies among another's elements."""
    odd = 0 if is_tame else 0.1
    shape = tuple(extent + (rng.random() < odd / 4) for extent in shape)
    strides = c_strides(shape)
    if len(shape) == 2 and rng.random() < 0.5:
        strides = rng.choice([(1, shape[0]), (512, 1), (512, 1), (-512, 1), (512, 2), (0, 1), (3, 2), (516, 1)])
    place = 0 if rng.random() < 2 * odd else place
    offset = rng.choice([0, 0, 0, 0, 16, 1024, dtype.itemsize, rng.randrange(64) * dtype.itemsize, rng.random() < odd])
    return Array(dtype, shape, strides, START + (2 * place + 1 << 18) + offset, 0, True, None)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_random_calls_are_refused_or_launched_as_in_python(both, arch):
    call, rng, outcomes = both(ckdsl.loads(AWKWARD)["int"].compile(arch=arch)), random.Random(0), set()
    for _ in range(1500):
        rows, pairs = rng.choice([0, 1, 8, rng.randrange(40)]), rng.choice([0, 2, 16, rng.randrange(30)])
        tensors = [
            random_array(rng, place, shape, np.dtype(dtype), is_tame=place > 3)
            for place, (shape, dtype) in enumerate(
                [
                    ((rows, 2 * pairs), F32),
                    ((rows + 4,), "i4"),
                    ((), F32),
                    ((rows, 2 * pairs), F32),
                    ((rows,), "i8"),
                    ((pairs,), F16),
                ]
            )
        ]
        if any(x.address % x.dtype.itemsize for x in tensors):
            continue
        numbers = {
            "stream": rng.random(),
            "tensors": rng.randrange(-9, 30),
            "half": np.float16(2.5),
            "flip": rng.random() < 0.3,
        }
        outputs = dict(zip(["errno", "sums", "marks"], tensors[3:], strict=True))
        outcome = call(char=tensors[0], fault=tensors[1], **numbers, one=tensors[2], **outputs)
        outcomes |= {outcome} if isinstance(outcome, str) else {*outcome}
        if isinstance(outcome, list):
            for name, fill in [("sums", -2), ("marks", 1.5)]:
                x = outputs[name]
                filled = ARENA[x.address - ARENA.ctypes.data :][: (x.shape[0] + 1) * x.dtype.itemsize].view(x.dtype)
                assert filled.tolist() == [fill] * x.shape[0] + [0]
                filled[:] = 0
    assert sum(isinstance(outcome, bytes) for outcome in outcomes) == 2
    for cause in [
        'é "??/ */ %s',
        "should be 2 * N",
        "should be M + 4",
        "its elements overlap",
        "shares memory with 'char'",
    ]:
        assert any(cause in outcome for outcome in outcomes if isinstance(outcome, str))


def test_tensor_maps_and_variants_are_those_of_python(both):
    kernel, rng, binaries = ckdsl.loads(PRODUCT)["product"].compile(arch="sm_90"), random.Random(0), set()
    assert kernel.build.config.tensor_maps
    kernel.specialization.build({**kernel.variant, "a": 0})
    call = both(kernel)
    for _ in range(400):
        depth = rng.choice([0, 1, 8, 200, rng.randrange(200)])
        a, b = (random_array(rng, place, shape, F16, True) for place, shape in enumerate([(64, depth), (depth, 64)]))
        outcome = call(a=a, b=b, c=Array(F32, (64, 64), (64, 1), START, 0, True, None))
        binaries.update(outcome)
    assert len(binaries) == 3


def test_attention_for_hip_gives_the_right_result_in_the_emulator(tmp_path):
    kernel = ckdsl.load(ROOT / "examples/attention.ckd")["attention"].compile(arch="gfx942", D=32, CAUSAL=True)
    exported = Exported([kernel], ckdsl.export_header(kernel, "causal", general=False), tmp_path)
    arrays = [*normal(0, F16, (1, 4, 150, 32), *[(1, 2, 170, 32)] * 2), poisoned((1, 4, 150, 32), F16)]
    q, k, v, o = (replace(describe(array), strides=None) for array in arrays)
    assert exported(0x70, q, k, v, 0.2, o) is None
    exported.emulate(arrays)
    assert_close(arrays[3], reference_attention(*arrays[:3], 0.2, 0))
    assert [launch.stream for launch in exported.launches] == [0x70]

    for mistake, message in [
        (replace(q, address=q.address + 2), "no build for these strides or this alignment"),
        (replace(q, address=q.address + 1), "'q' has a null or misaligned address"),
        (replace(q, address=0), "'q' has a null or misaligned address"),
        (replace(q, shape=(1, 4, -1, 32)), "out of range"),
        (replace(q, shape=(2**31 - 2**21,) * 4), "out of range"),
        (replace(q, strides=(2**63 - 1, -(2**63), 1, 1)), "out of range"),
    ]:
        assert message in exported(0, mistake, k, v, 0.2, o)
    exported.invoke("unload")
    assert exported(0, q, k, v, 0.2, o) == "the kernel is not loaded" and len(exported.launches) == 1


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_launches_that_may_overlap_have_counters_of_their_own(monkeypatch, tmp_path, arch):
    monkeypatch.setattr(compiler, "build", with_counter)
    text = "kernel count() -> (y: i32[N]):\n    grid i in range(N)\n    y[i] = i\n"
    kernel = ckdsl.loads(text)["count"].compile(arch=arch)
    exported = Exported([kernel], ckdsl.export_header(kernel), tmp_path)

    def counter(stream):
        assert exported(stream, Array(np.dtype("i4"), (100,), None, START, 0, True, None)) is None
        assert exported.launches[-1].shape[0] == 2 * 4
        return exported.launches[-1].arguments[-1]

    eager = [counter(stream) for stream in (0, 2, 0x70, 0x80)]
    with ThreadPoolExecutor(1) as pool:
        *own, shared = pool.map(counter, (0, 2, 0x70))
    captured = [counter(number << 8 | 0xCA) for number in range(1030)]
    assert [counter(stream) for stream in (0, 2, 0x70, 0x80)] == eager and shared == eager[2]
    assert len({*eager, *own, *captured}) == 4 + 2 + 1030


def compile_to(*arguments):
    result = CliRunner().invoke(main, ["compile", *map(str, arguments)])
    assert result.exit_code == 0, result.output


def test_the_command_writes_headers_that_go_together_and_a_library(tmp_path):
    source = tmp_path / "both.ckd"
    source.write_text(AWKWARD + PRODUCT)
    compile_to(source, "--arch", "sm_90", "--emit", "header", "-o", tmp_path)
    compile_to(source, "--arch", "sm_90", "--emit", "header", "--kernel", "int", "--name", "b", "-o", tmp_path / "b.h")
    included = "".join(f'#include "{name}.h"\n' for name in ("int.sm_90", "product.sm_90", "b"))
    (tmp_path / "user.c").write_text(f"{included}int_kernel first; product_kernel second; b_kernel third;\n")
    subprocess.run(["cc", "-fsyntax-only", *STRICT, *includes("sm_90"), tmp_path / "user.c"], check=True)
    compile_to(source, "--arch", "sm_90", "--emit", "library", "-o", tmp_path)
    assert [*ckdsl.Library.open(tmp_path / "both.ckdlib")] == ["int", "product"]
    with pytest.raises(ckdsl.ArgumentError, match="must be a C identifier"):
        ckdsl.export_header(ckdsl.Library.open(tmp_path / "both.ckdlib").kernels[0], "a b")


@needs_hopper
def test_a_c_program_runs_attention(tmp_path):
    constants = ["-D", "T=bf16", "-D", "CAUSAL=true"]
    compile_to(
        ROOT / "examples/attention.ckd",
        "--arch",
        "sm_90",
        *constants,
        "--emit",
        "header",
        "-o",
        tmp_path / "attention.h",
    )
    assert "ckdsl_put_map(&arguments" in (tmp_path / "attention.h").read_text()
    cuda = Path(shutil.which("nvcc") or pytest.fail("needs the CUDA toolkit")).resolve().parent.parent
    paths = [f"-I{tmp_path}", f"-I{cuda}/include", f"-L{cuda}/lib64", f"-Wl,-rpath,{cuda}/lib64"]
    program = tmp_path / "attention"
    subprocess.run(["cc", "-O2", ROOT / "examples/attention.c", *paths, "-lcudart", "-lm", "-o", program], check=True)
    output = subprocess.run([program], check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output)
    assert "replayed: relative error 0.00" in output and "axis 2 of 'o' should be Sq" in output
