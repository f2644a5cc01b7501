"""The schedules that are worth a try. A knob is a `tune` constant, a setting, or the stages of the streamed tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend.elaborator import Elaborator
from ckdsl.frontend.schedules import SETTINGS, reachable
from ckdsl.ir.nodes import Function, Op, parents
from ckdsl.runtime.kernel import Kernel
from ckdsl.targets import TARGETS
from ckdsl.transforms.placements import root_of


@dataclass(frozen=True)
class Knob:
    amd: Sequence[object]
    nvidia: Sequence[object]


STAGES = "stages"
_ORDERS = ("plain", "ascending", "descending")
# A setting of the language that has no row here is taken for a switch.
KNOBS = {
    "waves": Knob(amd=(1, 2, 4, 8), nvidia=(4, 8, 12, 16)),
    "matrix": Knob(amd=(16, 32), nvidia=()),
    "producer": Knob(amd=(), nvidia=("on", "off")),
    "persistent": Knob(amd=(), nvidia=("on", "off")),
    "overlap": Knob(amd=(), nvidia=("on", "off")),
    "order": Knob(amd=(*_ORDERS, "chiplets"), nvidia=(*_ORDERS, "grouped")),
    "groups": Knob(amd=(1, 2), nvidia=(1, 2)),
    STAGES: Knob(amd=(1, 2, 3), nvidia=(2, 3, 4, 6)),
}
_SWITCH = Knob(("on", "off"), ("on", "off"))
# An integer constant is tried at these times its value. The last two are rounded to a matrix instruction's grain.
_OCTAVES, _BETWEEN, _GRAIN = (0.5, 2), (0.75, 1.5), 16

# A named schedule, under the key BASE, and the knobs that are changed from there.
Point = dict[str, object]
BASE = ""


class Space:
    def __init__(self, kernel: Kernel) -> None:
        """`kernel` is the untuned one. The constants that its caller gave stay as they are."""
        self._definition, self._closure = kernel.module.kernel(kernel.name)
        self.constants = [x.name for x in self._definition.constants if x.tune and x.name not in kernel.constants]
        owners = [definition.name for definition in reachable(self._closure, kernel.constants)]
        self._streamed = _streamed(kernel, owners)
        knobs = {name: KNOBS.get(name, _SWITCH) for name in [*SETTINGS, *[STAGES] * bool(self._streamed)]}
        self.names = [*self.constants, *knobs]
        vendor = TARGETS[kernel.arch].vendor
        self._values = {name: getattr(knob, vendor) for name, knob in knobs.items()}

    def text(self, point: Point) -> str:
        """The point as a call's `schedule`."""
        lines = [line for name in self.names if name in point for line in self._lines(name, point[name])]
        return f"{point[BASE]}; {'; '.join(lines)}".rstrip()

    def neighbours(self, point: Point, kernel: Kernel, waves: int) -> Iterator[Point]:
        """The points one move away, the likelier first. `kernel` and `waves` are those of `point`."""
        values = self._constant_values(kernel)
        numbers = {name: value for name, value in values.items() if type(value) is int}
        for (name, number), factor in itertools.product(numbers.items(), _OCTAVES):
            if int(number * factor):
                yield point | {name: int(number * factor)}
        for name, options in self._values.items():
            yield from (point | {name: value} for value in options)
        yield from (point | {name: not value} for name, value in values.items() if type(value) is bool)
        for (name, number), factor in itertools.product(numbers.items(), _BETWEEN):
            if size := int(number * factor) // _GRAIN * _GRAIN:
                yield point | {name: size}
        # A tile may fit only if the waves grow with it, or if another side shrinks.
        for name, number in numbers.items():
            if number >= _GRAIN:
                larger = [count for count in self._values["waves"] if count > waves][:1]
                yield from (point | {name: 2 * number, "waves": count} for count in larger)
        for grown, shrunk in itertools.permutations([name for name in numbers if numbers[name] >= 2 * _GRAIN], 2):
            yield point | {grown: 2 * numbers[grown], shrunk: numbers[shrunk] // 2}

    def product(self, point: Point, choices: Mapping[str, Collection[object]], limit: int) -> list[Point]:
        for name in choices:
            if name not in self.names:
                hint = did_you_mean(name, self.names) or f"; there are {', '.join(self.names)}"
                raise ArgumentError(f"'{self._definition.name}' has nothing called '{name}' to tune in this call{hint}")
        if (count := math.prod(map(len, choices.values()))) > limit:
            raise ArgumentError(f"the space has {count} schedules, over the limit of {limit}; raise 'limit'")
        return [point | dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    def _lines(self, name: str, value: object) -> Iterator[str]:
        if name in self.constants:
            yield f"{name} = {str(value).lower()}"
        elif name == STAGES:
            yield from (f"{tile} in {place}, stages {value}" for tile, place in self._streamed.items())
        else:
            yield f"{name} {('on' if value else 'off') if isinstance(value, bool) else value}"

    def _constant_values(self, kernel: Kernel) -> dict[str, object]:
        evaluator = Elaborator(self._closure.scope, self._definition)
        tuned = {name: setting.value for name, setting in kernel.schedule.constants.items()}
        evaluator.fix_constants(self._definition, {**tuned, **kernel.constants})
        return {name: evaluator.scope.variables[name] for name in self.constants}


def _streamed(kernel: Kernel, owners: Sequence[str]) -> dict[str, str]:
    """The named tiles that loops load, each with its place: shared memory if a dot reads it, and else registers."""
    function, enclosing = kernel.function, parents(kernel.function.body)
    operands = _loads_for_dots(function)
    found: dict[Op, tuple[str, str]] = {}
    # The schedule's own names come first, so that a new line replaces the old one.
    for owner, variable in [*kernel.schedule.placements, *function.bindings]:
        for value in function.bindings.get((owner, variable), []) if owner in owners else ():
            is_in_loop = any(outer.code == "for" for outer in enclosing.get(value.op, ()))
            if value.op.code == "load" and value.shape and is_in_loop and (value.op in operands or not operands):
                name = variable if owner == function.name else f"{owner}.{variable}"
                found.setdefault(value.op, (name, "shared, async" if value.op in operands else "registers"))
    return dict(found.values())


def _loads_for_dots(function: Function) -> set[Op]:
    """Those that a dot reads whole, perhaps transposed or converted."""
    loads = set()
    for dot in (op for op in function.body.walk() if op.code == "dot"):
        for operand in dot.operands[:2]:
            op = root_of(operand).op
            while op.code == "cast":
                op = root_of(op.operands[0]).op
            if op.code == "load":
                loads.add(op)
    return loads
