"""IR as text, for people and for cache keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckdsl.ir import host
from ckdsl.ir.nodes import Block, Const, Function, Op, Value, View
from ckdsl.ir.ops import Access, For, Index, Param, TensorAccess
from ckdsl.ir.registers import Layout

_HEADINGS = {"if": ["", "else"], "warp_specialize": ["producer", "consumers"]}
_HIDDEN_FIELDS = ("axes", "tensor", "name", "sources", "layout")


def to_text(function: Function) -> str:
    printer = _Printer()
    body = list(printer.block(function.body, "  "))
    head = [*_declarations(function), *(f"layout {name}: {layout}" for layout, name in printer.layouts.items())]
    return "\n".join([f"kernel {function.name}", *(f"  {line}" for line in head), "", *body, ""])


def _declarations(function: Function) -> list[str]:
    signature, lines = function.signature, []
    for tensor in signature.tensors.values():
        fill = "" if tensor.fill is None else f" = {tensor.fill}"
        lines.append(f"{tensor.role} {tensor.name}: {tensor.dtype}[{', '.join(map(host.show, tensor.shape))}]{fill}")
    lines += [f"scalar {scalar.name}: {scalar.dtype}" for scalar in signature.scalars.values()]
    lines += [f"require {host.show(requirement.condition)}" for requirement in signature.requirements]
    lines.append(f"grid {', '.join(map(host.show, signature.grid)) or 1}")
    for buffer in function.buffers():
        place = f"bytes {buffer.offset} to {buffer.offset + buffer.bytes}"
        lines.append(f"buffer {buffer}: {buffer.stages} x {buffer.dtype}{list(buffer.shape)}, {place}, {buffer.layout}")
    lines += [f"waves {function.waves}"] if function.waves else []
    lines += [f"shared {function.shared_bytes} bytes"] if function.shared_bytes else []
    lines += [f"occupancy {' to '.join(map(str, function.occupancy))}"] if function.occupancy else []
    return lines + [f"note: {note}" for note in function.notes]


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()
        self.layouts: dict[Layout, str] = {}

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            if isinstance(op, Const | Param | View):  # written where they are used
                continue
            results = f"{', '.join(map(self.define, op.results))} = " if op.results else ""
            line = f"{indent}{results}{self.operation(op)}"
            yield f"{line:<99} # line {op.span.line}" if op.span else line
            for heading, inner in zip(_HEADINGS.get(op.code, [""]), op.blocks, strict=False):
                if heading and (inner.ops or inner.yields):
                    yield f"{indent}{heading}:"
                yield from self.block(inner, indent + "  ")
        if block.yields:
            yield f"{indent}yield {', '.join(map(self.use, block.yields))}"

    def operation(self, op: Op) -> str:
        if isinstance(op, For):
            iteration, *carried = op.body.args
            state = [f", {self.name(arg)} = {self.use(x)}" for arg, x in zip(carried, op.operands[1:], strict=True)]
            end = self.use(op.operands[0]) + (f" and {self.name(carried[0])}" if op.breaks else "")
            return f"for {self.name(iteration)} < {end} over {op.name}{''.join(state)}:"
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
        match value.op:
            case Const(value=number):
                return repr(number)
            case Param(name=name):
                return name
            case View(operands=[slot], buffer=buffer, origin=origin, dims=dims):
                stage = f"[{self.use(slot)}]" if buffer.stages > 1 else ""
                start = f"+{list(origin)}" if any(origin) else ""
                return f"{buffer}{stage}{start}{'.T' if dims == (1, 0) else ''}"
        return self.name(value)
