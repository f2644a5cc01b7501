"""An estimate of how many registers a laid-out function's tiles take."""

from __future__ import annotations

from ckdsl.ir.nodes import Block, Function, Value
from ckdsl.ir.opcodes import is_elementwise


def peak_registers(function: Function) -> int:
    return _peak(function.body, set())


def _peak(block: Block, after: set[Value]) -> int:
    live = after | _storage(block.yields)
    peak = _registers(live)
    for op in reversed(block.ops):
        live -= set(op.results)
        if op.blocks:
            inside = {value for inner in op.walk() for value in inner.results} | {a for b in op.blocks for a in b.args}
            read = _storage([value for inner in op.walk() if inner is not op for value in inner.operands]) - inside
            peak = max(peak, *(_peak(inner, live | read if op.code == "for" else set(live)) for inner in op.blocks))
            live |= read
        live |= _storage(op.operands)
        # Elementwise work is done a register at a time, so its operands need not all exist at once.
        peak = peak if is_elementwise(op) else max(peak, _registers(live))
    return peak


def _storage(values: list[Value]) -> set[Value]:
    """The tiles whose registers hold these values."""
    found = set()
    for value in values:
        if value.op.code in ("broadcast", "permute", "pad"):
            found |= _storage(value.op.operands)
        elif value.layout is not None:
            found.add(value)
    return found


def _registers(values: set[Value]) -> int:
    return sum(-(-value.spread.size * value.dtype.size // 4) for value in values)
