"""Lowers the statements for debugging. A `print` runs only in the interpreter, so it is dropped with one warning.
An `assert` becomes a store of its number, which runs only when the launch asks for checks.

    print x; y = x + 1    ->    y = x + 1
    assert ok             ->    if 0 < assert.checking: store 1, assert.status[where(ok, -1, 0)]    index -1 is dropped
"""

from __future__ import annotations

import logging
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.builds.build import CHECKING, STATUS
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.ops import Assert, Index, Print
from ckdsl.ir.rewrite import Rewriter, drop_unused
from ckdsl.ir.signature import Assertion, Tensor
from ckdsl.ir.types import I32

log = logging.getLogger(__name__)

_STATUS = Tensor(STATUS, I32, (CHECKING,), "inout")


def drop_prints(function: Function, context: Context) -> Function:
    if not (prints := function.body.find(Print)):
        return function
    log.warning("ckdsl: %s: print does nothing on %s; use the arch 'cpu'", prints[0].span, context.target.name)
    for block in function.blocks():
        block.ops = [op for op in block.ops if op not in prints]
    return drop_unused(function)


def lower_asserts(function: Function, context: Context) -> Function:
    assertions = tuple(Assertion(op.message, op.span) for op in function.body.find(Assert))
    if not assertions:
        return function
    signature = function.signature
    extended = replace(signature, tensors={**signature.tensors, STATUS: _STATUS}, sizes=[*signature.sizes, CHECKING])
    return _AssertLowering(replace(function, signature=extended, assertions=assertions)).run()


class _AssertLowering(Rewriter):
    count = 0

    def visit(self, op: Op) -> None:
        if not isinstance(op, Assert):
            return self.copy(op)
        b, holds = self.b, self.get(op.operands[0])
        self.count += 1
        with b.inside(Block()) as check:
            place = Index(b.apply("where", holds, -1, 0), b.const(0), b.param(CHECKING))
            b.store(_STATUS, [place], b.broadcast(b.const(self.count), holds.shape))
        b.branch(b.apply("lt", 0, b.param(CHECKING)), check, Block())
        return None
