"""What is legal, but probably not meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckdsl.errors import CompileError, did_you_mean
from ckdsl.frontend import syntax
from ckdsl.frontend.elaborator import dimension_names
from ckdsl.frontend.module import SourceModule


def lint(module: SourceModule) -> Iterator[CompileError]:
    """A size that is named once and never read checks nothing, and is often a misspelling of another."""
    for kernel in module.items:
        if not isinstance(kernel, syntax.Kernel):
            continue
        parameters = [*kernel.parameters, *kernel.outputs]
        declared = {*module.variables, *(x.name for x in kernel.constants), *(x.name for x in parameters)}
        uses = Counter(node.name for node in syntax.walk([kernel]) if isinstance(node, syntax.Name))
        dimensions = [node for parameter in parameters for node in parameter.dimensions or []]
        names = [name for node in dimensions for name in dimension_names(node)]
        for size in names:
            if size.name not in declared and uses[size.name] == 1 and not size.name.startswith("_"):
                hint = did_you_mean(size.name, {name.name for name in names} - {size.name})
                hint = hint or f"; if that is meant, call it '_{size.name}'"
                yield CompileError(f"the size '{size.name}' is named once and never read{hint}", size.span)
