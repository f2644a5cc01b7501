"""Stock CK: the instance that its own dispatcher picks for each problem, built with its own options."""

from __future__ import annotations

import math
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import ml_dtypes
import numpy as np

from ckdsl.backends.emulator import CodeObject, launch
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts.problems import Arrays, Backward, Decode, Forward, Gemm, Problem, native_fp8, poisoned
from ckdsl.builds import cache
from ckdsl.ir.types import BF16, F16, Data, cdiv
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
_CAUSAL = struct.pack("<3i", -1, 0, 1)  # a window with no left edge, from the top left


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
        patterns = {"bwd": f"*@*@{self.pattern}", "fwd_splitkv": f"*@{self.pattern}"}
        with tempfile.TemporaryDirectory() as folder:
            options = ["--targets", self.arch, "-d", self.direction, "--optdim", "64,128,256", "-o", folder]
            command = [sys.executable, "-B", str(_examples() / "generate.py"), *options]
            subprocess.run([*command, "-f", patterns.get(self.direction, self.pattern)], check=True)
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


def instance(problem: Problem, arch: str, pipeline: str | None = None) -> Instance | None:
    """`pipeline` asks for one of forward attention's by name. CK has no attention for gfx1100."""
    if (family := family_of(arch)) == "gfx1100" or (pipeline and not isinstance(problem, Forward)):
        return None
    # CK truncates to bf16 by default. These are its cheapest ways to round to nearest.
    rounding = "-DCK_TILE_USE_LLVM_BUILTIN_BF16=1" if arch == "gfx950" else "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=4"
    flags = (rounding,) * (problem.dtype is not F16)
    dtype = "fp8bf16" if problem.is_fp8 else "bf16" if problem.dtype is BF16 else "fp16"
    match problem:
        case Forward():
            found = _forward_instances(problem, arch, dtype, flags)
            return next((each for each in found if pipeline in (None, each.name)), None)
        case _ if family == "gfx1201":
            return None
        case Backward(size=size, causal=causal, length=length):
            rows, keys = {64: (32, 128), 128: (16, 128), 256: (16, 64)}[size]
            transposes = arch == "gfx950" and size <= 128
            if transposes:
                rows, keys = (16, 192) if size == 128 and length > 256 else (32, 128)
            features = f"maxq0_npad_nbias_ndbias_{_flag('mask', causal)}_ndropout_ndeterministic"
            pattern = f"*_d{size}_{dtype}_batch_b{rows}x{keys}x*_{features}_{_flag('trload', transposes)}*"
            return Instance(f"bwd {rows}x{keys}", arch, "bwd", pattern, keys, flags)
        case Decode(size=size, page=page) if page is None or page % 128 == 0:  # pages hold whole tiles
            paged, padding = ("npagedkv", "ps") if page is None else ("pagedkv", "pssk")
            pattern = f"*_d{size}_{dtype}_batch_*_qr_vr_{padding}_nlogits_nbias_nmask_lse_nsquant_{paged}*"
            # The file holds four kernels. These edits leave the one that packs heads, for these lengths.
            uneven = "false" if page is None else "true"
            edits = (
                ("instance<kHasUnevenSplits>::run", "instance<kHasUnevenSplits, true>::run"),
                *((f"kHasUnevenSplits=*/{old}", f"kHasUnevenSplits=*/{uneven}") for old in ("true", "false")),
            )
            return Instance("splitkv", arch, "fwd_splitkv", pattern, 64, flags, edits)
        case Gemm(m, n, k) if problem.dtype is F16 and m % 256 == n % 256 == k % 64 == 0 and k > 128:
            return Instance("compute v3 256x256x64", arch, "gemm", "", 256)
    return None


def _forward_instances(problem: Forward, arch: str, dtype: str, flags: tuple[str, ...]) -> Iterator[Instance]:
    """One for each pipeline that can solve the problem. The dispatcher's choice comes first."""
    is_cdna, size = arch.startswith("gfx9"), problem.size
    rows, bias, mask = 128 if is_cdna else 64, _flag("bias", problem.bias), _flag("mask", problem.causal)

    def of(name: str, padding: str, rest: str, direction: str = "fwd", bias: str = bias) -> Instance:
        pattern = f"*_d{size}_{dtype}_batch_b{rows}x*_{name}_vr_{padding}_nlogits_{bias}_{mask}_nlse_{rest}"
        return Instance(name, arch, direction, pattern, rows, flags)

    plain = "ndropout_nskip_*"
    if problem.page:
        if is_cdna and size == 128 and not problem.is_fp8:
            if problem.page % 128 == 0:
                yield of("qr_pagedkv", "ps", "nskip_*", "pagedkv_prefill")
            yield of("qr_async", "psddv", "ndropout_*", "batch_prefill")
    elif problem.is_fp8:
        if native_fp8(arch) and not problem.bias:
            yield of("qr", "npad", "ndropout_nskip_squant_*")
    elif problem.bias or size == 256 or not is_cdna:
        yield of("qr", "npad", plain)
    else:
        if arch == "gfx950":
            yield of("qr_async_trload", "npad", plain)
        yield of("qr_async", "psddv", plain)
        # CK lists an unpadded `qr` only with a bias.
        yield replace(of("qr", "npad", plain, bias="bias"), edits=(("ELEMENTWISE_BIAS", "NO_BIAS"),))


def _flag(name: str, is_on: bool) -> str:
    return name if is_on else f"n{name}"


