"""One dot as a batch of wgmma instructions."""

from __future__ import annotations

import numpy as np

from ckdsl.backends.cuda import ptx
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import digit, fitted, linear, nest, total
from ckdsl.backends.cxx.text import bare
from ckdsl.backends.cxx.values import name_hint
from ckdsl.ir.matrix import DotPlan
from ckdsl.ir.nodes import Value, is_zero
from ckdsl.ir.ops import Dot, For, PersistentLoop, Read, Wait
from ckdsl.ir.rewrite import needed
from ckdsl.ir.views import buffer_of, dims_of, in_buffer

WORDS = 4  # of a register operand, for each instruction


class Batch:
    def __init__(self, emitter: Emitter, dot: Dot) -> None:
        self.emitter, self.out, self.values, self.dot = emitter, emitter.out, emitter.values, dot
        self.plan: DotPlan = dot.planned
        self.steps = dot.depth // self.plan.instruction.k
        self.loops, self.ik, self.jn, self.im = nest(ik=self.steps, jn=self.plan.repeats[1], im=self.plan.repeats[0])
        self.packed = ""

    def emit(self) -> None:
        (a, _, c), result, unit = self.dot.operands, self.dot.result, self.plan.instruction
        in_shared = (0, 1) if a.type.shared else (1,)
        operands = [self._descriptor(index) if index in in_shared else self.words() for index in (0, 1)]
        call = self.emitter.declared(*ptx.wgmma(unit, not a.type.shared, [*map(self._is_transposed, in_shared)]))
        dot, sums_size = self.dot, unit.c.size
        if a.dtype.is_fp8 and not is_zero(c):
            return self._add_afterwards(f"{call}({{}}, {', '.join(operands)}, {self.ik} > 0);")
        if dot.chained:  # nothing may copy a sum that is in flight
            sums = self.values.variables[result] = self.values.array(c)
        else:
            sums = self.values.declare(result) if is_zero(c) else self.values.accumulator(result, c)
        piece = bare(linear((self.jn, self.plan.repeats[0] * sums_size), (self.im, sums_size)))
        adds = f"{self.ik} > 0" if is_zero(c) else "true"
        self.out.line("wgmma_fence();" if is_zero(c) else f"pin({sums}); wgmma_fence();")
        self.out.line(f"{self.loops}{call}(&{sums}[{piece}], {', '.join(operands)}, {adds});")
        wait = "" if dot.in_flight else f" wgmma_wait<0>(); pin({sums});"
        return self.out.line(f"wgmma_commit();{wait}")

    def _add_afterwards(self, instruction: str) -> None:
        """fp8's accumulator drops low bits. So one piece at a time starts from zero, and is added to the sums."""
        size, (rows, columns), out = self.plan.instruction.c.size, self.plan.repeats, self.out
        sums, product = self.values.accumulator(self.dot.result, self.dot.operands[2]), self.values.names.fresh("piece")
        start = linear((self.jn, rows * size), (self.im, size))
        with out.braces(nest(jn=columns, im=rows)[0].rstrip()):
            out.line(f"float {product}[{size}];")
            out.line("wgmma_fence();")
            out.line(nest(ik=self.steps)[0] + instruction.format(product))
            out.line(f"wgmma_commit(); wgmma_wait<0>(); pin({product});")
            out.line(f"FOR(r, {size}) {sums}[{bare(total([start, 'r']))}] += {product}[r];")
            out.line(f"pin({sums});")

    def words(self) -> str:
        """Packs the register operand unless that has been done, and gives its piece for one instruction."""
        if not self.packed:
            tile = self.dot.operands[0]
            name, elements = self.values.names.fresh(f"{name_hint(tile)}_words"), self.values.array(tile)
            self.out.line(f"u32 {name}[{tile.distribution.size * tile.dtype.size // 4}]; pack({name}, {elements});")
            self.out.line(f"keep_in_loop({name}); pin({name});" if self._may_be_invariant(tile) else f"pin({name});")
            self.packed = name
        return f"&{self.packed}[{bare(linear((self.im, WORDS * self.steps), (self.ik, WORDS)))}]"

    def _may_be_invariant(self, tile: Value) -> bool:
        """False outside loops, and for a tile that is made from a dot or a copy in the same loop."""
        loops = [op for op in self.values.enclosing[self.dot] if isinstance(op, For | PersistentLoop)]
        if not loops:
            return False
        body = loops[-1].blocks[0]
        copied = {buffer_of(wait.operands[0]) for wait in body.find(Wait)}
        reads = [read for read in body.find(Read) if buffer_of(read.operands[0]) in copied]
        return needed(body, [tile]).isdisjoint([*body.find(Dot), *reads])

    def _is_transposed(self, index: int) -> bool:
        """Whether an operand's rows in shared memory run across k."""
        view = self.dot.operands[index]
        return dims_of(view)[index] == buffer_of(view).layout.innermost.dim

    def _descriptor(self, index: int) -> str:
        """Declares a shared operand's descriptor, and gives that of its piece for one instruction."""
        view, unit, wave_grid = self.dot.operands[index], self.plan.instruction, self.plan.wave_grid
        buffer, extent = buffer_of(view), (unit.m, unit.n)[index]
        (columns, rows, _), size = buffer.layout.terms, buffer.dtype.size

        def offsets(dim: int, count: int, step: int) -> list[int]:
            """Of pieces along an axis. Those along k include the view's origin."""
            corners = np.zeros((count, 2), np.int64)
            corners[:, dim] = np.arange(count) * step
            table = buffer.layout.unswizzled(in_buffer(view, corners))
            return [int(offset) for offset in (table - table[0] if dim == index else table)]

        warpgroup = f"({digit('wave', unit.waves * (wave_grid[0] if index else 1), wave_grid[index], None)})"
        start = total([self.emitter.memory.stage(view), _lookup(offsets(index, wave_grid[index], extent), warpgroup)])
        name = self.values.names.fresh(f"{buffer.name}_matrix")
        self.out.line(f"const Panels<{columns.size * size}, {rows.size * columns.size * size}> {name}({bare(start)});")
        repeats = offsets(index, self.plan.repeats[index], extent * wave_grid[index])
        along = _lookup([size * offset for offset in repeats], (self.im, self.jn)[index])
        deep = _lookup([size * offset for offset in offsets(1 - index, self.steps, unit.k)], self.ik)
        return f"{name}.at({bare(total([along, deep]))})"


def _lookup(table: list[int], number: str) -> str:
    cases = "".join(f"{number} == {position} ? {offset} : " for position, offset in enumerate(table))
    return fitted(table, number) or f"({cases}0)"
