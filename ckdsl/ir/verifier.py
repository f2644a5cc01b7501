"""Checks that IR is well formed. Every failure is a bug in the pass that made it."""

from __future__ import annotations

from collections.abc import Callable

from ckdsl.errors import CompilerBug
from ckdsl.ir.access import accessed, indices_of
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.opcodes import OPCODES, TENSOR_WRITES
from ckdsl.ir.types import BOOL, F32, I32, Type


def verify(function: Function, after: str = "the front end") -> None:
    def visit(block: Block, outer: set[Value]) -> None:
        defined = outer | set(block.args)
        for op in block.ops:
            if not defined.issuperset(op.operands):
                raise CompilerBug(f"after {after}: {op} reads a value that is not in scope")
            if not _is_well_typed(op) or not _layouts_agree(op):
                types = ", ".join(str(value.type) for value in op.operands)
                raise CompilerBug(f"after {after}: {op} on ({types}) breaks its rule: {OPCODES[op.code].meaning}")
            for inner in op.blocks:
                visit(inner, defined)
            defined.update(op.results)
        if not defined.issuperset(block.yields):
            raise CompilerBug(f"after {after}: a block yields a value that is not in scope")

    visit(function.body, set())


def _is_well_typed(op: Op) -> bool:
    if OPCODES[op.code].elementwise:
        return _elementwise(op)
    return ("axes" not in op.attrs or _access(op)) and _RULES.get(op.code, lambda _: True)(op)


def _elementwise(op: Op) -> bool:
    opcode, result = OPCODES[op.code], op.result
    if len(op.operands) != opcode.arity or any(x.shape not in ((), result.shape) for x in op.operands):
        return False
    source = op.operands[-1].dtype
    if op.code == "cast":
        return F32 in (source, result.dtype) or not (source.is_narrow or result.dtype.is_narrow)
    if op.code == "bitcast":
        return source.size == result.dtype.size
    expected = [BOOL, source, source] if op.code == "where" else [source] * opcode.arity
    return (
        [x.dtype for x in op.operands] == expected
        and source in opcode.accepts
        and result.dtype is (BOOL if opcode.compares else source)
    )


def _access(op: Op) -> bool:
    tile, indices = accessed(op), indices_of(op)
    source = op.attrs.get("tensor") or op.operands[0]
    return (
        len(indices) == len(source.shape)
        and source.dtype is tile.dtype
        and (op.code not in TENSOR_WRITES or op.attrs["tensor"].writable)
        and all(index.lo.type == index.hi.type == Type(I32) for index in indices)
        and all(index.offset.type in (Type(I32), Type(I32, tile.shape)) for index in indices)
        and all(index.dim is None or index.dim < len(tile.shape) for index in indices)
    )


def _broadcast(op: Op) -> bool:
    source, dims = op.operands[0], op.attrs["dims"]
    return source.shape == tuple(1 if dim is None else op.result.shape[dim] for dim in dims)


def _concat(op: Op) -> bool:
    axis, shape = op.attrs["axis"], op.result.shape
    others = {(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in [*op.operands, op.result]}
    return len(others) == 1 and sum(x.shape[axis] for x in op.operands) == shape[axis]


def _reduce(op: Op) -> bool:
    source, axis = op.operands[0], op.attrs["axis"]
    shape = op.result.shape[1:] if op.attrs.get("per_wave") else op.result.shape
    return (
        source.dtype in OPCODES[op.attrs["combine"]].accepts and shape == source.shape[:axis] + source.shape[axis + 1 :]
    )


def _dot(op: Op) -> bool:
    a, b, c = op.operands
    return (
        len(a.shape) == len(b.shape) == 2
        and a.shape[1] == b.shape[0]
        and a.dtype is b.dtype
        and a.dtype.is_float
        and c.type == op.result.type == Type(F32, (a.shape[0], b.shape[1]))
    )


def _alike(*lists: list[Value]) -> bool:
    return len({tuple((value.type, value.layout) for value in values) for values in lists}) == 1


def _for(op: Op) -> bool:
    (body,) = op.blocks
    return op.operands[0].type == Type(I32) and _alike(op.operands[1:], body.args[1:], body.yields, op.results)


_RULES: dict[str, Callable[[Op], bool]] = {
    "broadcast": _broadcast,
    "reshape": lambda op: op.operands[0].type.elements == op.result.type.elements,
    "concat": _concat,
    "pad": lambda op: all(a <= b for a, b in zip(op.operands[0].shape, op.result.shape, strict=True)),
    "reduce": _reduce,
    "dot": _dot,
    "load": lambda op: op.operands[0].type == Type(op.result.dtype),
    "for": _for,
    "if": lambda op: op.operands[0].type == Type(BOOL) and _alike(op.results, *(block.yields for block in op.blocks)),
    "assert": lambda op: op.operands[0].dtype is BOOL,
    "read": lambda op: op.operands[0].type == Type(op.result.dtype, op.result.shape, shared=True),
    "write": lambda op: op.operands[0].type == Type(op.operands[1].dtype, op.operands[1].shape, shared=True),
}


def _layouts_agree(op: Op) -> bool:
    tiles = [value for value in [*op.operands, *op.results] if value.shape and not value.type.shared]
    if all(tile.layout is None for tile in tiles):
        return True
    if not all(tile.layout is not None and tile.layout.covers(tile.shape) for tile in tiles):
        return False
    if op.code == "broadcast" and len(tiles) == 2:
        return tiles[0].layout == tiles[1].distribution.projected(op.attrs["dims"])
    if OPCODES[op.code].elementwise or op.code == "pad" or "axes" in op.attrs:
        return len({tile.layout for tile in tiles}) == 1
    return True
