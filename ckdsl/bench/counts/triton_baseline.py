"""Triton, which compiles for every target with no GPU, in a few settings for each problem."""

from __future__ import annotations

from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from ckdsl.bench.counts.problems import Arrays, Backward, Decode, Forward, Gemm, Problem, native_fp8, poisoned
from ckdsl.bench.counts.triton_builds import emulate, version
from ckdsl.targets import TARGETS

Constants = dict[str, object]


class Setting(NamedTuple):
    tile: tuple[int, ...]
    waves: int
    stages: int
    waves_per_simd: int = 0  # that registers must leave room for; 0 leaves it to the compiler

    def __str__(self) -> str:
        text = f"{'x'.join(map(str, self.tile))}, {self.waves} waves, {self.stages} stage{'s' * (self.stages > 1)}"
        return text + f", {self.waves_per_simd} a SIMD" * bool(self.waves_per_simd)


_SETTINGS: dict[type, list[Setting]] = {
    Forward: [
        *(Setting((128, 64), 4, stages, waves_per_simd) for stages in (1, 2) for waves_per_simd in (0, 2)),
        Setting((128, 128), 4, 1),
        Setting((256, 64), 8, 2),
    ],
    Backward: [Setting((16, 128), 4, 1), Setting((32, 128), 4, 1), Setting((32, 128), 4, 2)],
    Decode: [Setting((128,), 4, 1), Setting((64,), 2, 2), Setting((32,), 1, 2)],
    Gemm: [Setting((128, 128, 64), 4, 2), Setting((256, 128, 64), 8, 2), Setting((256, 256, 64), 8, 2)],
}
_WIDE_FORWARD = [Setting((128, n), waves, stages) for n, waves in ((32, 4), (64, 4), (64, 8)) for stages in (1, 2)]
_PING_PONG = [Setting((256, 64), 8, 4)]  # Triton's own schedule for two chained dots; it crashes on fp8
_FP8_FORWARD = [Setting((128, 128), 4, 2, 2), Setting((256, 128), 8, 2)]
_RDNA_FORWARD = [Setting((64, 64), 4, 1), Setting((128, 64), 8, 1), Setting((128, 64), 8, 2)]


def identity() -> str:
    return f"{version()}\n{resources.files(__package__).joinpath('triton_kernels.py').read_text(encoding='utf-8')}"


def settings(problem: Problem, arch: str) -> list[Setting]:
    """Those whose tiles divide the problem."""
    if problem.is_fp8 and not native_fp8(arch):
        return []
    found = _SETTINGS[type(problem)]
    if isinstance(problem, Forward):
        found = _WIDE_FORWARD if problem.size > 128 else found + (_FP8_FORWARD if problem.is_fp8 else _PING_PONG)
        found = _RDNA_FORWARD if TARGETS[arch].lanes == 32 else found
    assert isinstance(problem, Gemm | Forward | Backward | Decode)
    sizes = (problem.m, problem.n, problem.k) if isinstance(problem, Gemm) else (problem.length,) * 2
    return [each for each in found if not any(size % side for size, side in zip(sizes, each.tile, strict=False))]


def run(problem: Problem, arch: str, setting: Setting) -> Arrays:
    from ckdsl.bench.counts import triton_kernels

    tile = dict(zip(("BM", "BN", "BK"), setting.tile, strict=False))
    options = {"num_warps": setting.waves, "num_stages": setting.stages, "waves_per_eu": setting.waves_per_simd}

    def start(kernel: str, grid: tuple[int, int, int], arguments: list[Any], **constants: object) -> None:
        emulate(getattr(triton_kernels, kernel), arch, grid, arguments, options | constants)

    if isinstance(problem, Gemm):
        c = poisoned((problem.m, problem.n), problem.dtype.numpy)
        grid = (problem.m // tile["BM"], problem.n // tile["BN"], 1)
        start("gemm", grid, [*problem.arrays("a b"), c, np.int32(problem.n), np.int32(problem.k)], **tile)
        return {"c": c}
    assert isinstance(problem, Forward | Backward | Decode)
    (q, k, v), size, unused = problem.arrays("q k v"), problem.size, np.zeros(4, np.int32)
    numbers = [np.int32(problem.length), np.float32(size**-0.5 * problem.descale**2)]
    constants: Constants = {"D": size, "GROUP": problem.group}
    if isinstance(problem, Forward):
        o, optional = problem.output(), [problem.inputs.get(name, unused) for name in ("bias", "table")]
        arguments = [*problem.operands(arch), *optional, o, *numbers, np.float32(problem.descale)]
        constants |= {"CAUSAL": problem.causal, "BIAS": problem.bias, "PAGE": problem.page or 0}
        constants |= {"HEADS": k.shape[1] if problem.page else 0}
        start("forward", (problem.length // tile["BM"], problem.heads, 1), arguments, **constants, **tile)
        return {"o": o}
    if isinstance(problem, Backward):
        dq, dk, dv = np.zeros(q.shape, np.float32), poisoned(q.shape, q.dtype), poisoned(q.shape, q.dtype)
        arguments = [q, k, v, *problem.arrays("do lse delta"), dq, dk, dv, *numbers]
        grid = (problem.length // tile["BN"], problem.heads, 1)
        start("backward", grid, arguments, **constants, CAUSAL=problem.causal, **tile)
        return {"dq": dq, "dk": problem.sum_groups(dk), "dv": problem.sum_groups(dv)}
    cache_ = problem.arrays("k_pool v_pool table") if problem.page else [k, v, unused]
    rows, lse = problem.partials()
    constants |= {"HEADS": problem.kv_heads, "PAGE": problem.page or 0}
    grid = (problem.splits, problem.kv_heads, problem.batch)
    start("decode", grid, [q, *cache_, rows, lse, *numbers], **constants, BN=setting.tile[0])
    return problem.combine(rows, lse)
