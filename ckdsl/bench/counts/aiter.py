"""AMD's hand-written attention, from the wheel that holds CK, launched as AITER's own host code launches it."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ckdsl.backends.emulator import CodeObject, Kind, launch
from ckdsl.backends.rocm.install import CK, Part, install, unpack_aiter_wheel
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts.problems import Arrays, Backward, Forward, Problem, poisoned
from ckdsl.errors import ArgumentError
from ckdsl.ir.types import BF16, F16, Data, cdiv

_FOLDERS: dict[tuple[str, type], str] = {
    ("gfx942", Forward): "gfx942/fmha_v3_fwd/MI300",
    ("gfx950", Forward): "gfx950/fmha_v3_fwd",
    ("gfx942", Backward): "gfx942/fmha_v3_bwd",
    ("gfx950", Backward): "gfx950/fmha_v3_bwd",
}
_SIZE = 128
_QUERY_TILE = 256  # of forward
_KEY_TILES = {"gfx942": 192, "gfx950": 256}  # of backward
_LENGTH_STEP = 64
_SLOT = 16  # bytes for each argument
_SPARE_ROWS = 256


def _fetch(part: Part, scratch: Path) -> Path:
    unpack_aiter_wheel(scratch, tuple(f"aiter_meta/hsa/{folder}/" for folder in _FOLDERS.values()))
    return scratch / "aiter_meta/hsa"


ASSEMBLY = Part("aiter-fmha", CK.version, "AMD's assembly (PyPI's amd-aiter wheel)", "pass --no-rivals", _fetch)


@dataclass(frozen=True)
class Instance:
    arch: str
    file: str  # under the wheel's aiter_meta/hsa

    @property
    def name(self) -> str:
        return Path(self.file).stem

    @property
    def hazards(self) -> list[Kind]:
        """Where it relies on timing."""
        if self.arch == "gfx950" and "causal" in self.name:  # no barrier lies between a workgroup's two tiles
            return [Kind.LDS_RACE, Kind.UNFINISHED_READ]
        # gfx942's backward passes a barrier with reads in flight.
        return [Kind.UNFINISHED_READ] * (self.arch == "gfx942" and self.name.startswith("bwd"))

    def binary(self) -> bytes:
        home = find_toolchain().home
        install([ASSEMBLY], home)
        return (ASSEMBLY.folder(home) / self.file).read_bytes()


def instance(problem: Problem, arch: str, *, atomic_bits: int = 32, rounding: str = "rtne") -> Instance | None:
    """Backward adds to dQ in 32 or 16 bits. gfx942 has a file for each `rounding` to bf16: rtne, rtna and rtz."""
    folder = _FOLDERS.get((arch, type(problem)))
    if folder is None or not isinstance(problem, Forward | Backward):
        return None
    if isinstance(problem, Forward) and (problem.bias or problem.page):
        return None
    is_forward = isinstance(problem, Forward)
    dtypes = (BF16,) if is_forward else (BF16, F16)
    if problem.size != _SIZE or problem.length % _LENGTH_STEP or problem.dtype not in dtypes:
        return None
    words = [
        f"{'fwd' if is_forward else 'bwd'}_hd{_SIZE}_{'bf16' if problem.dtype is BF16 else 'fp16'}",
        *["causal"] * problem.causal,
        *[f"a{atomic_bits}"] * (not is_forward),
        *[rounding] * (arch == "gfx942" and problem.dtype is BF16),
        *["psskddv"] * (arch == "gfx950" and not is_forward),
    ]
    return Instance(arch, f"{folder}/{'_'.join(words)}.co")


def named(file: str) -> Instance:
    """By its path in the wheel, or the part of that after `hsa/`."""
    file = file.rpartition("hsa/")[2]
    return Instance(file.partition("/")[0], file)


def run(problem: Problem, chosen: Instance) -> Arrays:
    if isinstance(problem, Forward):
        return _forward(problem, chosen)
    if isinstance(problem, Backward):
        return _backward(problem, chosen)
    raise ArgumentError(f"{chosen.name} does not solve {problem}")


def _forward(problem: Forward, chosen: Instance) -> Arrays:
    q, k, v = map(_with_spare_rows, problem.arrays("q k v"))
    o, length, heads = problem.output(), problem.length, problem.heads
    # How causal tiles are dealt to workgroups.
    order = 3 if problem.causal and (heads % 8 or length > 16384) else 5
    batch, head, row = q.strides[:3]
    arguments = [o, q, k, v, 0, problem.scale, length, row, _QUERY_TILE * row, head, batch, problem.group]
    arguments += [*k.strides[2::-1], order, 0, length, _SIZE, _SIZE, heads, *v.strides[2::-1], *o.strides[2::-1]]
    _launch(chosen, problem, _QUERY_TILE, arguments)
    return {"o": o}


def _backward(problem: Backward, chosen: Instance) -> Arrays:
    q, k, v, do, lse, delta = map(_with_spare_rows, problem.arrays("q k v do lse delta"))
    is_wide, length, tile = "_a32" in chosen.name, problem.length, _KEY_TILES[chosen.arch]
    dq = _with_spare_rows(np.zeros(q.shape, np.float32 if is_wide else q.dtype))
    dk, dv = poisoned(q.shape, q.dtype), poisoned(q.shape, q.dtype)

    def strides(*arrays: Data) -> list[int]:
        return [array.strides[axis] for array in arrays for axis in (1, 0, 2)]

    arguments = [dq, dk, dv, q, k, v, do, lse, delta, problem.scale, math.log2(math.e), length, tile * k.strides[2]]
    arguments += [*strides(q), problem.group, *strides(k), dk.strides[2]]
    if chosen.arch == "gfx950":
        arguments += [length, _SIZE, _SIZE, problem.heads, *strides(v, do), *strides(dk)[:2], *strides(dv)]
        arguments += [lse.strides[1], 0, 0, 0, 0, length]
    _launch(chosen, problem, tile, arguments)
    if chosen.arch == "gfx950" and not is_wide:
        dq = _unshuffled(dq)
    return {"dq": dq, "dk": problem.sum_groups(dk), "dv": problem.sum_groups(dv)}


def _unshuffled(dq: Data) -> Data:
    """gfx950's 16-bit atomics leave each block of 16 rows in the order of their registers."""
    blocks = dq.reshape(-1, 8, 2, 4, 4, 4, 2)  # block, channel // 16, two parts of it, row // 4, row % 4, channel % 2
    return blocks.transpose(0, 4, 5, 1, 3, 2, 6).reshape(dq.shape)


