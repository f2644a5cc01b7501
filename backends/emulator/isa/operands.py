"""Builds the closures that read an operand as a numpy type, and that write a result back.

Values broadcast against [wave, lane]: a scalar register is [wave, 1] and a constant is [1, 1].
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.syntax import Operand
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa import numerics as num
from ckdsl.backends.emulator.isa.statement import Statement

Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Any], None]


class Field(NamedTuple):
    """Part of a 32-bit register."""

    shift: int
    width: int

    @property
    def half(self) -> int | None:
        return self.shift // 16 if self.width <= 16 else None


HALVES = (Field(0, 16), Field(16, 16))
WHOLE = Field(0, 32)

_BITS = {"u8": 8, "u16": 16, "i16": 16, "f16": 16, "bf16": 16, "f16bits": 16}
_BITS |= {"u64": 64, "i64": 64, "f64": 64, "f64bits": 64, "f32x2": 64}
_VIEWS = {"i32": np.int32, "f32": np.float32, "i64": np.int64, "f64": np.float64, "u16": np.int32}


def bits_of(type_name: str) -> int:
    return _BITS.get(type_name, 32)


def then(read: Reader, step: Callable[[Array], Array]) -> Reader:
    return lambda waves: step(read(waves))


def constant(value: Array) -> Reader:
    return lambda _waves: value


def reader(
    statement: Statement,
    operand: Operand,
    type_name: str,
    field: Field | None = None,
    shuffle: Callable[[Reader], Reader] | None = None,
) -> Reader:
    """Read an operand with its modifiers. `field` selects part of the register; `shuffle` mixes lanes."""
    if type_name == "mask":
        return _mask_reader(statement, operand)
    bits = bits_of(type_name)
    if operand.half is not None and bits != 8:
        field = HALVES[operand.half]
    if field is None or field == WHOLE:
        field = Field(0, bits) if bits < 32 else None

    read = raw_reader(statement, operand, type_name, field.half if field else None)
    if shuffle:
        read = shuffle(read)
    if field:
        read = then(read, _extractor(field, operand.sign_extend, bits))
    sign = 1 << bits - 1
    if operand.absolute:
        read = then(read, lambda raw: raw & (sign - 1))
    if operand.negate:
        read = then(read, lambda raw: raw ^ sign)

    if type_name in _VIEWS:
        view = _VIEWS[type_name]
        read = then(read, lambda raw: raw.view(view))
    elif type_name in ("f16", "bf16"):
        read = then(read, num.widening_table(type_name).take)
    elif type_name == "i16":
        read = then(read, lambda raw: raw.astype(np.int16).astype(np.int32))
    elif type_name == "bool":
        read = then(read, lambda raw: raw != 0)
    # A constant's closures ignore the waves, so they can run now.
    return read if operand.register_set or shuffle else constant(read(None))  # type: ignore[arg-type]


def raw_reader(statement: Statement, operand: Operand, type_name: str = "u32", half: int | None = None) -> Reader:
    """An operand's bits, as uint32 or uint64."""
    double = bits_of(type_name) == 64
    statement.reads(replace(operand, count=1 + double), half)
    index = operand.index
    if operand.file == "vector":
        if double:
            return lambda waves: waves.v[index + 1].astype(np.uint64) << 32 | waves.v[index]
        return lambda waves: waves.v[index]
    if operand.file == "scalar":
        if double:
            return lambda waves: waves.s[:, index : index + 2].view(np.uint64)
        return lambda waves: waves.s[:, index : index + 1]
    return constant(np.array([[_encode(operand, type_name)]], np.uint64 if double else np.uint32))


def _encode(operand: Operand, type_name: str) -> int:
    value, double = operand.value, bits_of(type_name) == 64
    if isinstance(value, float):
        narrow = next((name for name in ("f16", "bf16") if type_name.startswith(name)), None)
        if narrow:
            return int(num.narrow_bits(np.array([value]), narrow)[0])
        return int(np.float64(value).view(np.uint64)) if double else int(np.float32(value).view(np.uint32))
    if double and operand.literal and 0 <= value < 1 << 32:
        if type_name.startswith("f64"):
            return value << 32  # a literal is the upper word of a double
        if type_name == "i64" and value >> 31:
            value -= 1 << 32
    return value % (1 << (64 if double else 32))


def _extractor(field: Field, sign_extend: bool, bits: int) -> Callable[[Array], Array]:
    shift, width = field
    if sign_extend:
        keep = (1 << bits) - 1
        return lambda raw: (raw.view(np.int32) << 32 - shift - width >> 32 - width).view(np.uint32) & keep
    keep = (1 << width) - 1
    if shift == 0:
        return lambda raw: raw & keep
    if shift + width == 32:
        return lambda raw: raw >> shift
    return lambda raw: raw >> shift & keep


