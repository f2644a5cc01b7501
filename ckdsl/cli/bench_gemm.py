"""ckdsl bench gemm"""

from __future__ import annotations

import functools
import itertools
import json
import logging
import math
import sys
from typing import NamedTuple

import click
import numpy as np

from ckdsl.cli import verbose
from ckdsl.cli.timing import Stopwatch
from ckdsl.errors import ArgumentError, Error, KernelError
from ckdsl.ir.types import DTYPES, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, Data, DType
from ckdsl.library import gemm
from ckdsl.library.planner import FLOATS
from ckdsl.library.plans import PlannedCall, View
from ckdsl.runtime import devices, staging
from ckdsl.runtime.arrays import describe
from ckdsl.runtime.comparison import BOUNDS
from ckdsl.runtime.driver import Driver
from ckdsl.targets import TARGETS

log = logging.getLogger(__name__)

SKINNY_SIZES = (1, 2, 3, 4, 7, 8, 15, 16)
# Beside one skinny size, and beside two.
OTHER_PAIRS = ((128, 128), (1000, 333), (333, 1000), (1024, 4096), (8192, 8192))
LONG_SIZES = (8191, 8192)
DEFAULT_SHAPE = "3840,4096,2048"

# CK's names for types. An 8-bit one means the family that the target multiplies natively.
_FAMILIES = {"fp8": (E4M3, E4M3FNUZ), "bf8": (E5M2, E5M2FNUZ)}
_TYPES = {"fp32": DTYPES["f32"], "fp16": F16, **{dtype.name: dtype for dtype in FLOATS}}
_LAYOUTS = ["".join(orders) for orders in itertools.product("rc", repeat=3)]
_POOL = 1_000_003  # random numbers to repeat; a prime, so that no two rows are alike
_CHECKED_AT_ONCE = 1 << 22  # elements


class Sizes(NamedTuple):
    m: int
    n: int
    k: int


def edge_shapes() -> list[Sizes]:
    """Each skinny size on each axis, beside sizes that are round, ragged, long and skinny. The cheapest come first."""
    shapes = set()
    for axis, (skinny, partner) in itertools.product(range(3), zip(SKINNY_SIZES, SKINNY_SIZES[::-1], strict=True)):
        for others in [*OTHER_PAIRS, (skinny, skinny), *((partner, size) for size in LONG_SIZES)]:
            shapes.add(Sizes(*np.roll([skinny, *others], axis).tolist()))
    return sorted(shapes, key=lambda sizes: (math.prod(sizes), sizes))


@click.command("gemm")
@click.option("--shape", "shapes", metavar="M,N,K", multiple=True, help=f"A shape. By default {DEFAULT_SHAPE}.")
@click.option("--edges", is_flag=True, help="Sweep the shapes with a side from 1 to 16.")
@click.option("--largest", type=click.IntRange(1), default=8192, help="Keep the sweep to sizes up to this.")
@click.option("--dtype", type=click.Choice([*_FAMILIES, *_TYPES]), default="fp8", show_default=True)
@click.option("--layout", type=click.Choice(_LAYOUTS), default="rcr", show_default=True, help="Of A, B and C.")
@click.option("--split-k", type=click.IntRange(1), help="Split K this many ways. By default ckdsl chooses.")
@click.option("--repeat", type=click.IntRange(1), default=10, show_default=True, help="Timed launches on a GPU.")
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU, else cpu.")
@click.option("--device", type=click.Choice(devices.DEVICES), help="Insist on a GPU, or on the emulator.")
@verbose
def command(
    shapes: tuple[str, ...],
    edges: bool,
    largest: int,
    dtype: str,
    layout: str,
    split_k: int | None,
    repeat: int,
    arch: str | None,
    device: str | None,
) -> None:
    """Check ckdsl.gemm against float64 and time it. Prints one line of JSON for each shape."""
    chosen = [_parse_shape(text) for text in shapes or ([] if edges else [DEFAULT_SHAPE])]
    chosen += [sizes for sizes in edge_shapes() if edges and max(sizes) <= largest]
    bench = Bench(arch, device, dtype, layout, split_k, repeat)
    failures = 0
    for number, sizes in enumerate(chosen, 1):
        click.echo(f"[{number}/{len(chosen)}] M={sizes.m} N={sizes.n} K={sizes.k}", err=True)
        record = bench.record(sizes)
        failures += not record["ok"]
        click.echo(json.dumps(record))
    builds = f", from {len(bench.binaries)} builds" if bench.binaries else ""
    click.echo(f"{len(chosen) - failures} of {len(chosen)} shapes are right on {bench.runner}{builds}", err=True)
    if failures:
        sys.exit(1)


def _parse_shape(text: str) -> Sizes:
    parts = [part.strip() for part in text.replace("x", ",").split(",")]
    if len(parts) != 3 or not all(part.isdecimal() and len(part) < 11 and int(part) for part in parts):
        raise ArgumentError(f"--shape takes three positive integers, M,N,K, not '{text}'")
    return Sizes(*map(int, parts))


