"""Software pipelining of a computed tile: it is made some iterations before its use, so two tiles' work can overlap.

for j: s = dot(q, k[j]); softmax(s)    ->    s = dot(q, k[0])
                                             for j: s_next = dot(q, k[j + 1]); softmax(s); s = s_next
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import Dependences, line_of
from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.opcodes import must_stay
from ckdsl.ir.ops import Dot, If, Load
from ckdsl.schedule.pipeline import Pipeliner, Stream


def compute_ahead(function: Function, context: Context) -> Function:
    return _Lookahead(function, context).run() if any(map(_Lookahead.lead, function.body.walk())) else function


class _Lookahead(Pipeliner):
    """Runs before staging, so the loads that the tile needs are pipelined afterwards like any others."""

    @staticmethod
    def lead(op: Op) -> int:
        placement = op.placement
        return placement.stages - 1 if placement and placement.space == "registers" and not isinstance(op, Load) else 0

    def give_up(self, op: Op, reason: str) -> None:
        placement = op.placement
        assert placement is not None
        raise CompileError(f"'{placement.name}' cannot be computed iterations ahead: {reason}", placement.span)

    def obstacle(self, op: Op, dependences: Dependences) -> str | None:
        inputs = dependences.inputs(op)
        if any(isinstance(node, Value) and op in dependences.inputs(node) for node in inputs):
            return "each iteration's tile depends on the last one"
        if store := next((node for node in inputs if isinstance(node, Op) and must_stay(node)), None):
            return f"it depends on what {line_of(store)} stores"
        return None

    def start(self, stream: Stream, dependences: Dependences) -> Op:
        """After the branches that come before the next dot, so that the compiler can mix it with what follows them."""
        ops = dependences.block.ops
        following = ops[dependences.order[stream.op] + 1 :]
        until = next((position for position, op in enumerate(following) if isinstance(op, Dot)), 0)
        branches = [position for position, op in enumerate(following[:until]) if isinstance(op, If)]
        return following[branches[-1] + 1] if branches else ops[0]

    def changes_ahead(self, op: Op) -> dict[str, Any]:
        placement = op.placement
        single = placement is not None and placement.slices == 1 and (self.in_prologue or self.lead(op))
        return {"placement": replace(placement, stages=1)} if placement and single else {}
