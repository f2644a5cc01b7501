"""Resolves written schedules: whom each serves, what it extends, and what its lines ask for on one target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckdsl.errors import ArgumentError, CompileError, did_you_mean
from ckdsl.frontend import hints, limits, syntax
from ckdsl.frontend.elaborator import Elaborator
from ckdsl.frontend.objects import Closure, Scope, describe
from ckdsl.ir.directives import MAX_STAGES, Placement, Schedule, Setting
from ckdsl.targets import TARGETS, family_of

DEFAULT = "default"

# Reads the value of one line or option. Its expression may use the kernel's constants.
Reader = Callable[[syntax.Setting, Elaborator], Any]


def _count(highest: int, lowest: int = 1) -> Reader:
    def read(node: syntax.Setting, constants: Elaborator) -> int:
        number = None if node.value is None else constants.constant(node.value, f"'{node.name}'")
        if not isinstance(number, int) or isinstance(number, bool) or not lowest <= number <= highest:
            raise CompileError(f"'{node.name}' takes an integer from {lowest} to {highest}", node.span)
        return number

    return read


def _word(*words: str) -> Reader:
    def read(node: syntax.Setting, _: Elaborator) -> str:
        if not isinstance(node.value, syntax.Name) or node.value.name not in words:
            raise CompileError(f"'{node.name}' is followed by {' or '.join(map(repr, words))}", node.span)
        return node.value.name

    return read


def _switch(node: syntax.Setting, constants: Elaborator) -> bool:
    return bool(_word("on", "off")(node, constants) == "on")


def _flag(node: syntax.Setting, _: Elaborator) -> bool:
    if node.value is not None:
        raise CompileError(f"'{node.name}' takes no value; put a comma before the next option", node.span)
    return True


# A line `word value` sets the field of `Schedule` that has the word's name.
SETTINGS: dict[str, Reader] = {
    "waves": _count(32),
    "matrix": _count(256),
    "producer": _switch,
    "persistent": _switch,
    "overlap": _switch,
    "order": _word("plain", "ascending", "descending", "grouped", "chiplets"),
    "groups": _count(2),
}
# An option of a placement sets a field of `Placement`.
OPTIONS: dict[str, tuple[str, Reader]] = {
    "async": ("asynchronous", _flag),
    "stages": ("stages", _count(MAX_STAGES)),
    "slices": ("slices", _count(256)),
    "transposed": ("transposed", _flag),
    "split": ("split", _count(7, lowest=0)),
}


@dataclass(frozen=True)
class Written:
    """A schedule as a file has it, with the kernel or helper that it is for."""

    node: syntax.Schedule
    subject: Closure
    file: Scope

    @staticmethod
    def resolve(node: syntax.Schedule, file: Scope) -> Written:
        name = node.subject.name
        subject = file.variables.get(name)
        if not isinstance(subject, Closure):
            hint = did_you_mean(name, [known for known, thing in file.variables.items() if isinstance(thing, Closure)])
            raise CompileError(f"there is no kernel or fn '{name}' in this file{hint}", node.subject.span)
        return Written(node, subject, file)


class Schedules:
    """The schedules in sight of one file. Of two with one name and subject, the earlier hides the later."""

    def __init__(self, written: Sequence[Written]) -> None:
        self.written: dict[tuple[syntax.Definition, str], Written] = {}
        for each in written:
            first = self.written.setdefault((each.subject.definition, each.node.name), each)
            if first is not each and first.file is each.file:
                subject = each.subject.definition.name
                raise CompileError(f"'{subject}' already has a schedule '{each.node.name}'", each.node.span)

    def names(self, kernel: Closure, constants: Mapping[str, object] = {}) -> list[str]:
        reached = reachable(kernel, constants)
        return list(dict.fromkeys(name for subject, name in self.written if subject in reached))

    def resolve(self, kernel: Closure, name: str | None, arch: str, constants: Mapping[str, object]) -> Schedule:
        definition, reached = kernel.definition, reachable(kernel, constants)
        assert isinstance(definition, syntax.Kernel)
        layers = self._layers(reached, name or DEFAULT, ())
        if not layers and name is not None:
            known = self.names(kernel, constants)
            hint = did_you_mean(name, known) or f"; it has {', '.join(known) or 'none'}"
            raise ArgumentError(f"'{definition.name}' has no schedule '{name}'{hint}", definition.span)
        reader = _Reader(kernel.scope, definition, reached, constants, arch)
        for layer in layers:
            reader.read(layer.node.directives, layer)
        return replace(reader.schedule, name=name or DEFAULT) if layers else reader.schedule

    def check(self, written: Written) -> None:
        """Checks the names in a schedule, for all targets, which needs no kernel."""
        reached = reachable(written.subject)
        self._layers(reached, written.node.name, ())
        for node in syntax.walk(written.node.directives):
            if isinstance(node, syntax.Section):
                _check_targets(node)
            elif isinstance(node, syntax.Placement):
                _check_variables(node, written.subject.definition, reached)

    def _layers(self, reached: Sequence[syntax.Definition], name: str, extending: tuple[Written, ...]) -> list[Written]:
        """The schedules that make up the named one. Each overrides those before it."""
        layers = []
        for subject in reversed(reached):
            if (written := self.written.get((subject, name))) is None:
                continue
            if (parent := written.node.extends) is not None:
                if written in extending:
                    raise CompileError(f"the schedule '{name}' extends itself", parent.span)
                if len(extending) >= limits.CALL_DEPTH:
                    raise CompileError(f"schedules extend each other more than {limits.CALL_DEPTH} deep", parent.span)
                below = reachable(written.subject)
                inherited = self._layers(below[parent.name == name :], parent.name, (*extending, written))
                if not inherited:
                    hint = did_you_mean(parent.name, set(self.names(written.subject)) - {name})
                    raise CompileError(f"'{subject.name}' has no schedule '{parent.name}' to extend{hint}", parent.span)
                layers += inherited
            layers.append(written)
        return list(dict.fromkeys(layers))


@dataclass
class _Reader:
    """Applies directives, one after another, to the schedule of one kernel."""

    scope: Scope
    kernel: syntax.Kernel
    reached: Sequence[syntax.Definition]
    given: Mapping[str, object]
    arch: str
    schedule: Schedule = field(default_factory=Schedule)
    lines: int = 0

    def read(self, directives: Sequence[syntax.Node], layer: Written) -> None:
        for node in _for_target(directives, self.arch):
            self.lines += 1
            if self.lines > (most := limits.SCHEDULE_LINES):
                message = f"with those that it extends, a schedule may have {most} lines for one target"
                raise CompileError(message, node.span)
            self._apply(node, layer)

    def _apply(self, node: syntax.Node, layer: Written) -> None:
        tuned = {name: setting.value for name, setting in self.schedule.constants.items()}
        constants = Elaborator(self.scope, self.kernel)
        constants.fix_constants(self.kernel, {**tuned, **self.given})
        constants.scope.parent = layer.file
        if isinstance(node, syntax.Condition):
            if constants.constant(node.test, "a schedule's condition"):
                self.read(node.directives, layer)
        elif isinstance(node, syntax.Placement):
            self._place(node, layer.subject.definition, constants)
        elif isinstance(node, syntax.Tuning):
            self._tune(node, layer.subject.definition, constants)
        elif isinstance(node, syntax.Setting):
            if node.name not in SETTINGS:
                hint = f"; {hints.SETTINGS[node.name]}" if node.name in hints.SETTINGS else ""
                hint = hint or did_you_mean(node.name, SETTINGS) or f"; there are {', '.join(SETTINGS)}"
                raise CompileError(f"a schedule has no setting '{node.name}'{hint}", node.span)
            change: dict[str, Any] = {node.name: Setting(SETTINGS[node.name](node, constants), node.span)}
            self.schedule = replace(self.schedule, **change)

    def _tune(self, node: syntax.Tuning, subject: syntax.Definition, constants: Elaborator) -> None:
        declared = {constant.name: constant for constant in self.kernel.constants}
        if node.name not in declared:
            if subject is not self.kernel and node.name in syntax.assigned(subject.parameters):
                return  # the helper also serves kernels that give it this value in some other way
            hint = did_you_mean(node.name, declared)
            if node.name in SETTINGS:
                hint = f"; a setting has no '=', as in '{node.name} {node.value.text}'"
            raise CompileError(f"'{self.kernel.name}' has no constant '{node.name}'{hint}", node.span)
        if not declared[node.name].tune:
            raise CompileError(f"a schedule may set only constants marked 'tune', and '{node.name}' is not", node.span)
        value = constants.constant(node.value, f"'{node.name}'")
        if not isinstance(value, int | float):
            raise CompileError(f"a schedule sets a constant to a number or a bool, not to {describe(value)}", node.span)
        tuned = {**self.schedule.constants, node.name: Setting(value, node.span)}
        self.schedule = replace(self.schedule, constants=tuned)

    def _place(self, node: syntax.Placement, subject: syntax.Definition, constants: Elaborator) -> None:
        _check_variables(node, subject, self.reached)
        fields: dict[str, Any] = {"space": node.space.name}
        if node.space.name not in ("registers", "shared"):
            raise CompileError(f"a tile is placed in 'registers' or 'shared', not '{node.space.name}'", node.space.span)
        for option in node.options:
            if option.name not in OPTIONS:
                hint = did_you_mean(option.name, OPTIONS) or f"; there are {', '.join(OPTIONS)}"
                raise CompileError(f"a placement has no option '{option.name}'{hint}", option.span)
            key, read = OPTIONS[option.name]
            if key in fields:
                raise CompileError(f"'{option.name}' is given twice", option.span)
            fields[key] = read(option, constants)
            if option.over is not None:
                fields["over"] = self._loop(option.name, option.over)
        placements = {(subject.name, x.name): Placement(x.name, span=x.span, **fields) for x in node.variables}
        # Later placements come later, for a tile that goes by several names.
        earlier = {key: placement for key, placement in self.schedule.placements.items() if key not in placements}
        self.schedule = replace(self.schedule, placements=earlier | placements)

    def _loop(self, option: str, over: syntax.Name) -> str:
        if option != "stages":
            raise CompileError("'over' follows 'stages', as in 'stages 2 over j'", over.span)
        loops = [node.target.text for node in syntax.walk(self.reached) if isinstance(node, syntax.For)]
        if over.name not in loops:
            hint = f"; there are loops over {', '.join(dict.fromkeys(loops))}" if loops else ""
            raise CompileError(f"'{self.kernel.name}' has no loop over '{over.name}'{hint}", over.span)
        return over.name


def reachable(start: Closure, constants: Mapping[str, object] = {}) -> list[syntax.Definition]:
    """The definition, and then each helper that it can call: callers before those that only they call."""
    pending = [start, *(thing for thing in constants.values() if isinstance(thing, Closure))]
    found: dict[syntax.Definition, None] = {}
    while pending:
        closure = pending.pop(0)
        if closure.definition in found:
            continue
        found[closure.definition] = None
        for node in syntax.walk([closure.definition]):
            thing = closure.scope.variables.get(node.name) if isinstance(node, syntax.Name) else None
            if isinstance(thing, Closure) and not isinstance(thing.definition, syntax.Kernel):
                pending.append(thing)
    return list(found)


def _for_target(directives: Sequence[syntax.Node], arch: str) -> Iterator[syntax.Node]:
    """The lines that apply to a target. Its sections come last, wherever they were written.

    If no section names it, it takes those of its family.
    """
    yield from (node for node in directives if not isinstance(node, syntax.Section))
    sections = [node for node in directives if isinstance(node, syntax.Section)]
    for section in sections:
        _check_targets(section)

    def naming(name: str) -> list[syntax.Section]:
        return [section for section in sections if any(target.name == name for target in section.targets)]

    for section in naming(arch) or naming(family_of(arch)):
        yield from _for_target(section.directives, arch)


def _check_targets(section: syntax.Section) -> None:
    known = [*TARGETS, "cpu"]
    for target in section.targets:
        if target.name not in known:
            raise CompileError(f"there is no target '{target.name}'{did_you_mean(target.name, known)}", target.span)


def _check_variables(node: syntax.Placement, subject: syntax.Definition, reached: Sequence[syntax.Definition]) -> None:
    def variables(definition: syntax.Definition) -> set[str]:
        parameters = [] if isinstance(definition, syntax.Kernel) else definition.parameters
        return set(syntax.assigned([*parameters, *definition.body], into_definitions=True))

    for variable in node.variables:
        name = variable.name
        if name not in variables(subject):
            owners = [definition.name for definition in reached if name in variables(definition)]
            hint = did_you_mean(name, variables(subject))
            if owners:
                hint = f"; it belongs to '{owners[0]}', so place it in a schedule for that"
            elif name in syntax.assigned(subject.parameters):
                hint = "; place a tile that is loaded from that tensor"
            raise CompileError(f"'{subject.name}' has no variable '{name}'{hint}", variable.span)
