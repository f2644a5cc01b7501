"""Checks that IR is well formed. Every failure is a bug in the pass that made it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckdsl.errors import CompilerBug
from ckdsl.ir import ops
from ckdsl.ir.nodes import Block, Const, Function, Op, Value, View
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.types import BF16, BOOL, E8M0, F16, F32, I32, Type
from ckdsl.ir.views import views_of

_INDEX, _TRUTH = Type(I32), Type(BOOL)


def verify(function: Function, after: str = "the front end") -> None:
    def visit(block: Block, outer: set[Value]) -> None:
        defined = outer | set(block.args)
        for op in block.ops:
            if not defined.issuperset(op.operands):
                raise CompilerBug(f"after {after}: {op} reads a value that is not in scope")
            if (isinstance(op, ops.Access) and not _access(op)) or not RULES[type(op)](op) or not _layouts_agree(op):
                types = ", ".join(str(value.type) for value in op.operands)
                raise CompilerBug(f"after {after}: {op} on ({types}) breaks its rule: {type(op).__doc__}")
            for inner in op.blocks:
                visit(inner, defined)
            defined.update(op.results)
        if not defined.issuperset(block.yields):
            raise CompilerBug(f"after {after}: a block yields a value that is not in scope")

    visit(function.body, set())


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


def _access(op: ops.Access) -> bool:
    source, shape = op.tensor if isinstance(op, ops.TensorAccess) else op.operands[0], op.tile.shape
    return (
        len(op.axes) == len(source.shape)
        and source.dtype is op.tile.dtype
        and all(index.lo.type == index.hi.type == _INDEX for index in op.indices)
        and all(index.offset.type in (_INDEX, Type(I32, shape)) for index in op.indices)
        and all(index.dim is None or index.dim < len(shape) for index in op.indices)
    )


def _concat(op: ops.Concat) -> bool:
    others = {(x.dtype, x.shape[: op.axis], x.shape[op.axis + 1 :]) for x in [*op.operands, op.result]}
    return len(others) == 1 and sum(x.shape[op.axis] for x in op.operands) == op.result.shape[op.axis]


def _reduce(op: ops.Reduce) -> bool:
    (source,) = op.operands
    kept = source.shape[: op.axis] + source.shape[op.axis + 1 :]
    return source.dtype in OPCODES[op.combine].accepts and op.result.shape[op.per_wave :] == kept


def _scan(op: ops.Scan) -> bool:
    tiles, scalars = op.operands[: len(op.outputs)], op.operands[len(op.outputs) :]
    dtypes = [x.dtype for x in (*tiles, *op.operands)] + [step.dtype for step in op.steps]
    return (
        {tile.shape for tile in tiles} == {op.result.shape}
        and not any(scalar.shape for scalar in scalars)
        and [dtypes[output] for output in op.outputs] == [tile.dtype for tile in tiles]
        and op.result.dtype is tiles[op.index].dtype
    )


def _dot(op: ops.Dot) -> bool:
    sides = zip(op.contracted, op.result.shape * 2, strict=False)
    return (
        all(len(x.shape) == 2 and (x.shape[k] * span, x.shape[1 - k]) == (op.depth, n) for (x, k, span), n in sides)
        and [scale.dtype for scale in op.scales] in ([], [E8M0, E8M0])
        and op.acc.type == op.result.type
        and {dtype.accumulator for dtype in op.formats} == {op.result.dtype}
        and (op.plan.instruction.dtypes == op.formats if op.plan else not (op.in_flight or views_of(op)))
    )


def _reinterpret(op: ops.Reinterpret) -> bool:
    return len({(x.shape[:-1], x.type.elements * x.dtype.bits) for x in (*op.operands, op.result)}) == 1


def _permute(op: ops.Permute | ops.Shuffle) -> bool:
    are_there = all(register < op.operands[operand].distribution.size for operand, register in op.sources)
    return are_there and len(op.sources) == op.result.distribution.size


def _alike(*lists: list[Value]) -> bool:
    return len({tuple((value.type, value.layout) for value in values) for values in lists}) == 1


def _takes(op: Op, *types: Type) -> bool:
    return tuple(value.type for value in op.operands) == types


def _on_view(op: Op, *types: Type) -> bool:
    """Whether it takes a view, and then these."""
    return op.operands[0].type.shared and _takes(op, op.operands[0].type, *types)


def _is_view_of(view: Value, tile: Value) -> bool:
    return view.type == Type(tile.dtype, tile.shape, "shared")


# A backend adds the rules of its own operations.
RULES: dict[type[Op], Callable[[Any], bool]] = {
    Const: lambda op: _takes(op) and not op.result.shape,
    ops.Param: lambda op: _takes(op) and not op.result.shape and (op.result.dtype is I32 or not op.is_size),
    ops.LinearId: lambda op: _takes(op) and op.result.type == _INDEX,
    ops.ProgramId: lambda op: _takes(op, _INDEX, _INDEX) or _takes(op, _INDEX, _INDEX, _INDEX),
    ops.Arange: lambda op: op.result.dtype is I32 and len(op.result.shape) == 1,
    View: lambda op: _takes(op, _INDEX) and op.result.type.shared and len(op.origin) == len(op.buffer.shape),
    ops.Elementwise: _elementwise,
    ops.ScaledExp: lambda op: _elementwise(op) and not op.operands[1].shape,
    ops.Paired: lambda op: op.result.dtype in (F16, BF16) and len(op.operands) == 2 - (op.operation == "widen"),
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.Histogram: lambda op: op.operands[0].dtype is op.result.dtype is I32,
    ops.Dot: _dot,
    ops.Broadcast: lambda op: (
        op.operands[0].shape == tuple(1 if dim is None else op.result.shape[dim] for dim in op.dims)
    ),
    ops.Reshape: lambda op: op.operands[0].type.elements == op.result.type.elements,
    ops.Reinterpret: _reinterpret,
    ops.Concat: _concat,
    ops.Pad: lambda op: all(a <= b for a, b in zip(op.operands[0].shape, op.result.shape, strict=True)),
    ops.Permute: _permute,
    ops.Shuffle: _permute,
    ops.JoinLanes: lambda op: _alike(op.operands, op.results) and op.result.dtype in OPCODES[op.combine].accepts,
    ops.JoinHalves: lambda op: op.operands[0].distribution.joined_halves() == op.result.layout,
    ops.Extract: lambda op: len(op.leading) == 1,
    ops.Load: lambda op: op.operands[0].type == Type(op.result.dtype),
    ops.Store: lambda op: op.tensor.writable,
    ops.Atomic: lambda op: op.tensor.writable and len(op.leading) == 1 + (op.combine == "cas"),
    ops.Copy: lambda op: op.tile.type.shared and op.operands[1].type == _TRUTH and not op.tensor.writable,
    ops.TmaStore: lambda op: op.tensor.writable and op.operands[1].type.shared,
    ops.Read: lambda op: _is_view_of(op.operands[0], op.result),
    ops.Write: lambda op: _is_view_of(*op.operands),
    ops.Clip: lambda op: _on_view(op, _INDEX, _INDEX, _INDEX),
    ops.For: lambda op: (
        op.operands[0].type == _INDEX
        and _alike(op.operands[1:], op.body.args[1:], op.body.yields, op.results)
        and (op.operands[1].type == _TRUTH if op.breaks else op.operands[0].constant != ops.FOREVER or op.may_end_early)
    ),
    ops.If: lambda op: _takes(op, _TRUTH) and _alike(op.results, *(block.yields for block in op.blocks)),
    ops.Return: _takes,
    ops.Assert: lambda op: op.operands[0].dtype is BOOL,
    ops.Print: lambda op: op.texts.count(None) == len(op.operands),
    ops.WarpSpecialize: lambda op: (
        len(op.blocks) == 2 and not op.blocks[0].find(ops.Barrier) and not op.blocks[1].find(ops.Acquire)
    ),
    ops.PersistentLoop: lambda op: _takes(op, _INDEX) and len(op.blocks) == 1,
    ops.Wait: lambda op: _on_view(op) and op.engine == op.operands[0].op.buffer.staging.engine,
    ops.Barrier: _takes,
    ops.NextStage: lambda op: op.result.type == _INDEX and op.buffer.staging.engine in ("tma", "warpgroup"),
    ops.Acquire: lambda op: _on_view(op) and op.operands[0].op.buffer.staging.engine in ("tma", "warpgroup"),
    ops.Release: lambda op: _on_view(op, _TRUTH) and op.operands[0].op.buffer.staging.engine in ("tma", "warpgroup"),
    ops.DotWait: lambda op: not op.results or (_alike(op.operands[:1], op.results) and op.operands[0].op.in_flight),
    ops.PhaseShift: _takes,
    ops.PingPong: lambda op: len(op.operands) <= 1,
}


def _layouts_agree(op: Op) -> bool:
    tiles = [value for value in [*op.operands, *op.results] if value.shape and not value.type.shared]
    if all(tile.layout is None for tile in tiles):
        return True
    if not all(tile.layout is not None and tile.layout.covers(tile.shape) for tile in tiles):
        return False
    if isinstance(op, ops.Broadcast) and len(tiles) == 2:
        return tiles[0].layout == tiles[1].distribution.projected(op.dims)
    if isinstance(op, ops.Elementwise | ops.Pad | ops.Access):
        return len({tile.layout for tile in tiles}) == 1
    return True
