"""Instruction selection for neighbouring f32 registers: they are narrowed together, and summed side by side.

    h = cast y                  ->      h = cast y, registers=2
    t = reduce y, add                   t = reduce y, add, registers=2

CDNA's packed f32 arithmetic cannot run under an MFMA, so it is only for kernels with little matrix work, or none.
There LLVM's SLP vectorizer finds the pairs.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers
from ckdsl.backends.ck.ops import PackedCast, PackedSum
from ckdsl.backends.cxx.values import MANY_REGISTERS
from ckdsl.ir.nodes import Block, Function, Op, Value, look_through, users
from ckdsl.ir.ops import Broadcast, Dot, Elementwise, JoinHalves, Permute, Reduce
from ckdsl.ir.types import BF16, F16, F32
from ckdsl.targets import Target

CROWDED = 200  # registers. LLVM would finish a sum last, and hold its whole tile until then
# For each element of an operation. The functions are polynomials.
_PRODUCTS, _SUMS = {"mul": 1, "tanh": 6, "erf": 13}, {"add": 1, "sub": 1}


def pack_pairs(function: Function, context: Context) -> Function:
    used_by, is_crowded = users(function.body), peak_registers(function) > CROWDED
    converted = {t for unit in context.target.instructions for t in unit.dtypes if t.is_fp8}  # by the chip itself

    def only_multiplied(tile: Value) -> bool:
        moves = Permute | Broadcast | JoinHalves
        return all(isinstance(x, Dot) or (isinstance(x, moves) and only_multiplied(x.result)) for x in used_by[tile])

    def packed(op: Op) -> Op:
        if isinstance(op, Reduce) and op.combine == "add" and op.result.shape and _is_long(tile := op.operands[0]):
            first = tile.distribution.registers[0]
            if first.dim == op.axis and first.size % 2 == 0:
                return PackedSum(**vars(op), registers=2, early=is_crowded)
        elif op.code == "cast" and op.result.dtype in (F16, BF16) and _is_long(op.operands[0]):
            of_powers = op.result.dtype is BF16 and look_through(op.operands[0], "broadcast").op.code == "exp2"
            return PackedCast(**vars(op), registers=2, signs_zero=not only_multiplied(op.result), of_powers=of_powers)
        elif op.code == "cast" and op.result.dtype in converted and _is_long(op.operands[0], 4):
            return PackedCast(**vars(op), registers=4)
        return op

    for block in function.blocks():
        for position, op in enumerate(block.ops):
            if (new := packed(op)) is not op:
                block.ops[position] = op.result.op = new
    return function


def packs_arithmetic(function: Function, target: Target) -> bool:
    """Whether packing saves more cycles beside each dot than the dot could hide."""

    def gains(block: Block) -> bool:
        floats = [op for op in block.ops if isinstance(op, Elementwise) and op.result.dtype is F32]
        # A product and a sum may share an instruction.
        count = max(sum(op.result.type.elements * x.get(op.code, 0) for op in floats) for x in (_PRODUCTS, _SUMS))
        matrix = sum(target.rates.dot_cycles(op) for op in block.ops if isinstance(op, Dot))
        return count / 2 / target.rates.vector_lanes >= matrix

    return target.packed_f32 and all(map(gains, function.blocks()))


def _is_long(tile: Value, width: int = 2) -> bool:
    size = tile.distribution.size if tile.shape and tile.dtype is F32 else 0
    return size >= MANY_REGISTERS and size % width == 0
