"""Shared memory on AMD. Each way of reaching a buffer is named once, as a function from a register to its address."""

from __future__ import annotations

import re
import textwrap
from dataclasses import replace

from ckdsl.backends.ck.tiles import Tiles, tensor
from ckdsl.backends.cxx.expressions import c_type, digit, total
from ckdsl.backends.cxx.memory import Memory, offset_parts
from ckdsl.backends.cxx.text import bare
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Copy, Load, TensorAccess
from ckdsl.ir.shared import Vectors
from ckdsl.ir.views import buffer_of
from ckdsl.layout.buffers import coordinates_of, moved_layout, vectors_of


class Lds(Memory):
    values: Tiles

    def declare_buffers(self, function: Function) -> None:
        """As functions: in a lambda that captures a pointer, LLVM cannot see that it is to the LDS."""
        for buffer in function.buffers():
            name, element = self.values.names.fresh(f"{buffer.name}_buffer"), c_type(buffer.dtype)
            body, self.buffers[buffer] = f"return reinterpret_cast<{element}*>(shared + {buffer.offset});", f"{name}()"
            self.out.enclosed(f"const auto {name} = []", body, ";")
        self.lambdas: dict[str, str] = {}  # their names, by their bodies
        self.calls = {op: self._addressing(op) for op in function.body.walk() if op.code in ("read", "write", "copy")}

    def element_or(self, view: Value, positions: list[str], inside: str, fill: str) -> str:
        """Every lane reads, at a position that is wrapped into the buffer. A guarded read would be a branch."""
        element = self.element_at(view, [x if x == "0" else f"u32({bare(x)})" for x in positions])
        return element if inside == "true" else f"either<{c_type(view.dtype)}>({inside}, {element}, {fill})"

    def _call(self, hint: str, body: str, **arguments: object) -> str:
        """Of a lambda that is declared at its first use, and takes those of the arguments that its body needs."""
        used = {name: str(x) for name, x in arguments.items() if re.search(rf"\b{name}\b", body)}
        if body not in self.lambdas:
            name = self.lambdas[body] = self.values.names.fresh(hint)
            self.out.enclosed(f"const auto {name} = [&]({', '.join(f'int {x}' for x in used)})", f"return {body};", ";")
        return f"{self.lambdas[body]}({', '.join(used.values())})"

    def _addressing(self, op: Op) -> str:
        """A direct load has one address for all lanes."""
        buffer, layout, places = buffer_of(op.operands[0]), moved_layout(op), coordinates_of(op)
        if isinstance(op, Copy):
            offsets = offset_parts(op, replace(layout, lanes=()), self.vectors(op), "start")
        else:
            offsets = offset_parts(op, layout, vectors_of(op, buffer.layout.offsets(places)), "start")
        if buffer.layout.swizzles:
            offsets = [self._call(f"{buffer.name}_swizzled", self.swizzled(buffer, "x"), x=bare(x)) for x in offsets]
        stage = self.buffers[buffer] + f" + stage * {buffer.layout.elements}" * (buffer.stages > 1)
        address = bare(total([stage, offsets[0]]))
        if offsets[1:]:
            address = f"swizzled_sum<{buffer.layout.flipped:#x}>({stage}, {', '.join(offsets)})"
        start = buffer.layout.unswizzled(places[0, 0])
        return self._call(f"{buffer.name}_{op.code}", address, stage="{}", start=start, r="r")

    def addressing(self, op: TensorAccess) -> tuple[str, list[str]]:
        """LLVM would make a branch of a scalar's `&&`, which ends the block that it schedules."""
        offset, conditions = super().addressing(op)
        if isinstance(op, Load) and _is_uniform_data(op.result):
            offset = f"opaque<i64>({offset})"  # or each element is a scalar load, which is waited for before the next
        return offset, [f"all_of({', '.join(conditions)})"] if conditions[1:] else conditions

    def looked_up(self, position: str, tensor: str, axis: int) -> str:
        if (stride := self.stride(tensor, axis)) == "1":
            return super().looked_up(position, tensor, axis)
        return f"times_stride({bare(position)}, {stride})"

    def steps(self, op: TensorAccess, by_axis: list[str]) -> str:
        """Of a general tensor, LLVM would add each product to a lane's address by two `v_mad_u64_u32`. The second has
        an undefined half, for which it may wait on any load."""
        if not isinstance(op, Load) or self.context.variant.get(op.tensor.name) is not None:
            return total(by_axis)
        return total(f"scalar_step({bare(x)})" for x in by_axis if x != "0")

    def address(self, op: Op) -> str:
        return self.calls[op].format(bare(self.slot(op.operands[0])))

    def slot(self, view: Value) -> str:
        """Unless it is hidden, LLVM takes a remainder apart, and adds its parts to every address."""
        slot = super().slot(view)
        return f"uniform({bare(slot)})" if buffer_of(view).stages.bit_count() > 1 and not slot.isdigit() else slot

    def each(self, tile: Value, vectors: Vectors, statement: str) -> None:
        size, width, step = tile.distribution.size if tile.shape else 1, vectors.width, vectors.step
        end, stride = (size, width) if step == 1 else (step if step * width == size else size, 1)
        plain = statement.startswith("if (") or " && " in statement or "all_of(" in statement
        if width > 1 and 1 < step < size // width:
            statement = f"if ({digit('r', step, width, None)} == 0) {{\n{textwrap.indent(statement, '  ')}\n}}"
        self.values.loops([("r", end, stride)] if tile.shape else [], statement, plain)

    def store(self, tile: Value, vectors: Vectors, address: str, source: str) -> str:
        if tile.dtype.size > 1 or vectors.width % 4 or vectors.step % 4:
            return super().store(tile, vectors, address, source)
        return f"store_bytes<{vectors.width}, {vectors.step}>({address}, {tensor(source)}, r);"

    def each_store(self, write: Op, vectors: Vectors, statement: str) -> None:
        """Two short stores become one instruction if they follow each other, and share their address register."""
        shared, tile = buffer_of(write.operands[0]).layout, write.operands[1]
        if not (shared.swizzles and vectors.width * tile.dtype.size in (4, 8)):
            return self.each(tile, vectors, statement)
        flips = shared.offsets(coordinates_of(write))[0] & shared.flipped
        order = sorted(vectors.starts(tile.distribution.size), key=lambda r: flips[r])
        chosen = f"const int r = sequence<{', '.join(map(str, order))}>::at(im);"
        return self.values.loops([("im", len(order), 1)], f"{chosen}\n{statement}")


def _is_uniform_data(tile: Value) -> bool:
    """Several floats that all of a wave's lanes hold alike. Integers may be indices, which scalar registers suit."""
    if not (tile.shape and tile.dtype.is_float):
        return False
    return tile.distribution.size > 1 and all(digit.dim is None for digit in tile.distribution.lanes)
