"""Schedule overrides in one string: a name, lines that override it, or both, as in `qr_async; BN = 128; waves 8`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend import syntax
from ckdsl.frontend.module import SourceModule
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.parser import parse
from ckdsl.frontend.schedules import DEFAULT, Schedules, Written, reachable
from ckdsl.ir.directives import Schedule

_AMENDED = "overridden"
# `attend.kt in shared` places a variable of the helper `attend`.
_OWNER = re.compile(r"([A-Za-z_]\w*)\.(?=[A-Za-z_])")


def has_overrides(text: str | None) -> bool:
    return text is not None and re.search(r"[;=\s]", text) is not None


def override(base: str | None, text: str) -> str:
    """`text` laid over `base`, unless it names a base of its own."""
    return f"{text};" if text.partition(";")[0].strip().isidentifier() else f"{base or DEFAULT}; {text}"


def resolve(module: SourceModule, kernel: str, text: str | None, arch: str, given: Mapping[str, object]) -> Schedule:
    if text is None or not has_overrides(text):
        return module.schedule(kernel, text, arch, given)
    lines = [line.strip() for line in re.split(r"[;\r\n]", text) if line.strip()]
    name = lines.pop(0) if lines and lines[0].isidentifier() else DEFAULT
    base_name = None if name == DEFAULT else name
    base = module.schedule(kernel, base_name, arch, given)
    if not lines:
        return base
    closure = module.kernel(kernel)[1]
    written = Schedules(_written(lines, closure, reachable(closure, given), module))
    added = written.resolve(closure, _AMENDED, arch, {**_values(base), **given})
    # The base is read again, so that whatever it derives from a changed constant follows.
    base = module.schedule(kernel, base_name, arch, {**_values(added), **given})
    changes: dict[str, Any] = {}
    for field in fields(Schedule):
        old, new = getattr(base, field.name), getattr(added, field.name)
        if isinstance(new, Mapping):
            changes[field.name] = {key: value for key, value in old.items() if key not in new} | dict(new)
        elif field.name != "name" and new != field.default:
            changes[field.name] = new
    return replace(base, **changes)


def _values(schedule: Schedule) -> dict[str, object]:
    return {name: setting.value for name, setting in schedule.constants.items()}


def _written(
    lines: Sequence[str], kernel: Closure, reached: Sequence[syntax.Definition], module: SourceModule
) -> list[Written]:
    subjects = {definition.name: definition for definition in reversed(reached)}
    bodies: dict[str, str] = {}
    for line in lines:
        owner = kernel.definition.name
        if prefix := _OWNER.match(line):
            owner, line = prefix[1], line.replace(prefix[0], "")
        if owner not in subjects:
            raise ArgumentError(f"'{kernel.definition.name}' calls no fn '{owner}'{did_you_mean(owner, subjects)}")
        bodies[owner] = f"{bodies.get(owner, '')}    {line}\n"
    written = []
    for owner, body in bodies.items():
        (node,) = parse(f"schedule {_AMENDED} for {owner}:\n{body}", "<schedule>")
        assert isinstance(node, syntax.Schedule)
        written.append(Written(node, Closure(subjects[owner], kernel.scope), module))
    return written
