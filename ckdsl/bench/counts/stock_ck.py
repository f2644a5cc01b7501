"""Stock CK: the instance that its own dispatcher picks for each problem, built with its own options."""

from __future__ import annotations

import math
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from ckdsl.backends.emulator import CodeObject, launch
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts.problems import Arrays, Backward, Decode, Forward, Gemm, Problem, poisoned
from ckdsl.builds import cache
from ckdsl.ir.types import BF16, F16, Data
from ckdsl.targets import family_of

OPTIONS = (
    "-DCK_TILE_FMHA_FWD_FAST_EXP2=1",
    "-fgpu-flush-denormals-to-zero",
    "-fno-offload-uniform-block",
    *("-mllvm", "--lsr-drop-solution=1"),
    *("-mllvm", "-enable-post-misched=0"),
)
_BUILD_SECONDS = 1800.0
_LOG2_E = math.log2(math.e)
_TOP_LEFT = 1


@dataclass(frozen=True)
class Instance:
    name: str
    arch: str
    direction: str  # of CK's generator, or "gemm"
    pattern: str  # what picks it among the generator's files
    rows: int  # of its tile, along the axis that the grid divides
    flags: tuple[str, ...] = ()
    edits: tuple[tuple[str, str], ...] = ()

    def source(self) -> str:
        if self.direction == "gemm":
            return resources.files(__package__).joinpath("stock_gemm.hip").read_text(encoding="utf-8")
        patterns = {"fwd": self.pattern, "bwd": f"*@*@{self.pattern}", "fwd_splitkv": f"*@{self.pattern}"}
        with tempfile.TemporaryDirectory() as folder:
            options = ["--targets", self.arch, "-d", self.direction, "--optdim", "64,128", "-o", folder]
            command = [sys.executable, "-B", str(_examples() / "generate.py"), *options]
            subprocess.run([*command, "-f", patterns[self.direction]], check=True)
            (path,) = Path(folder).glob(self.pattern)
            text = path.read_text(encoding="utf-8")
        for old, new in self.edits:
            text = text.replace(old, new)
        return text

    def compile(self, source: str) -> bytes:
        flags = [f"-I{_examples()}", *OPTIONS, *self.flags]
        return find_toolchain().compile(source, self.arch, flags=flags, time_limit=_BUILD_SECONDS)

    def binary(self) -> bytes:
        own = self.source() if self.direction == "gemm" else ""
        key = cache.digest("stock CK", repr(self), own, *OPTIONS, find_toolchain().identity)
        return cache.get_or_build(key, lambda: {"binary": self.compile(self.source())})["binary"]


def _examples() -> Path:
    return find_toolchain().ck_root / "example/ck_tile/01_fmha"


def instance(problem: Problem, arch: str) -> Instance | None:
    """CK has no attention for gfx1100, and its pages hold whole tiles of 128 keys."""
    if (family := family_of(arch)) == "gfx1100":
        return None
    # CK truncates to bf16 by default. These are its cheapest ways to round to nearest.
    rounding = "-DCK_TILE_USE_LLVM_BUILTIN_BF16=1" if arch == "gfx950" else "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=4"
    flags, dtype = (rounding,) * (problem.dtype is BF16), "fp16" if problem.dtype is F16 else "bf16"
    match problem:
        case Forward(size=size, causal=causal):
            special = {"gfx950": ("qr_async_trload", "npad"), "gfx1201": ("qr", "npad")}
            name, padding = special.get(family, ("qr_async", "psddv"))
            rows, mask = 64 if family == "gfx1201" else 128, "mask" if causal else "nmask"
            features = f"nlogits_nbias_{mask}_nlse_ndropout_nskip"
            pattern = f"*_d{size}_{dtype}_batch_b{rows}x*_{name}_vr_{padding}_{features}_*"
            return Instance(name, arch, "fwd", pattern, rows, flags)
        case _ if family == "gfx1201":
            return None
        case Backward(size=size):
            tile, name = ("32x128", "trload") if arch == "gfx950" else ("16x128", "ntrload")
            features = "maxq0_npad_nbias_ndbias_nmask_ndropout_ndeterministic"
            pattern = f"*_d{size}_{dtype}_batch_b{tile}x*_{features}_{name}*"
            return Instance(f"bwd {tile}", arch, "bwd", pattern, 128, flags)
        case Decode(size=size, page=page) if page is None or page % 128 == 0:
            paged, padding = ("npagedkv", "ps") if page is None else ("pagedkv", "pssk")
            pattern = f"*_d{size}_{dtype}_batch_*_qr_vr_{padding}_nlogits_nbias_nmask_lse_nsquant_{paged}*"
            # The file holds four kernels. These edits leave the one that packs heads, for these lengths.
            uneven = "false" if page is None else "true"
            edits = (
                ("instance<kHasUnevenSplits>::run", "instance<kHasUnevenSplits, true>::run"),
                *((f"kHasUnevenSplits=*/{old}", f"kHasUnevenSplits=*/{uneven}") for old in ("true", "false")),
            )
            return Instance("splitkv", arch, "fwd_splitkv", pattern, 64, flags, edits)
        case Gemm():
            return Instance("compute v3 256x256x64", arch, "gemm", "", 256)
    return None