def _element_type(name: str, arch: str) -> DType:
    if name not in _FAMILIES:
        return _TYPES[name]
    ocp, fnuz = _FAMILIES[name]
    return fnuz if arch in TARGETS and any(unit.dtype is fnuz for unit in TARGETS[arch].instructions) else ocp


class Bench:
    def __init__(
        self, arch: str | None, device: str | None, dtype: str, layout: str, split_k: int | None, repeat: int
    ) -> None:
        self.device = devices.requested_device(device)
        self.arch = devices.choose_arch(arch, self.device)
        where = devices.choose_device(self.arch, self.device)
        self.runner = devices.describe_device(where, self.arch)
        self.stopwatch = Stopwatch(where) if isinstance(where, Driver) else None
        self.dtype, self.layout, self.split_k, self.repeat = _element_type(dtype, self.arch), layout, split_k, repeat
        self.out_dtype = F16 if self.dtype.size == 1 else self.dtype
        self.binaries: set[bytes] = set()
        self._pools = np.random.default_rng(0).standard_normal((2, _POOL), np.float32).astype(self.dtype.numpy)

    def record(self, sizes: Sizes) -> dict[str, object]:
        """What became of one shape. Whatever goes wrong belongs to that shape alone."""
        problem = {"dtype": self.dtype.name, "layout": self.layout, "arch": self.arch, "device": self.runner}
        record: dict[str, object] = {**sizes._asdict(), **problem}
        try:
            return record | {"ok": True} | self._measure(sizes)
        except Exception as error:
            log.debug("the shape failed", exc_info=True)
            reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            return record | {"ok": False, "reason": reason}

    def _measure(self, sizes: Sizes) -> dict[str, object]:
        m, n, k = sizes
        fills = (*self._pools, np.full(_POOL, np.nan, self.out_dtype.numpy))
        a, b, c = map(_matrix, fills, [(m, k), (k, n), (m, n)], self.layout)
        call = self._run(a, b, c)
        if self.arch != "cpu":
            self.binaries.update(kernel.binary for kernel in call.kernels())
        measured: dict[str, object] = {
            "schedule": call.plan.steps[0].schedule,
            "split_k": _splits(call),
            "rms_error": float(f"{_checked_error(a, b, c, BOUNDS[self.out_dtype.name]):.3g}"),
        }
        if self.stopwatch is None:
            return measured  # the interpreter's and the emulator's times say nothing about a GPU
        seconds = self.stopwatch.seconds(call, self.repeat)
        moved = a.nbytes + b.nbytes + c.nbytes
        rates = {"ms": seconds * 1e3, "tflops": 2 * m * n * k / seconds / 1e12, "gb_per_s": moved / seconds / 1e9}
        return measured | {name: float(f"{rate:.4g}") for name, rate in rates.items()}

    def _run(self, a: Data, b: Data, c: Data) -> PlannedCall:
        """Computes c, by a call whose arrays are on the GPU if there is one."""
        plan = functools.partial(gemm.plan, split_k=self.split_k, arch=self.arch, device=self.device)
        if self.stopwatch is None:
            call = plan(a, b, out=c)
            call.run()
            return call
        left, right, out = (staging.upload(self.stopwatch.gpu, describe(x), 0) for x in (a, b, c))
        call = self.stopwatch.with_buffers(plan(left, right, out=out))
        call.run()
        staging.download(self.stopwatch.gpu, out, describe(c), 0)
        return call


def _splits(call: PlannedCall) -> int:
    parts = call.plan.steps[0].arguments.get("parts")
    return max(parts.shape[0], 1) if isinstance(parts, View) else 1


def _matrix(fill: Data, shape: tuple[int, int], order: str) -> Data:
    count = math.prod(shape)
    return np.resize(fill[:count], count).reshape(shape, order="C" if order == "r" else "F")


def _checked_error(a: Data, b: Data, c: Data, bound: float) -> float:
    """The RMS error of c, in units of sqrt(K), which is the RMS of a product of N(0, 1) matrices.

    Each element is bounded too, so that one wrong element cannot hide among millions.
    """
    depth, wide_b, squares = len(b), b.astype(np.float64), 0.0
    step, unit = max(_CHECKED_AT_ONCE // max(b.shape), 1), math.sqrt(depth)
    for top in range(0, len(a), step):
        expected = a[top : top + step].astype(np.float64) @ wide_b
        got = c[top : top + step].astype(np.float64)
        error = np.abs(got - expected)
        if not (is_near := error <= 6 * bound * (np.abs(expected) + unit)).all():
            i, j = np.argwhere(~is_near)[0]
            raise KernelError(f"c[{top + i}, {j}] is {got[i, j]:.6g}, not {expected[i, j]:.6g}")
        squares += float(np.vdot(error, error))
    if (rms := math.sqrt(squares / c.size) / unit) > bound:
        raise KernelError(f"the relative RMS error is {rms:.2e}, over the bound of {bound:g}")
    return rms