def run(problem: Problem, chosen: Instance) -> Arrays:
    """Each function below packs the argument structure of one of CK's kernels. Strides count elements."""
    runs: dict[str, Callable[..., Arrays]] = {"bwd": _backward, "fwd_splitkv": _decode, "gemm": _gemm}
    return runs.get(chosen.direction, _forward)(problem, chosen)


def _gemm(problem: Gemm, chosen: Instance) -> Arrays:
    a, b = problem.arrays("a b")
    c = poisoned((problem.m, problem.n), a.dtype)
    packed = struct.pack("<3Q3i4x", *_addresses(a, b, c), problem.m, problem.n, problem.k)
    _launch(chosen, (c.size // chosen.rows**2, 1, 1), packed, [a, b, c])
    return {"c": c}


def _forward(problem: Forward, chosen: Instance) -> Arrays:
    """CK's three forward kernels, for dense keys, a table of pages and a table of tokens, share most arguments."""
    (q, k, v), o, length = problem.operands(chosen.arch), problem.output(), problem.length
    tensors = [q, k.swapaxes(1, 2), v.swapaxes(1, 2), o] if problem.page else [q, k, v, o]
    memory = [*tensors, *problem.inputs.values()]
    sizes = (length, length, problem.size, problem.size, problem.heads, problem.group)
    packed = struct.pack("<4Q6i", *_addresses(*tensors), *sizes)
    if chosen.direction == "batch_prefill":
        tokens = problem.inputs["table"].T * k.shape[1] + np.arange(k.shape[1], dtype=np.int32)
        tables = [np.array([0, length], np.int32), np.pad(tokens.ravel(), (0, 256))]  # it reads tiles ahead
        packed += struct.pack("<i4x2Q", length, *_addresses(*tables))
        memory += tables
    packed += struct.pack("<f", problem.scale * problem.descale**2 * _LOG2_E)
    packed = _aligned(packed + _strides(2, *tensors) + _strides(1, *tensors))
    if (bias := problem.inputs.get("bias")) is not None:
        packed += struct.pack("<Q", *_addresses(bias)) + b"".join(_strides(axis, bias) for axis in (2, 1, 0))
    packed += _CAUSAL * problem.causal
    if problem.is_fp8:  # the weights are stretched over fp8's range
        largest = float(ml_dtypes.finfo(q.dtype).max)  # type: ignore[no-untyped-call]
        packed += struct.pack("<2f", largest, problem.descale / largest)
    if chosen.direction == "pagedkv_prefill":
        packed = _aligned(packed) + _page_table(problem.inputs, k.shape[1])
    packed = _aligned(packed + _strides(0, *tensors))
    tiles = length // chosen.rows
    if chosen.direction == "fwd":
        _launch(chosen, (problem.heads, tiles, 1), packed + bytes(16), memory)
    else:
        _launch(chosen, (tiles, problem.heads, 1), packed, memory)
    return {"o": o}


def _backward(problem: Backward, chosen: Instance) -> Arrays:
    q, k, v, do, lse, delta = problem.arrays("q k v do lse delta")
    dq, dk, dv = np.zeros(q.shape, np.float32), poisoned(q.shape, q.dtype), poisoned(q.shape, q.dtype)
    tensors, size = (q, k, v, lse, do, delta, dq, dk, dv), problem.size
    sizes = (problem.length, problem.length, size, size, problem.heads, problem.group)
    packed = struct.pack("<9Q6i2f", *_addresses(*tensors), *sizes, size**-0.5, size**-0.5 * _LOG2_E)
    packed = _aligned(packed + _strides(2, q, k, v, do, dq, dk, dv) + _strides(1, q, k, v, do, lse, dq, dk, dv))
    packed = _aligned(packed + _CAUSAL * problem.causal + _strides(0, q, k, v, do, lse, dq, dk, dv))
    _launch(chosen, (cdiv(problem.length, chosen.rows), problem.heads, 1), packed, tensors)
    return {"dq": dq, "dk": problem.sum_groups(dk), "dv": problem.sum_groups(dv)}


def _decode(problem: Decode, chosen: Instance) -> Arrays:
    given, size, (rows, lse) = problem.inputs, problem.size, problem.partials()
    q, paging = given["q"], bytes(16) if problem.page is None else _page_table(given, problem.page)
    k, v = (given[name] if problem.page is None else given[f"{name}_pool"].swapaxes(1, 2) for name in "kv")
    # With heads packed into rows, CK takes a group for one head whose tokens lie a head apart.
    sizes = (problem.batch, 1, problem.length, size, size, q.shape[1], problem.group, problem.splits)
    packed = struct.pack("<5Q8if", *_addresses(q, k, v, lse, rows), *sizes, size**-0.5 * _LOG2_E)
    packed += _strides(2, q, k, v, rows[0]) + _strides(1, q, k, v, lse[0], rows[0]) + _strides(0, lse, rows)
    packed = _aligned(packed) + paging + _strides(0, q, k, v, lse[0], rows[0])
    _launch(chosen, (problem.splits, problem.kv_heads, problem.batch), _aligned(packed), [lse, rows, *given.values()])
    return problem.combine(rows, lse)


def _page_table(given: Arrays, page: int) -> bytes:
    table = given["table"]
    return struct.pack("<Q2iQ", *_addresses(table), table.shape[1], page, *_addresses(given["lengths"]))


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
