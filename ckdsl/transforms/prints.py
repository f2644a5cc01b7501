"""Removes each `print`, which only the interpreter runs, and warns once.

print x; y = x + 1    ->    y = x + 1
"""

from __future__ import annotations

import logging

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op
from ckdsl.ir.ops import Print
from ckdsl.ir.rewrite import Rewriter

log = logging.getLogger(__name__)


def drop_prints(function: Function, context: Context) -> Function:
    first = next((op for op in function.body.find(Print)), None)
    if first is None:
        return function
    log.warning("ckdsl: %s: print does nothing on %s; use the arch 'cpu'", first.span, context.target.name)
    return _PrintDropper(function).run()


class _PrintDropper(Rewriter):
    def visit(self, op: Op) -> None:
        if not isinstance(op, Print):
            self.copy(op)