def _with_spare_rows(array: Data) -> Data:
    """A copy with mapped memory after it: some kernels prefetch past the end, through buffers with no bounds."""
    room = np.zeros(array.size + _SPARE_ROWS * _SIZE, array.dtype)
    room[: array.size] = array.ravel()
    return room[: array.size].reshape(array.shape)


@cache
def _code(chosen: Instance) -> CodeObject:
    return CodeObject(chosen.binary())


def _launch(chosen: Instance, problem: Forward | Backward, tile: int, values: Sequence[Any]) -> None:
    """A causal workgroup takes two tiles, a short one and a long one."""
    code = _code(chosen)
    (kernel,) = code.kernels.values()
    segment, memory = bytearray(kernel.kernarg_bytes), []
    for number, value in enumerate(values):
        if isinstance(value, np.ndarray):
            memory.append(value if value.base is None else value.base)
            value = value.ctypes.data
        struct.pack_into("<f" if isinstance(value, float) else "<Q", segment, number * _SLOT, value)
    arguments = [bytes(segment[slot.offset : slot.offset + slot.size]) for slot in kernel.explicit_arguments]
    grid, block = (cdiv(problem.length, tile << problem.causal), problem.heads, 1), (kernel.max_block_size, 1, 1)
    launch(code, kernel.name, grid, block, arguments, memory=memory, allow=chosen.hazards, progress=None)
