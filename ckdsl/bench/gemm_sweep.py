"""Checks and times ckdsl.gemm on one shape after another, on any device. It needs no torch."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckdsl.errors import Error, KernelError
from ckdsl.ir.types import DTYPES, F16, FROM_NUMPY, Data, DType
from ckdsl.library.gemm import gemm
from ckdsl.library.planner import FLOATS
from ckdsl.library.quantization import native_fp8
from ckdsl.runtime import devices, host_copies
from ckdsl.runtime.arrays import describe
from ckdsl.runtime.comparison import BOUNDS
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.execute import PlannedCall
from ckdsl.tuning.timer import Timer

log = logging.getLogger(__name__)

SKINNY_SIZES = (1, 2, 3, 4, 7, 8, 15, 16)
# Beside one skinny size, and beside two.
OTHER_PAIRS = ((128, 128), (1000, 333), (333, 1000), (1024, 4096), (8192, 8192))
LONG_SIZES = (8191, 8192)

# CK's names for types. An 8-bit one means the family that the target multiplies natively.
_FAMILIES = {"fp8": "e4m3", "bf8": "e5m2"}
_TYPES = {"fp32": DTYPES["f32"], "fp16": F16, **{dtype.name: dtype for dtype in FLOATS}}
DTYPE_NAMES = (*_FAMILIES, *_TYPES)
LAYOUTS = ["".join(orders) for orders in itertools.product("rc", repeat=3)]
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


def result_type(operands: DType) -> DType:
    return F16 if operands.size == 1 else operands


def element_type(name: str, arch: str) -> DType:
    return native_fp8(_FAMILIES[name], arch) if name in _FAMILIES else _TYPES[name]


class Bench:
    def __init__(self, arch: str | None, device: str | None, dtype: str, layout: str) -> None:
        self.device = devices.requested_device(device)
        self.arch = devices.choose_arch(arch, self.device)
        where = devices.choose_device(self.arch, self.device)
        self.runner = devices.describe_device(where, self.arch)
        self.timer = Timer(where) if isinstance(where, Driver) else None
        self.dtype, self.layout = element_type(dtype, self.arch), layout
        self.out_dtype = result_type(self.dtype)
        self.binaries: set[bytes] = set()
        self.pools = np.random.default_rng(0).standard_normal((2, _POOL), np.float32).astype(self.dtype.numpy)

    def record(self, sizes: Sizes, split_k: int | None, repeat: int) -> dict[str, object]:
        """What became of one shape. Whatever goes wrong belongs to that shape alone."""
        problem = {"dtype": self.dtype.name, "layout": self.layout, "arch": self.arch, "device": self.runner}
        record: dict[str, object] = {**sizes._asdict(), **problem}
        try:
            return record | {"ok": True} | self._measure(sizes, split_k, repeat)
        except Exception as error:
            log.debug("the shape failed", exc_info=True)
            reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            return record | {"ok": False, "reason": reason}

    def matrices(self, sizes: Sizes, strides: Sequence[int] = (0, 0, 0)) -> list[Data]:
        """A, B and a poisoned C. A stride of 0 is dense."""
        m, n, k = sizes
        fills = (*self.pools, np.full(_POOL, np.nan, self.out_dtype.numpy))
        return list(map(_matrix, fills, [(m, k), (k, n), (m, n)], self.layout, strides))

    def run(
        self, a: Data, b: Data, c: Data, split_k: int | None, schedule: str | None = None
    ) -> tuple[PlannedCall, float]:
        """Computes c. Gives the call, whose arrays are on the GPU if there is one, and the host's seconds in it."""
        gpu = self.timer and self.timer.gpu
        left, right, out = (host_copies.upload(gpu, describe(x), 0) if gpu else x for x in (a, b, c))
        plan = gemm.untuned_plan if schedule else gemm.plan
        call = plan(left, right, out=out, split_k=split_k, arch=self.arch, device=self.device)
        if schedule:
            call = replace(call, plan=call.plan.with_schedule(0, schedule))
        if self.arch != "cpu":
            self.binaries.update(kernel.binary for kernel in call.kernels())
        start = time.perf_counter()
        call.run()
        seconds = time.perf_counter() - start
        if gpu:
            host_copies.download(gpu, describe(out), describe(c), 0)
        return call, seconds

    def _measure(self, sizes: Sizes, split_k: int | None, repeat: int) -> dict[str, object]:
        a, b, c = self.matrices(sizes)
        call, _ = self.run(a, b, c, split_k)
        parts = call.plan.buffers.get("parts")
        measured: dict[str, object] = {
            "schedule": call.plan.steps[0].schedule,
            "split_k": max(parts.shape[0], 1) if parts else 1,
            "rms_error": float(f"{checked_error(a, b, c, math.sqrt(sizes.k)):.3g}"),
        }
        if self.timer is None:
            return measured  # the interpreter's and the emulator's times say nothing about a GPU
        (seconds,) = self.timer.race([call.resident(self.timer.gpu)], repeat)
        return measured | dict(zip(("ms", "tflops", "gb_per_s"), rates(a, b, c, seconds), strict=True))


def rates(a: Data, b: Data, c: Data, seconds: float) -> list[float]:
    """Milliseconds, TFLOP/s and GB/s."""
    operations, moved = 2 * c.size * len(b), a.nbytes + b.nbytes + c.nbytes
    return [float(f"{rate:.4g}") for rate in (seconds * 1e3, operations / seconds / 1e12, moved / seconds / 1e9)]


def _matrix(fill: Data, shape: tuple[int, int], order: str, stride: int) -> Data:
    lines, length = shape if order == "r" else shape[::-1]
    count = lines * (stride or length)
    matrix = np.resize(fill[:count], count).reshape(lines, -1)[:, :length]
    return matrix if order == "r" else matrix.T


def checked_error(a: Data, b: Data, c: Data, unit: float) -> float:
    """The RMS error of c over `unit`, the usual size of its elements: sqrt(K), for N(0, 1) matrices.

    Each element is bounded too, so that one wrong element cannot hide among millions.
    """
    bound, wide_b, squares = BOUNDS[FROM_NUMPY[c.dtype].name], b.astype(np.float64), 0.0
    step = max(_CHECKED_AT_ONCE // max(b.shape), 1)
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
