"""What a saved kernel keeps of its source: enough to tell it from another, and to know which calls mean it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ckdsl.frontend import syntax
from ckdsl.frontend.elaborator import Elaborator, as_dtype
from ckdsl.frontend.objects import Builtin, Closure, Unavailable
from ckdsl.runtime.inference import implying_tensors
from ckdsl.runtime.kernel import Kernel


@dataclass(frozen=True)
class Origin:
    source: str  # a digest of the kernel and its helpers
    defaults: Mapping[str, str]  # the constants that have their default values, as `spell` writes them
    # Each other constant, with the arguments that settle it for a call that leaves it out.
    implied_by: Mapping[str, tuple[str, ...]]

    @staticmethod
    def of(kernel: Kernel) -> Origin:
        definition, closure = kernel.module.kernel(kernel.name)
        tuned = {name: setting.value for name, setting in kernel.schedule.constants.items()}
        defaults, implied_by = {}, {}
        for name in (constant.name for constant in definition.constants if not constant.tune):
            evaluator = Elaborator(closure.scope, definition)
            evaluator.fix_constants(definition, {**tuned, **{k: x for k, x in kernel.constants.items() if k != name}})
            default, given = evaluator.scope.variables[name], kernel.constants.get(name)
            is_given = name in kernel.constants
            if not isinstance(default, Unavailable) and (not is_given or spell(given) == spell(default)):
                defaults[name] = spell(default)
            elif is_given:
                arguments = [*kernel.function.signature.tensors, *kernel.function.signature.scalars]
                hidden = [x.partition(".")[2] for x in arguments if x.startswith(f"{name}.")]
                implied_by[name] = (*implying_tensors(definition, name), *hidden)
        return Origin(_digest(closure), defaults, implied_by)


def spell(constant: object) -> str:
    """A constant as text that is the same in every process. A function's holds a digest of its source."""
    if isinstance(constant, Closure):
        return f"{constant.definition.name}#{_digest(constant)}"
    if isinstance(constant, tuple | list):
        return f"({', '.join(map(spell, constant))})"
    if isinstance(constant, Builtin):
        return constant.name
    return repr(constant.item() if isinstance(constant, np.generic) else as_dtype(constant) or constant)


def _digest(closure: Closure) -> str:
    return hashlib.sha256(_source_of(closure, set()).encode()).hexdigest()[:16]


def _source_of(closure: Closure, seen: set[syntax.Node]) -> str:
    """Its lines, and what the names in them stand for."""
    seen.add(closure.definition)
    parts = []
    for node in syntax.walk([closure.definition]):
        parts.append(node.text)
        thing = closure.scope.variables.get(node.name) if isinstance(node, syntax.Name) else None
        if not isinstance(thing, Closure):
            parts.append(f"{node.span.column} {spell(thing)}")
        elif thing.definition not in seen:
            parts.append(_source_of(thing, seen))
    return "\n".join(parts)
