"""Attaches each schedule line to the operation whose result it names, so that later passes need no variable names.

kt = load k[...]    and    `kt in shared, stages 2`    ->    kt = load k[...], placement=(shared, stages 2)
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError
from ckdsl.ir.directives import Placement
from ckdsl.ir.nodes import Function, Op, Value, users
from ckdsl.ir.ops import Broadcast, Elementwise, For, Load, Reinterpret, Reshape
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.views import is_transpose, slice_origin


def attach_placements(function: Function, context: Context) -> Function:
    """The result is always a copy. So later passes may edit it, though the front end's function is cached."""
    placements: dict[Op, Placement] = {}
    used_by = users(function.body)
    for key, placement in context.schedule.placements.items():
        for value in function.bindings.get(key, []):
            root = root_of(value)
            if isinstance(root.op, Reinterpret):  # packed, it takes less room
                value = root = root_of(root.op.operands[0])
            if not root.shape:
                continue
            is_computed = root is value and not root.op.blocks
            if placement.split is not None and not (is_computed and placement.split < len(root.shape)):
                message = f"to be split, '{placement.name}' must be a computed tile with an axis {placement.split}"
                raise CompileError(message, placement.span)
            if root.op.blocks or any(isinstance(user, For) for user in used_by[value]):
                if placement.space == "shared" or placement.stages > 1:
                    message = f"'{placement.name}' is carried by a loop or a branch, so it stays in registers"
                    raise CompileError(message, placement.span)
            elif root is value or root.op not in placements:  # a line about a tile beats one about a slice of it
                placements[root.op] = placement
    return _Attacher(function, placements).run()


def root_of(value: Value) -> Value:
    """The tile that this one is a transpose or a slice of."""
    while not value.op.is_placed and (is_transpose(value.op) or slice_origin(value.op) is not None):
        value = value.op.operands[0]
    return value


def dim_in_root(value: Value, dim: int) -> int | None:
    """The root's axis that this one runs along. None for an axis of extent 1 that the root does not have."""
    root = root_of(value)
    while value is not root:
        dims = value.op.dims if isinstance(value.op, Broadcast) else range(len(value.shape))
        if dim not in dims:
            return None
        value, dim = value.op.operands[0], dims.index(dim)
    return dim


class _Attacher(Rewriter):
    def __init__(self, source: Function, placements: dict[Op, Placement]) -> None:
        super().__init__(source)
        self.placements, self.users = placements, users(source.body)

    def visit(self, op: Op) -> None:
        if (placement := self.placements.get(op)) is None:
            self.copy(op)
        elif self._is_round_trip(op, placement):
            # No dot reads it in place, so it goes there only to come back in whatever layout its users want.
            self.copy(replace(op, placement=replace(placement, space="registers")))
            self.define(op.result, self.b.value(Reshape([self.get(op.result)], through_shared=True), op.result.type))
        else:
            self.copy(replace(op, placement=placement))

    def _is_round_trip(self, op: Op, placement: Placement) -> bool:
        is_plain = placement.stages == placement.slices == 1 and not placement.asynchronous
        is_reworked = any(isinstance(user, Elementwise) and user.code != "cast" for user in self.users[op.result])
        return placement.space == "shared" and is_plain and is_reworked and not isinstance(op, Load)
