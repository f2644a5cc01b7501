"""IR as text, for people and for cache keys."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ckdsl.ir import host
from ckdsl.ir.access import Index
from ckdsl.ir.nodes import Block, Const, Function, Op, Value, View
from ckdsl.ir.ops import Access, For, Param, TensorAccess

if TYPE_CHECKING:
    from ckdsl.ir.registers import Layout

_HEADINGS = {"if": ["", "else"], "warp_specialize": ["producer", "consumers"]}
_INLINE = ("const", "param", "view")
_HIDDEN_FIELDS = ("axes", "tensor", "name", "sources", "layout")


def to_text(function: Function) -> str:
    return _Printer().function(function)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()
        self.layouts: dict[Layout, str] = {}
        self.lines: list[str] = []

    def function(self, function: Function) -> str:
        signature = function.signature
        head = [f"kernel {function.name}"]
        for tensor in signature.tensors.values():
            fill = "" if tensor.fill is None else f" = {tensor.fill}"
            head.append(
                f"  {tensor.role} {tensor.name}: {tensor.dtype}[{', '.join(map(host.show, tensor.shape))}]{fill}"
            )
        head += [f"  scalar {scalar.name}: {scalar.dtype}" for scalar in signature.scalars.values()]
        head += [f"  require {host.show(requirement.condition)}" for requirement in signature.requirements]
        head.append(f"  grid {', '.join(map(host.show, signature.grid)) or 1}")
        for buffer in function.buffers():
            place = f"bytes {buffer.offset} to {buffer.offset + buffer.bytes}"
            head.append(
                f"  buffer {buffer}: {buffer.stages} x {buffer.dtype}{list(buffer.shape)}, {place}, {buffer.layout}"
            )
        head += [f"  waves {function.waves}"] if function.waves else []
        head += [f"  shared {function.shared_bytes} bytes"] if function.shared_bytes else []
        head += [f"  occupancy {' to '.join(map(str, function.occupancy))}"] if function.occupancy else []
        head += [f"  note: {note}" for note in function.notes]
        self.block(function.body, 1)
        head += [f"  layout {name}: {layout}" for layout, name in self.layouts.items()]
        return "\n".join([*head, "", *self.lines, ""])

    def block(self, block: Block, depth: int) -> None:
        for op in block.ops:
            if op.code in _INLINE:
                continue
            results = f"{', '.join(map(self.define, op.results))} = " if op.results else ""
            line = f"{'  ' * depth}{results}{self.operation(op)}"
            self.lines.append(f"{line:<99} # line {op.span.line}" if op.span else line)
            for heading, inner in zip(_HEADINGS.get(op.code, [""]), op.blocks, strict=False):
                if heading and (inner.ops or inner.yields):
                    self.lines.append(f"{'  ' * depth}{heading}:")
                self.block(inner, depth + 1)
        if block.yields:
            self.lines.append(f"{'  ' * depth}yield {', '.join(map(self.use, block.yields))}")

    def operation(self, op: Op) -> str:
        if isinstance(op, For):
            iteration, *carried = op.blocks[0].args
            state = [f", {self.name(arg)} = {self.use(x)}" for arg, x in zip(carried, op.operands[1:], strict=True)]
            return f"for {self.name(iteration)} < {self.use(op.operands[0])} over {op.name}{''.join(state)}:"
        parts = [self.use(value) for value in (op.leading if isinstance(op, Access) else op.operands)]
        if isinstance(op, Access):
            source = op.tensor.name if isinstance(op, TensorAccess) else parts.pop(0)
            parts.append(f"{source}[{', '.join(map(self.index, op.indices))}]")
        parts += [f"{key}={value}" for key, value in op.parameters().items() if key not in _HIDDEN_FIELDS]
        return f"{op.code} {', '.join(parts)}".rstrip() + (":" if op.blocks else "")

    def index(self, index: Index) -> str:
        along = "" if index.dim is None else f" + {'' if index.step == 1 else f'{index.step}*'}axis{index.dim}"
        return f"{self.use(index.offset)}{along} in {self.use(index.lo)}..{self.use(index.hi)}"

    def name(self, value: Value) -> str:
        if value not in self.names:
            stem = value.name or ""
            count = self.taken[stem]
            self.taken[stem] += 1
            self.names[value] = f"%{stem}{'.' if stem and count else ''}{count if count or not stem else ''}"
        return self.names[value]

    def define(self, value: Value) -> str:
        layout = f" {self.layouts.setdefault(value.layout, f'L{len(self.layouts)}')}" if value.layout else ""
        return f"{self.name(value)}: {value.type}{layout}"

    def use(self, value: Value) -> str:
        op = value.op
        if isinstance(op, Const):
            return repr(op.value)
        if isinstance(op, Param):
            return str(op.name)
        if not isinstance(op, View):
            return self.name(value)
        buffer, dims = op.buffer, op.dims
        slot = f"[{self.use(op.operands[0])}]" if buffer.stages > 1 else ""
        origin = f"+{list(op.origin)}" if any(op.origin) else ""
        return f"{buffer}{slot}{origin}{'.T' if dims == (1, 0) else ''}"
