"""Register pressure, estimated from the tiles that are live at each point of a laid-out function."""

from __future__ import annotations

from ckdsl.ir import affine
from ckdsl.ir.nodes import Block, Function, Value
from ckdsl.ir.ops import Broadcast, Dot, DotWait, Elementwise, For, Pad, Permute, PersistentLoop
from ckdsl.ir.types import cdiv


def peak_registers(function: Function, only_at_dots: bool = False) -> int:
    """What is held as a dot is issued or finished is a firm need. The work in between can be done piecemeal."""
    return _peak(function.body, set(), only_at_dots)


def registers_of_dots(body: Block) -> int:
    """What a block's dots read and write in registers, if all are in flight at once."""
    dots = [op for op in body.ops if isinstance(op, Dot)]
    return registers_of(*_storage([value for dot in dots for value in (*dot.factors, dot.result)]))


def _peak(block: Block, after: set[Value], only_at_dots: bool) -> int:
    live = after | _storage(block.yields)
    peak = 0 if only_at_dots else registers_of(*live)
    for op in reversed(block.ops):
        live -= set(op.results)
        if op.blocks:
            inside = set(op.walk())
            operands = _storage([value for inner in inside - {op} for value in inner.operands])
            read = {value for value in operands if value.op not in inside}
            held = live | read if isinstance(op, For | PersistentLoop) else live
            peak = max(peak, *(_peak(inner, held, only_at_dots) for inner in op.blocks))
            live |= read
        live |= _storage(op.operands)
        # Elementwise work is done a register at a time, so its operands need not all exist at once.
        if isinstance(op, Dot | DotWait) or not (only_at_dots or isinstance(op, Elementwise)):
            peak = max(peak, registers_of(*live))
    return peak


def _storage(values: list[Value]) -> set[Value]:
    """The tiles whose registers hold these values."""
    found = set()
    for value in values:
        if isinstance(value.op, Broadcast | Permute | Pad):
            found |= _storage(value.op.operands)
        elif value.layout is not None and affine.linear(value) is None:  # positions are constants, added to one number
            found.add(value)
    return found


def registers_of(*values: Value) -> int:
    return sum(cdiv(value.distribution.size * value.dtype.bits, 32) if value.shape else 1 for value in values)