def _mask_reader(statement: Statement, operand: Operand) -> Reader:
    if operand.file != "scalar":
        bits = np.array([_encode(operand, "i64")], np.uint64).view(np.uint8)
        return constant(np.unpackbits(bits, bitorder="little")[None, : statement.target.lanes].view(np.bool_))
    statement.reads(replace(operand, count=statement.target.lanes // 32))
    return lambda waves: waves.lane_mask(operand.index)


def writer(
    statement: Statement, operand: Operand, type_name: str, field: Field | None = None, rest: str = ""
) -> Writer:
    """Write a result to the active lanes.

    With a `field`, `rest` says what becomes of the other bits: they are kept, or it is "zero" or "sign".
    """
    if operand.file == "none":
        return lambda _waves, _value: None
    if type_name == "mask":
        return _mask_writer(statement, operand)
    if bits_of(type_name) == 64:
        return _pair_writer(statement, operand, type_name)

    encode = encoder(statement, type_name)
    if field is None or field == WHOLE:
        write = word_writer(statement, operand)
        return lambda waves, value: write(waves, encode(waves, value))

    shift, width = field
    keep = (1 << width) - 1
    write = word_writer(statement, operand, None if rest else field.half)
    if rest == "zero":
        return lambda waves, value: write(waves, (encode(waves, value) & keep) << shift)
    if rest == "sign":
        spare = 32 - width
        return lambda waves, value: write(waves, encode(waves, value).view(np.int32) << spare >> spare << shift)
    others = 0xFFFF_FFFF ^ keep << shift
    index = operand.index
    return lambda waves, value: write(waves, waves.v[index] & others | (encode(waves, value) & keep) << shift)


def encoder(statement: Statement, type_name: str) -> Callable[[Waves, Array], Array]:
    """Round or truncate a result to its type, and give the bits as uint32."""
    if type_name == "f32":
        return lambda _waves, value: value.astype(np.float32, copy=False).view(np.uint32)
    if type_name == "bf16":
        return lambda _waves, value: num.narrow_bits(value, "bf16")
    if type_name == "f16":
        mode = raw_reader(statement, Operand("scalar", registers.MODE))
        return lambda waves, value: num.narrow_bits(value, "f16", saturate=mode(waves) & num.FP16_OVERFLOW)
    return lambda _waves, value: value.astype(np.uint32, copy=False)


def word_writer(statement: Statement, operand: Operand, half: int | None = None) -> Writer:
    statement.writes(replace(operand, count=1), half)
    index = operand.index

    def write_vector(waves: Waves, bits: Array) -> None:
        if waves.active is None:
            waves.v[index] = bits
        else:
            np.copyto(waves.v[index], bits, casting="unsafe", where=waves.active)

    def write_scalar(waves: Waves, bits: Array) -> None:
        waves.s[:, index : index + 1] = bits

    def write_exec(waves: Waves, bits: Array) -> None:
        write_scalar(waves, bits)
        waves.refresh_active()

    if operand.file == "vector":
        return write_vector
    if operand.file != "scalar":
        raise Unsupported("its destination is not a register")
    return write_exec if index in (registers.EXEC, registers.EXEC + 1) else write_scalar


def _pair_writer(statement: Statement, operand: Operand, type_name: str) -> Writer:
    low, high = (word_writer(statement, operand.word(number)) for number in range(2))
    dtype = np.float64 if type_name == "f64" else np.uint64

    def write_floats(waves: Waves, values: tuple[Array, Array]) -> None:
        first, second = (value.astype(np.float32).view(np.uint32) for value in values)
        low(waves, first)
        high(waves, second)

    def write(waves: Waves, value: Array) -> None:
        bits = value.astype(dtype).view(np.uint64)
        low(waves, bits.astype(np.uint32))
        high(waves, (bits >> 32).astype(np.uint32))

    return write_floats if type_name == "f32x2" else write


def _mask_writer(statement: Statement, operand: Operand) -> Writer:
    words = statement.target.lanes // 32
    statement.writes(replace(operand, count=words))
    index = operand.index

    def write(waves: Waves, value: Array) -> None:
        bits = np.broadcast_to(value, waves.shape) if waves.active is None else value & waves.active
        waves.s[:, index : index + words] = (
            np.packbits(bits.ravel(), bitorder="little").view(np.uint32).reshape(-1, words)
        )
        if index == registers.EXEC:
            waves.refresh_active()

    return write
