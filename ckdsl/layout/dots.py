"""Instruction selection for dots. `widen_dots` casts a type that the target cannot multiply to one that it can.
`plan_dots` applies the choices of `dot_search`, transposing and padding each dot to suit its instruction.

    dot(p: e4m3[64, 40], v)    ->    dot(pad(bf16(v)).T, pad(bf16(p)).T, plan=mfma 32x32x8 on 1x2).T
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Dot, Pad
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import BF16, F32, Type
from ckdsl.ir.views import cut, is_transpose
from ckdsl.layout.dot_search import accumulated_dots, choose_dots, choose_waves
from ckdsl.transforms.placements import dim_in_root, root_of
from ckdsl.transforms.reload import can_extend, reload


def widen_dots(function: Function, context: Context) -> Function:
    """Where the target cannot multiply a type, uses one that holds all of its values."""
    return _Widener(function, context).run()


def plan_dots(function: Function, context: Context) -> Function:
    """Fixes the number of waves, and gives each dot a plan: transposed if that is better, and padded along k."""
    return _Orienter(replace(function, waves=choose_waves(function, context)), context).run()


class _Widener(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.native = {unit.dtype for unit in context.target.instructions}

    def visit(self, op: Op) -> None:
        if not isinstance(op, Dot) or op.operands[0].dtype in self.native:
            return self.copy(op)
        wider = BF16 if op.operands[0].dtype.is_fp8 else F32
        a, b, c = map(self.get, op.operands)
        operands = [self.b.cast(a, wider), self.b.cast(b, wider), c]
        return self.define(op.result, self.b.value(op.with_operands(operands), op.result.type))


class _Orienter(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.target = context.target
        self.choices = choose_dots(source, context)
        # A load that one dot needs padded is padded for all that read it in place, so that they share one buffer.
        self.paddings: dict[Op, tuple[int, int]] = {}
        self.padded: dict[tuple[Value, int, int], Value] = {}
        for dot, choice in self.choices.items():
            for along_k, operand in zip((1, 0), dot.factors, strict=True):
                load, dim, depth = root_of(operand).op, dim_in_root(operand, along_k), choice.plan.depth(choice.k)
                is_short = dim is not None and load.results[0].shape[dim] == choice.k < depth
                if choice.plan.instruction.reads_shared and dim is not None and is_short and can_extend(load, dim):
                    self.paddings[load] = dim, depth

    def visit(self, op: Op) -> None:
        if op in self.paddings:
            dim, depth = self.paddings[op]
            self.copy(op)
            whole = self._padded(self.get(op.result), dim, depth)
            self.new[op.result] = tile = cut(self.b, whole, dim, 0, op.result.shape[dim])
            self.padded[tile, dim, depth] = whole
            return None
        if not isinstance(op, Dot):
            return self.copy(op)
        choice, builder = self.choices[op], self.b
        for operand, layout in zip(op.factors, choice.layouts, strict=False):
            placement = root_of(operand).op.placement
            if layout is None and placement is not None and placement.space == "registers":
                message = f"on {self.target.name}, one operand of each dot must be in shared memory"
                raise CompileError(f"'{placement.name}' cannot be in registers: {message}", placement.span)
        a, b, c = map(self.get, op.operands)
        # MFMA forwards an accumulator only to the same instruction, and LLVM omits the wait states that another needs.
        unit = choice.plan.instruction
        earlier = (self.choices[dot].plan.instruction for dot in accumulated_dots(op))
        stands_apart = unit.kind == "mfma" and any(other != unit for other in earlier)
        if stands_apart:
            c = builder.broadcast(builder.const(0, F32), c.shape)
        if choice.transposed:
            a, b, c = builder.transpose(b), builder.transpose(a), builder.transpose(c)
        depth = choice.plan.depth(choice.k)
        operands = [self._padded(a, 1, depth), self._padded(b, 0, depth), c]
        # What stands for the old result inherits its placement, and only that one is to run ahead.
        placement = op.placement
        if placement and (choice.transposed or stands_apart):
            placement = replace(placement, stages=1)
        result = builder.value(Dot(operands, choice.plan, placement=placement), c.type)
        result.name = op.result.name
        result = builder.transpose(result) if choice.transposed else result
        return self.define(op.result, builder.apply("add", self.get(op.acc), result) if stands_apart else result)

    def _padded(self, tile: Value, dim: int, extent: int) -> Value:
        # What a loop or a branch gives cannot be staged, so even if it is long enough it gets an operation that can be.
        if tile.shape[dim] == extent and not root_of(tile).op.blocks:
            return tile
        if (tile, dim, extent) in self.padded:
            return self.padded[tile, dim, extent]
        op, shape = tile.op, (*tile.shape[:dim], extent, *tile.shape[dim + 1 :])
        with self.b.beside(tile):
            if is_transpose(op) and dim in op.dims:
                padded = self._padded(op.operands[0], op.dims.index(dim), extent)
                return self.b.broadcast(padded, shape, op.dims)
            if can_extend(op, dim):
                return reload(self.b, op, dim, 0, extent)
            return self.b.value(Pad([tile]), Type(tile.dtype, shape))
