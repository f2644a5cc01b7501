"""The expander: writes a loop's prologue, kernel and epilogue from its steps, as in modulo scheduling.

    for j:                      a(0); a(1); b(0)                        the prologue
        a(j), stage -1          for j in 1..n:
        b(j), stage 0    ->         a(j + 1); b(j); c(j - 1)            the kernel
        c(j), stage 1           c(n - 1)                                the epilogue

A value that crosses stages is carried by the loop. A step that runs ahead is predicated off past the last iteration, so
it needs no epilogue, and the loop may be shorter than its pipeline. The first iteration is peeled, under a test that
there is one, only for a step of stage 1 that cannot be predicated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import distinct_stores, indirect_axes, sliding_axis
from ckdsl.ir import affine, views
from ckdsl.ir.nodes import Block, Buffer, Const, Function, Op, Value, View
from ckdsl.ir.ops import Access, Copy, DotWait, Extract, For, Index, Load, Release, Store, Wait, Write
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import I32, Type
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.schedule.assign_stages import Step

Key = tuple[Value, int]  # a value of the old loop's body, and its iteration


def expand(function: Function, context: Context, schedules: dict[For, list[Step]]) -> Function:
    return _Expander(function, context, schedules).run()


@dataclass
class _Part:
    """The prologue, the kernel or the epilogue of one loop."""

    loop: For
    origin: Value  # it counts iterations from this one
    shift: int | None  # and `View.ahead` counts them from the kernel's first, which is so many earlier
    inherit: Callable[[Key], Value]  # gives what an earlier part or iteration made
    made: dict[Key, Value] = field(default_factory=dict)
    iteration: int = 0  # of the step that is being written


class _Expander(Rewriter):
    def __init__(self, source: Function, context: Context, schedules: dict[For, list[Step]]) -> None:
        super().__init__(source)
        self.target, self.schedules = context.target, schedules
        self.parts: dict[For, _Part] = {}  # those that are being written
        self.speculating: _Part | None = None  # the one whose step may be for an iteration past the last
        self.owners: dict[Value | Buffer, For] = {}
        delayed = [x for steps in schedules.values() for op, stage in steps if stage > 0 for x in op.walk()]
        distinct = distinct_stores(source)
        self.families = {op: number for number, op in enumerate(x for x in delayed if x in distinct)}
        self.early: dict[For, list[Op]] = {}
        for block in source.blocks():
            for loop in (op for op in block.ops if isinstance(op, For) and op in schedules):
                values = [*loop.body.args, *(value for op in loop.body.ops for value in op.results)]
                self.owners |= dict.fromkeys([*values, *_rotating(schedules[loop])], loop)
                self.early[loop] = _early_releases(block.ops[block.ops.index(loop) + 1 :], schedules[loop])

    def get(self, value: Value) -> Value:
        part = self._part_of(value)
        return self._find(part, value, part.iteration) if part else self.new[value]

    def visit(self, op: Op) -> None:
        b, part = self.b, self.speculating
        if isinstance(op, For) and op in self.schedules and part is None:
            self._expand(op)
        elif isinstance(op, View) and (part := self._part_of(op.buffer)):
            stages = op.buffer.stages
            slot = b.apply("mod", self.get(part.loop.body.args[0]), stages) if stages > 1 else b.const(0)
            ahead = None if part.shift is None else part.iteration + part.shift
            self.define(op.result, b.value(replace(op.with_operands([slot]), ahead=ahead), op.result.type))
        elif isinstance(op, Load | Copy | Extract) and (part := self.speculating):
            self._predicate(op, part.loop)
        elif isinstance(op, Store) and op in self.families:
            self.copy(replace(op, family=self.families[op]))
        elif not any(op in releases for releases in self.early.values()):
            self.copy(op)

    def _part_of(self, thing: Value | Buffer) -> _Part | None:
        return self.parts.get(self.owners[thing]) if thing in self.owners else None

    def _find(self, part: _Part, value: Value, iteration: int) -> Value:
        counter, *carried = part.loop.body.args
        if self.owners.get(value) is not part.loop:
            return self.get(value)
        if (value, iteration) in part.made:
            return part.made[value, iteration]
        if value is counter:
            return self.b.apply("add", part.origin, iteration)
        following = dict(zip(carried, part.loop.body.yields, strict=True))
        if value not in following:
            # A value that the old loop carries anyway is not carried twice.
            same = [(arg, iteration + 1) for arg in carried if following[arg] is value]
            return part.inherit(same[0] if same else (value, iteration))
        earlier = following[value], iteration - 1
        is_at_hand = earlier in part.made or (iteration > 0 and earlier[0].op not in part.loop.body.ops)
        return self._find(part, *earlier) if is_at_hand else part.inherit((value, iteration))

    def _write(self, part: _Part, steps: Iterable[Step], at: int) -> None:
        """Writes what the steps do on iteration `at` of the new loop."""
        b = self.b
        self.parts[part.loop] = part
        for op, stage in steps:
            part.iteration, self.speculating, b.span = at - stage, part if stage < 0 else None, op.span
            if isinstance(op, Release) and stage > 0 and not _peels(self.schedules[part.loop]):
                exists = b.apply("lt", 0, b.apply("add", part.origin, at))
                b.emit(op.with_operands([self.get(op.operands[0]), exists]))
            elif not op.results or (op.results[0], part.iteration) not in part.made:
                self.visit(op)
                part.made |= {(result, part.iteration): self.new[result] for result in op.results}
        self.speculating = None
        del self.parts[part.loop]

    def _expand(self, loop: For) -> None:
        b, (iterations, *initial) = self.b, map(self.get, loop.operands)
        if _peels(self.schedules[loop]):
            with b.inside(Block()) as some:
                some.yields = self._write_parts(loop, iterations, initial, first=1)
            with b.inside(Block(yields=initial)) as none:
                for release in self.early[loop]:
                    self.copy(release)
            b.span = loop.span
            results = b.branch(b.apply("lt", 0, iterations), some, none).results
        else:
            results = self._write_parts(loop, iterations, initial, first=0)
        for old, new in zip(loop.results, results, strict=True):
            self.define(old, new)

    def _write_parts(self, loop: For, iterations: Value, initial: list[Value], first: int) -> list[Value]:
        b, steps, args = self.b, self.schedules[loop], loop.body.args[1:]
        given = {(arg, 0): value for arg, value in zip(args, initial, strict=True)}
        # Only a predicated step asks for an iteration before the first, and only for a slot.
        prologue = _Part(loop, b.const(0), 0, lambda key: given[key] if key[1] >= 0 else b.const(0))
        for at in range(min(stage for _, stage in steps), first):
            self._write(prologue, [step for step in steps if step.stage <= at], at)

        new, carried = For([iterations], loop.name, first, _rotating(steps)), dict[Key, Value]()

        def carry(key: Key) -> Value:
            return carried.setdefault(key, Value(key[0].type, new, key[0].name, key[0].layout))

        kernel, following = _Part(loop, Value(Type(I32), new, loop.body.args[0].name), first, carry), dict[Key, Value]()
        new.blocks = [Block([kernel.origin])]
        with b.inside(new.body):
            self._write(kernel, steps, 0)
            for arg in args:
                self._find(kernel, arg, 0)  # the loop's results
            while key := next((key for key in carried if key not in following), None):
                following[key] = self._find(kernel, key[0], key[1] + 1)
        new.body.args, new.body.yields = [kernel.origin, *carried.values()], list(following.values())
        new.operands += [self._find(prologue, value, first + iteration) for value, iteration in carried]
        b.span = loop.span
        b.emit(new).results = [replace(value) for value in carried.values()]

        for release in self.early[loop]:
            self.copy(release)
        epilogue = _Part(loop, iterations, None, dict(zip(carried, new.results, strict=True)).__getitem__)
        self._write(epilogue, [step for step in steps if step.stage > 0], 0)
        for op, stage in steps:
            if isinstance(op, Copy) and op.engine == "direct" and stage < 0:  # past the end, it still writes its zeros
                b.span = op.span
                b.emit(Wait([views.whole(b, buffer_of(op.tile), ahead=None)], "direct"))
        return [self._find(epilogue, arg, 0) for arg in args]

    # Predication.

    def _predicate(self, op: Load | Copy | Extract, loop: For) -> None:
        b, leading = self.b, list(map(self.get, op.leading))
        exists = b.apply("lt", self.get(loop.body.args[0]), self.get(loop.operands[0]))
        indices = None if isinstance(op, Extract) else self._bounded(op, loop, exists)
        if indices is None and isinstance(op, Copy):
            leading[1], indices = exists, self.indices(op)
        elif indices is None:
            # Empties one axis, and every narrowed one, whose bounds may hold only for iterations that exist.
            indices, sizes = self.indices(op), op.tensor.shape if isinstance(op, Load) else op.operands[0].shape
            sliced = [axis for axis, index in enumerate(indices) if index.dim is not None]
            narrowed = [axis for axis, index in enumerate(indices) if not affine.spans_axis(index, sizes[axis])]
            indices = self._emptied(indices, {*sliced[:1], *narrowed}, exists)
        new = op.indexed(leading, indices)
        if op.results:
            self.define(op.result, b.value(new, op.result.type, op.result.layout))
        else:
            b.emit(new)

    def _bounded(self, access: Access, loop: For, exists: Value) -> list[Index] | None:
        """Indices that touch nothing past the last iteration, by a bound that each iteration checks anyway."""
        indices = self.indices(access)
        if not self.target.checks_bounds or all(index.dim is None for index in indices):
            return None
        if (axis := sliding_axis(access, loop)) is not None:
            form = affine.scalar(access.indices[axis].offset)
            past = affine.Linear(form.constant)
            for term, factor in form.scalars.items():
                past += affine.scalar(self.get(loop.operands[0] if term is loop.body.args[0] else term)) * factor
            indices[axis] = replace(indices[axis], hi=self.b.apply("minimum", indices[axis].hi, self.b.linear(past)))
            return indices
        indirect = indirect_axes(access, loop)
        return self._emptied(indices, {indirect[0]}, exists) if indirect else None

    def _emptied(self, indices: list[Index], axes: set[int], exists: Value) -> list[Index]:
        for axis in sorted(axes):
            index = indices[axis]
            lo = index.lo if index.lo.constant == 0 else self.b.apply("where", exists, index.lo, 0)
            indices[axis] = replace(index, lo=lo, hi=self.b.apply("where", exists, index.hi, 0))
        return indices


def _peels(steps: list[Step]) -> bool:
    return any(stage > 0 and not isinstance(op, Release | DotWait | View | Const) for op, stage in steps)


def _rotating(steps: list[Step]) -> tuple[Buffer, ...]:
    """The buffers that the loop fills itself. Their stages advance with its counter."""
    fills = [op for op, _ in steps if isinstance(op, Write) or (isinstance(op, Copy) and not op.producer)]
    return tuple(dict.fromkeys(buffer_of(op.operands[0]) for op in fills))


def _early_releases(after: list[Op], steps: list[Step]) -> list[Op]:
    """The releases just after a loop, of tiles that its epilogue does not read. Their successors then come sooner."""
    read = {buffer_of(view) for op, stage in steps if stage > 0 for view in views_of(op)}
    releases = itertools.takewhile(lambda op: isinstance(op, Release), after) if _peels(steps) else ()
    return [op for op in releases if buffer_of(op.operands[0]) not in read]
