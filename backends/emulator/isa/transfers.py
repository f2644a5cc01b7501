"""What every memory instruction shares: how bytes move to and from registers, and what each atomic does."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.syntax import Operand
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa import numerics as num
from ckdsl.backends.emulator.isa.operands import HALVES, Reader, Writer, word_writer, writer
from ckdsl.backends.emulator.isa.rules import Function
from ckdsl.backends.emulator.isa.statement import Statement

_SIZES = {
    **dict.fromkeys(("byte", "ubyte", "sbyte", "b8", "u8", "i8"), 1),
    **dict.fromkeys(("short", "ushort", "sshort", "b16", "u16", "i16"), 2),
    "dword": 4,
    **{f"dwordx{words}": 4 * words for words in (2, 3, 4, 8, 16)},
    **{f"b{32 * words}": 4 * words for words in (1, 2, 3, 4, 8, 16)},
}
_SIGNED = ("sbyte", "sshort", "i8", "i16")


@dataclass(frozen=True)
class Width:
    """How much one lane moves."""

    size: int
    signed: bool = False
    half: int | None = None  # the half of a register that a `d16` form uses

    @staticmethod
    def parse(suffix: str) -> Width:
        """From the end of a mnemonic: `dwordx4`, `ubyte_d16_hi`, `d16_hi_b16`."""
        words = suffix.split("_")
        sizes = [word for word in words if word not in ("d16", "hi")]
        if len(sizes) != 1 or sizes[0] not in _SIZES:
            raise Unsupported(f"accesses of the form '{suffix}' are not modelled")
        return Width(_SIZES[sizes[0]], sizes[0] in _SIGNED, int("hi" in words) if "d16" in words else None)

    def extend(self, data: Array) -> Array:
        """One or two bytes, as a word."""
        return data.view(f"{'i' if self.signed else 'u'}{self.size}")[..., 0].astype(np.uint32)


def data_writer(statement: Statement, operand: Operand, width: Width) -> Writer:
    """Put loaded bytes, [wave, lane, size], into registers."""
    if width.size < 4:
        field = None if width.half is None else HALVES[width.half]
        write = writer(statement, operand, "u32", field)
        return lambda waves, data: write(waves, width.extend(data))
    writers = [word_writer(statement, operand.word(number)) for number in range(width.size // 4)]

    def write_words(waves: Waves, data: Array) -> None:
        words = data.view(np.uint32)
        for number, write_word in enumerate(writers):
            write_word(waves, words[..., number])

    return write_words


def data_reader(statement: Statement, operand: Operand, width: Width) -> Reader:
    """Take the bytes to store, [wave, lane, size], from registers."""
    half = width.half or operand.half or 0
    count = -(-width.size // 4)
    statement.reads(replace(operand, count=count), half if width.size < 4 else None)
    first, start = operand.index, 2 * half

    def read(waves: Waves) -> Array:
        words = np.empty((*waves.shape, count), np.uint32)
        for number in range(count):
            words[..., number] = waves.v[first + number]
        return words.view(np.uint8)[..., start : start + width.size]

    return read


COMPARE_AND_SWAP = ("cmpswap", "cmpst", "cmpstore")  # their data is the new value and then the expected one
# The new value of a memory cell, from its old value and the lane's data.
_ATOMICS: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda old, data: data - old,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "swap": lambda _old, data: data,
    "wrxchg": lambda _old, data: data,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    **dict.fromkeys(COMPARE_AND_SWAP, lambda old, pair: np.where(old == pair[:, 1:], pair[:, :1], old)),
}
_ATOMIC_TYPES = ("u32", "i32", "f32", "u64", "i64", "f64", "f16", "bf16")


@dataclass(frozen=True)
class Atomic:
    name: str
    size: int
    dtype: np.dtype[np.generic]

    @staticmethod
    def parse(suffix: str) -> Atomic | None:
        """From the end of a mnemonic: `add`, `smin_x2`, `max_rtn_u32`, `pk_add_bf16`."""
        name, *rest = [word for word in suffix.split("_") if word not in ("pk", "rtn")]
        sign, spelled = "u", "_".join(rest)
        if name in ("smin", "smax", "umin", "umax"):
            sign, name = "i" if name[0] == "s" else "u", name[1:]
        type_name = {"": f"{sign}32", "x2": f"{sign}64", "b32": "u32", "b64": "u64"}.get(spelled, spelled)
        if type_name not in _ATOMIC_TYPES or name not in _ATOMICS:
            return None
        dtype = num.DTYPES[type_name]
        return Atomic(name, max(dtype.itemsize, 4), dtype)

    def update(self, old: Array, data: Array) -> Array:
        new: Array = _ATOMICS[self.name](old.view(self.dtype), data.view(self.dtype))
        return new.astype(self.dtype).view(np.uint8)
