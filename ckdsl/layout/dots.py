"""Instruction selection for dots. `widen_dots` casts a type that the target cannot multiply to one that it can.
`plan_dots` applies the choices of `dot_search`, transposing and padding each dot to suit its instruction.

    dot(p: e4m3[64, 40], v)    ->    dot(pad(bf16(v)).T, pad(bf16(p)).T, plan=mfma 32x32x8 on 1x2).T
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Function, Op, Value, look_through
from ckdsl.ir.ops import Dot, Pad
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import BF16, E2M1, E5M2, E5M2FNUZ, E8M0, F16, F32, SCALE_BLOCK, TF32, U8, DType, Shape, Type
from ckdsl.ir.views import cut, is_transpose
from ckdsl.layout.dot_search import accumulated_dots, choose_dots, choose_waves, instructions_for
from ckdsl.transforms.placements import dim_in_root, root_of
from ckdsl.transforms.reload import can_extend, reload

_WIDER = (BF16, F16, TF32, F32)


def widen_dots(function: Function, context: Context) -> Function:
    """Where the target cannot multiply a type, uses one that holds all of its values, and multiplies in the scales."""
    return _Widener(function, context).run()


def plan_dots(function: Function, context: Context) -> Function:
    """Fixes the number of waves, and gives each dot a plan: transposed if that is better, and padded along k."""
    return _Orienter(replace(function, waves=choose_waves(function, context)), context).run()


class _Widener(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.target = context.target

    def visit(self, op: Op) -> None:
        if not isinstance(op, Dot):
            return self.copy(op)
        b, dot = self.b, op.with_operands(map(self.get, op.operands))
        if (
            E2M1 in dot.formats
            and dot.depth % SCALE_BLOCK == 0
            and instructions_for(packed := self._packed(dot, op.result.shape), self.target)
        ):
            dot = packed
        elif not instructions_for(dot, self.target):
            scales = [None if look_through(x, "broadcast").constant == 1 else x for x in dot.scales] or [None, None]
            # A scaled element needs f32's range.
            wider = self._wider([*dot.formats, *(BF16 for scale in scales if scale)])
            factors = [self._scaled(b.cast(dot.factors[side], wider), scales[side], 1 - side) for side in (0, 1)]
            dot = dot.with_contracted(factors, dot.acc)
            formats = " by ".join(map(str, op.formats)) + " with scales" * any(scales)
            b.function.lose(op.span, f"the dot runs in {wider}", f"{self.target.name} cannot multiply {formats}")
        if instructions_for(dot, self.target)[0].kind == "fma":
            remedy = "; tf32 or a 16-bit type has one" if self.target.multiplies(TF32) else "; 16-bit types have one"
            b.function.lose(op.span, "the dot runs on the vector units", f"f32 has no matrix instruction{remedy}")
        return self.define(op.result, b.value(dot, op.result.type))

    def _wider(self, needs: list[DType]) -> DType:
        """Of those that hold them all, one that is made two at a time. But the least e5m2 are denormal in f16."""
        target = self.target
        avoids_f16 = target.flushes_denormals and not {E5M2, E5M2FNUZ}.isdisjoint(needs)
        preferred = [t for t in _WIDER if t in target.paired and not avoids_f16]
        return next(t for t in (*preferred, *_WIDER) if target.multiplies(t) and all(map(t.holds, needs)))

    def _packed(self, dot: Dot, shape: Shape) -> Dot:
        """The instructions for e2m1 take bytes, and always scales."""
        b, sides, blocks = self.b, zip(dot.factors, (1, 0), strict=True), dot.depth // SCALE_BLOCK
        factors = [b.bitcast(factor, U8, along_k) if factor.dtype is E2M1 else factor for factor, along_k in sides]
        ones = [b.broadcast(b.const(1, E8M0), each) for each in ((shape[0], blocks), (blocks, shape[1]))]
        return dot.with_contracted([*factors, *(dot.scales or ones)], dot.acc)

    def _scaled(self, tile: Value, scale: Value | None, along_k: int) -> Value:
        if scale is None:
            return tile
        b, wide = self.b, F32 if tile.dtype is TF32 else tile.dtype
        rows, columns = scale.shape
        blocks, dims = ((rows, columns, SCALE_BLOCK), (0, 1)) if along_k else ((rows, SCALE_BLOCK, columns), (0, 2))
        spread = b.reshape(b.broadcast(b.cast(scale, wide), blocks, dims), tile.shape)
        return b.cast(b.apply("mul", b.cast(tile, F32), b.cast(spread, F32)), tile.dtype)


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
                root, dim, depth = root_of(operand), dim_in_root(operand, along_k), choice.plan.depth(choice.k)
                is_short = dim is not None and root.shape[dim] == choice.k < depth
                if choice.plan.instruction.reads_shared and dim is not None and is_short and can_extend(root.op, dim):
                    self.paddings[root.op] = dim, depth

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
        (a, b, *scales), c = (self.get(tile) for tile, _, _ in op.contracted), self.get(op.acc)
        # MFMA forwards an accumulator only to the same instruction, and LLVM omits the wait states that another needs.
        unit = choice.plan.instruction
        earlier = (self.choices[dot].plan.instruction for dot in accumulated_dots(op))
        stands_apart = unit.kind == "mfma" and any(other != unit for other in earlier)
        if stands_apart:
            c = builder.broadcast(builder.const(0, c.dtype), c.shape)
        if choice.transposed:
            b, a, c, *scales = map(builder.transpose, (a, b, c, *reversed(scales)))
        depth = choice.plan.depth(choice.k)
        a, b, *scales = (self._padded(x, k, depth // span) for x, k, span in Dot([a, b, c, *scales]).contracted)
        # What stands for the old result inherits its placement, and only that one is to run ahead.
        placement = op.placement
        if placement and (choice.transposed or stands_apart):
            placement = replace(placement, stages=1)
        result = builder.value(Dot([a, b, c, *scales], choice.plan, placement=placement), c.type)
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
