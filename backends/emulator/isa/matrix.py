"""The matrix instructions, MFMA and WMMA: D = A B + C, as one batched product over all waves.

A wave's lanes form groups of M. Lane `i` of a group holds part of row `i` of A, and part of column `i` of B, C and D.
A and B share their order of k, so the product does not depend on it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Run
from ckdsl.backends.emulator.core.syntax import Operand
from ckdsl.backends.emulator.core.targets import Target
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa import numerics as num
from ckdsl.backends.emulator.isa.operands import Reader, reader
from ckdsl.backends.emulator.isa.statement import Statement

_NAME = re.compile(
    r"v_(?:mfma|wmma)(?P<scaled>_scale)?_(?P<result>f32|i32|f64)_(?P<size>\d+)x\d+x\d+(?:_\d+b)?"
    r"_?(?P<a>f16|bf16|xf32|f32|f64|i8|iu8|fp8|bf8|f8f6f4)(?:_1k)?(?:_(?P<b>fp8|bf8))?"
)
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}
_WIDE_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}
_FP4, _NIBBLES = (
    np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    np.array([0, 4], np.uint8),
)

Decode = Callable[[Array], Array]


@dataclass(frozen=True)
class _Layout:
    """Where a product's elements lie. Row `(chunk * groups + group) * run + step` of a block of D is held by that
    group of lanes, in register `(block * chunks + chunk) * run + step`.
    """

    size: int  # M, and N
    groups: int
    run: int


def bind(statement: Statement) -> Run | None:
    name = _NAME.fullmatch(statement.name)
    if name is None:
        return None
    statement.operation.unit = "matrix"
    d, a, b, c, *scales = statement.operands
    size, lanes = int(name["size"]), statement.target.lanes
    words = 2 if name["result"] == "f64" else 1
    blocks = d.count // words * lanes // size**2  # independent products
    if words == 2 and size == 4:
        raise Unsupported(f"{statement.mnemonic} is not modelled")
    run_length = 1 if words == 2 else {9: 4, 11: 1, 12: 8}[statement.target.generation]
    layout = _Layout(size, lanes // size, run_length)

    decode_a, decode_b = _decoders(statement, name["a"], name["b"] or name["a"])
    replicated = statement.target.generation == 11
    apart = replicated or blocks > 1  # each group of lanes holds a whole A and B
    read_a = _factor_reader(statement, a, layout, decode_a, apart)
    read_b = _factor_reader(statement, b, layout, decode_b, apart)
    if name["scaled"]:
        read_a = _scaled(statement, read_a, scales[0], 0, layout)
        read_b = _scaled(statement, read_b, scales[1], 1, layout)
    accumulate = _accumulator(statement, d, c, name["result"], layout)

    def multiply(waves: Waves) -> None:
        accumulate(waves, _product(read_a(waves), read_b(waves)))

    def multiply_by_halves(waves: Waves) -> None:
        # On gfx11 both half-waves must hold all of A and B. Each makes its rows of D from its own copy.
        rows = read_a(waves)
        own_rows = np.stack([rows[:, 0, 0::2], rows[:, 1, 1::2]], axis=1)
        accumulate(waves, _product(own_rows, read_b(waves)).swapaxes(1, 2))

    return multiply_by_halves if replicated else multiply


def _product(a: Array, b: Array) -> Array:
    """a @ b.T. In f32, BLAS would round an element differently by its place in the tile, which no chip does."""
    return np.asarray(np.matmul(a, b.swapaxes(-1, -2), dtype=np.float64), a.dtype)


def _decoders(statement: Statement, *formats: str) -> list[Decode]:
    if formats[0] == "f8f6f4":
        codes = statement.number("cbsz"), statement.number("blgp")
        if not _WIDE_FORMATS.keys() >= set(codes):
            raise Unsupported("6-bit matrix operands are not modelled")
        return [_in_order_of_k(_WIDE_FORMATS[code], statement.target) for code in codes]
    if formats[0] == "iu8":
        formats = tuple("i8" if signed else "u8" for signed in statement.numbers("neg_lo")[:2])
    return [_decoder(name, statement.target) for name in formats]


def _in_order_of_k(name: str, target: Target) -> Decode:
    """A lane holds 32 neighbours of fp4. Of fp8 it holds 16, and 16 more from the second half of k."""
    if name == "fp4":
        return lambda words: _FP4.take(words.view(np.uint8)[..., None] >> _NIBBLES & 15).reshape(*words.shape[:-1], -1)
    decode = _decoder(name, target)
    return lambda words: (
        decode(words).reshape(*words.shape[:-1], -1, 2, 16).swapaxes(-2, -3).reshape(*words.shape[:-1], -1)
    )


def _decoder(name: str, target: Target) -> Decode:
    if name in ("f32", "f64"):
        return lambda words: words.view(num.DTYPES[name])
    if name == "xf32":
        return lambda words: (words & 0xFFFF_E000).view(np.float32)  # ten bits of mantissa
    if name in ("i8", "u8"):
        # Sums of these products are small integers, and so exact in floats, for which numpy has a fast product.
        return lambda words: words.view(np.int8 if name == "i8" else np.uint8).astype(np.float32)
    table = _flushing_table(name) if target.flushes_matrix_denormals else num.widening_table(name, target.fnuz)
    return lambda words: table.take(words.view(np.uint8 if len(table) == 256 else np.uint16))


@functools.cache
def _flushing_table(name: str) -> Array:
    table = num.widening_table(name, False)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(table) < _SMALLEST_NORMAL[name], np.copysign(np.float32(0), table), table)


def _factor_reader(statement: Statement, operand: Operand, layout: _Layout, decode: Decode, apart: bool) -> Reader:
    """Read A, or B transposed, as [wave, row, k]. With `apart`, each group is a matrix: [wave, group, row, k]."""
    if operand.file != "vector":
        raise Unsupported("a matrix operand that is not in vector registers is not modelled")
    statement.reads(operand)
    first, count = operand.index, operand.count

    def read(waves: Waves) -> Array:
        held = waves.v[first : first + count].reshape(count, -1, layout.groups, layout.size)
        if apart:
            return decode(np.ascontiguousarray(held.transpose(1, 2, 3, 0)))
        by_row = np.empty((waves.shape[0], layout.size, layout.groups, count), np.uint32)
        np.copyto(by_row.transpose(3, 0, 2, 1), held)
        return decode(by_row.reshape(waves.shape[0], layout.size, -1))

    return read


def _scaled(statement: Statement, read: Reader, operand: Operand, position: int, layout: _Layout) -> Reader:
    """Multiply each 32 terms of a row by a power of two, which a byte of that group's lane holds with a bias of 127."""
    byte = statement.numbers("op_sel")[position] + 2 * statement.numbers("op_sel_hi")[position]
    read_scale = reader(statement, operand, "u32")

    def read_scaled(waves: Waves) -> Array:
        exponents = np.broadcast_to(read_scale(waves) >> 8 * byte & 0xFF, waves.shape)
        exponents = exponents.reshape(-1, layout.groups, layout.size).swapaxes(1, 2).astype(np.int32)
        scales = np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127))
        return np.asarray(read(waves) * np.repeat(scales, 32, axis=2))

    return read_scaled


