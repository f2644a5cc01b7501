"""Triton, which compiles for every target with no GPU, in a few settings for each problem."""

from __future__ import annotations

import importlib.metadata
import json
import warnings
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from ckdsl.backends.emulator import CodeObject, launch
from ckdsl.bench.counts.problems import Arrays, Backward, Decode, Forward, Gemm, Problem, poisoned
from ckdsl.builds import cache
from ckdsl.targets import TARGETS

Constants = dict[str, object]
_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int32": "i32"}
_SETTINGS: dict[type, list[tuple[tuple[int, ...], int, int]]] = {
    Forward: [((128, 64), 4, 1), ((128, 64), 4, 2), ((128, 128), 4, 1)],
    Backward: [((16, 128), 4, 1), ((32, 128), 4, 1), ((32, 128), 4, 2)],
    Decode: [((128,), 4, 1), ((64,), 2, 2), ((32,), 1, 2)],
    Gemm: [((128, 128, 64), 4, 2), ((256, 128, 64), 8, 2), ((256, 256, 64), 8, 2)],
}
_RDNA_FORWARD = [((64, 64), 4, 1), ((128, 64), 8, 1), ((128, 64), 8, 2)]


class Setting(NamedTuple):
    tile: tuple[int, ...]
    waves: int
    stages: int

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.tile))}, {self.waves} waves, {self.stages} stage{'s' * (self.stages > 1)}"


class DoesNotFit(Exception):
    """The setting needs more shared memory than the target has."""


def version() -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name="triton")), None)


def identity() -> str:
    return f"{version()}\n{resources.files(__package__).joinpath('triton_kernels.py').read_text(encoding='utf-8')}"


def settings(problem: Problem, arch: str) -> list[Setting]:
    is_rdna = TARGETS[arch].lanes == 32
    found = _RDNA_FORWARD if is_rdna and isinstance(problem, Forward) else _SETTINGS[type(problem)]
    return [Setting(*setting) for setting in found]


def run(problem: Problem, arch: str, setting: Setting) -> Arrays:
    tile = dict(zip(("BM", "BN", "BK"), setting.tile, strict=False))

    def start(kernel: str, grid: tuple[int, int, int], arguments: list[Any], **constants: object) -> None:
        code, shared = _built(kernel, arch, setting, arguments, constants)
        block = (setting.waves * TARGETS[arch].lanes, 1, 1)
        # Triton appends two pointers, to workspaces that these kernels do not use.
        launch(code, kernel, grid, block, [*arguments, None, None], shared_bytes=shared, check=False, progress=None)

    if isinstance(problem, Gemm):
        (a, b), side = problem.arrays("a b"), problem.side
        c, grid = poisoned(a.shape, a.dtype), (side // tile["BM"], side // tile["BN"], 1)
        start("gemm", grid, [a, b, c, np.int32(side), np.int32(side)], **tile)
        return {"c": c}
    assert isinstance(problem, Forward | Backward | Decode)
    (q, k, v), size = problem.arrays("q k v"), problem.size
    numbers = [np.int32(problem.length), np.float32(size**-0.5)]
    if isinstance(problem, Forward):
        o, grid = poisoned(q.shape, q.dtype), (problem.length // tile["BM"], problem.heads, 1)
        start("forward", grid, [q, k, v, o, *numbers], D=size, CAUSAL=problem.causal, **tile)
        return {"o": o}
    if isinstance(problem, Backward):
        results = {"dq": np.zeros(q.shape, np.float32), **{name: poisoned(k.shape, k.dtype) for name in ("dk", "dv")}}
        arguments = [q, k, v, *problem.arrays("do lse delta"), *results.values(), *numbers]
        start("backward", (problem.length // tile["BN"], problem.heads, 1), arguments, D=size, **tile)
        return results
    cache_ = problem.arrays("k_pool v_pool table") if problem.page else [k, v, np.zeros(4, np.int32)]
    rows, lse = problem.partials()
    constants = {"D": size, "GROUP": problem.group, "HEADS": problem.kv_heads, "PAGE": problem.page or 0}
    grid = (problem.splits, problem.kv_heads, problem.batch)
    start("decode", grid, [q, *cache_, rows, lse, *numbers], **constants, BN=setting.tile[0])
    return problem.combine(rows, lse)


def _built(name: str, arch: str, setting: Setting, values: list[Any], constants: Constants) -> tuple[CodeObject, int]:
    """The binary, and its bytes of shared memory."""
    types = ["*" * isinstance(x, np.ndarray) + _TYPES[x.dtype.name] for x in values]
    key = cache.digest(identity(), repr((name, arch, setting, types, constants)))
    built = cache.get_or_build(key, lambda: _compile(name, arch, setting, types, constants))
    if (shared := json.loads(built["shared"])) > TARGETS[arch].shared_bytes:
        raise DoesNotFit
    return CodeObject(built["binary"]), shared


def _compile(name: str, arch: str, setting: Setting, types: list[str], constants: Constants) -> cache.Blobs:
    """Specialised as Triton's launcher would do for small, aligned tensors and round lengths."""
    import triton  # type: ignore[import-untyped]
    from triton.backends.compiler import GPUTarget  # type: ignore[import-untyped]

    from ckdsl.bench.counts import triton_kernels

    kernel = getattr(triton_kernels, name)
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    hints = {
        (number,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * type_.startswith("*")]
        for number, type_ in enumerate(types)
        if type_ != "fp32"
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    options = {"num_warps": setting.waves, "num_stages": setting.stages}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about defaults that a later Triton will change
        compiled = triton.compile(source, target=GPUTarget("hip", arch, TARGETS[arch].lanes), options=options)
    return {"binary": compiled.asm["hsaco"], "shared": json.dumps(compiled.metadata.shared).encode()}