def run(problem: Problem, chosen: Instance) -> Arrays:
    """Each function below packs the argument structure of one of CK's kernels. Strides count elements."""
    runs: dict[str, Callable[..., Arrays]] = {"fwd": _forward, "bwd": _backward, "fwd_splitkv": _decode, "gemm": _gemm}
    return runs[chosen.direction](problem, chosen)


def _gemm(problem: Gemm, chosen: Instance) -> Arrays:
    (a, b), side = problem.arrays("a b"), problem.side
    c = poisoned((side, side), a.dtype)
    packed = struct.pack("<3Q3i4x", *_addresses(a, b, c), side, side, side)
    _launch(chosen, ((side // chosen.rows) ** 2, 1, 1), packed, [a, b, c])
    return {"c": c}


def _forward(problem: Forward, chosen: Instance) -> Arrays:
    q, k, v = problem.arrays("q k v")
    tensors, size = (q, k, v, poisoned(q.shape, q.dtype)), problem.size
    sizes = (problem.length, problem.length, size, size, problem.heads, 1)
    packed = struct.pack("<4Q6if", *_addresses(*tensors), *sizes, size**-0.5 * _LOG2_E)
    packed += _strides(2, *tensors) + _strides(1, *tensors) + bytes(4)
    packed += struct.pack("<3i", -1, 0, _TOP_LEFT) * problem.causal + _strides(0, *tensors)
    _launch(chosen, (problem.heads, problem.length // chosen.rows, 1), _aligned(packed) + bytes(16), tensors)
    return {"o": tensors[3]}


def _backward(problem: Backward, chosen: Instance) -> Arrays:
    q, k, v, do, lse, delta = problem.arrays("q k v do lse delta")
    dq, dk, dv = np.zeros(q.shape, np.float32), poisoned(k.shape, k.dtype), poisoned(v.shape, v.dtype)
    tensors, size = (q, k, v, lse, do, delta, dq, dk, dv), problem.size
    sizes = (problem.length, problem.length, size, size, problem.heads, 1)
    packed = struct.pack("<9Q6i2f", *_addresses(*tensors), *sizes, size**-0.5, size**-0.5 * _LOG2_E)
    packed = _aligned(packed + _strides(2, q, k, v, do, dq, dk, dv) + _strides(1, q, k, v, do, lse, dq, dk, dv))
    packed += _strides(0, q, k, v, do, lse, dq, dk, dv)
    _launch(chosen, (problem.length // chosen.rows, problem.heads, 1), packed, tensors)
    return {"dq": dq, "dk": dk, "dv": dv}


def _decode(problem: Decode, chosen: Instance) -> Arrays:
    given, size, (rows, lse) = problem.inputs, problem.size, problem.partials()
    q, paging, tables = given["q"], bytes(16), []
    k, v = (given[name] if problem.page is None else given[f"{name}_pool"].swapaxes(1, 2) for name in "kv")
    if problem.page is not None:
        table, lengths = tables = [given["table"], given["lengths"]]
        paging = struct.pack("<Q2iQ", *_addresses(table), table.shape[1], problem.page, *_addresses(lengths))
    # With heads packed into rows, CK takes a group for one head whose tokens lie a head apart.
    sizes = (problem.batch, 1, problem.length, size, size, q.shape[1], problem.group, problem.splits)
    packed = struct.pack("<5Q8if", *_addresses(q, k, v, lse, rows), *sizes, size**-0.5 * _LOG2_E)
    packed += _strides(2, q, k, v, rows[0]) + _strides(1, q, k, v, lse[0], rows[0]) + _strides(0, lse, rows)
    packed = _aligned(packed) + paging + _strides(0, q, k, v, lse[0], rows[0])
    _launch(chosen, (problem.splits, problem.kv_heads, problem.batch), _aligned(packed), [q, k, v, lse, rows, *tables])
    return problem.combine(rows, lse)


def _addresses(*arrays: Data) -> list[int]:
    return [array.ctypes.data for array in arrays]


def _strides(axis: int, *arrays: Data) -> bytes:
    return np.array([array.strides[axis] // array.itemsize for array in arrays], np.int32).tobytes()


def _aligned(packed: bytes) -> bytes:
    return packed + bytes(-len(packed) % 8)


def _launch(chosen: Instance, grid: tuple[int, int, int], packed: bytes, memory: Sequence[Data]) -> None:
    code = CodeObject(chosen.binary())
    # CK's host headers bring small kernels of their own.
    kernel = max(code.kernels.values(), key=lambda kernel: kernel.vgprs)
    launch(code, kernel.name, grid, (kernel.max_block_size, 1, 1), [packed], memory=memory, check=False, progress=None)