def _accumulator(
    statement: Statement, d: Operand, c: Operand, type_name: str, layout: _Layout
) -> Callable[[Waves, Array], None]:
    """Write C plus a product, [wave, (block,) row, column], to D. Matrix instructions ignore EXEC."""
    statement.writes(d)
    dtype = num.DTYPES[type_name]
    if c.file == "vector":
        statement.reads(c)
    else:
        read_constant = reader(statement, c, type_name)

    def in_register_order(product: Array) -> Array:
        if layout.size == 4:  # each group of lanes holds a whole block
            return product.transpose(2, 0, 1, 3)[None]
        split = product.reshape(len(product), -1, layout.groups, layout.run, layout.size)
        return split.transpose(1, 3, 0, 2, 4)

    def accumulate(waves: Waves, product: Array) -> None:
        ordered = in_register_order(product.astype(dtype, copy=False))
        addend: Array
        if c.file == "vector":
            addend = _elements(waves.v[c.index : c.index + c.count], dtype).reshape(ordered.shape)
        else:
            addend = read_constant(waves).reshape(-1, 1, 1)
        target = waves.v[d.index : d.index + d.count]
        if dtype == np.float64:
            words = np.ascontiguousarray(ordered + addend).view(np.uint32).reshape(-1, *waves.shape, 2)
            target[:] = words.transpose(0, 3, 1, 2).reshape(target.shape)
        else:
            np.add(addend, ordered, out=target.view(dtype).reshape(ordered.shape))

    return accumulate


def _elements(words: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype == np.float64:
        return np.asarray((words[1::2].astype(np.uint64) << 32 | words[0::2]).view(np.float64))
    return words.view(dtype)
