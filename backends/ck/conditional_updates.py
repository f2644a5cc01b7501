"""Conditional updates, such as a rescaling: a wave skips a loop's updates when they change none of its lanes.

    m = where(rises, top, m)                    if any_lane(rises):
    acc = acc * where(rises, f, 1)      ->          m = where(rises, top, m); acc = acc * where(rises, f, 1)

This is the one kind of branch that a workgroup's waves may take differently, so it holds only arithmetic.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.backends.ck.ops import AnyLane
from ckdsl.ir.nodes import Block, Function, Op, Value, users
from ckdsl.ir.ops import Broadcast, Dot, Elementwise, For, If, JoinLanes, Reduce
from ckdsl.ir.types import BOOL, Type
from ckdsl.transforms.masks import sink_into_branches

FEWEST_FOR_EACH_TEST = 8  # registers that are spared; with fewer, the test costs about as much as it can save

Users = dict[Value, list[Op]]


def skip_idle_updates(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    for body in [op.blocks[0] for op in function.body.find(For)]:
        by_condition: dict[Value, list[Op]] = defaultdict(list)
        for op in body.ops:
            if isinstance(op, Elementwise) and (factor := _factor(op, body)) is not None:
                _mark_rescaling(op, factor, used_by)
            if (condition := _condition(op, body)) is not None and not op.is_placed:
                by_condition[condition].append(op)
        for condition, updates in by_condition.items():
            _guard(body, condition, updates, used_by)
    function = sink_into_branches(function, context)
    used_by = users(function.body)
    for block in [block for op in function.body.walk() for block in op.blocks]:
        for test in [op for op in block.ops if isinstance(op, AnyLane)]:
            _test_shares(block, test, used_by)
    return sink_into_branches(function, context)


def _factor(op: Op, body: Block) -> Value | None:
    """For `carried * factor`, the factor before it is broadcast. The carried tile is made the first operand."""
    if op.code != "mul" or not op.result.shape or sum(operand in body.args for operand in op.operands) != 1:
        return None
    op.operands.sort(key=lambda operand: operand not in body.args)
    factor = op.operands[1]
    return factor.op.operands[0] if isinstance(factor.op, Broadcast) else factor


def _is_often_1(factor: Value) -> bool:
    return bool(factor.shape) and factor.op.code == "where" and factor.op.operands[2].constant == 1


def _mark_rescaling(product: Elementwise, factor: Value, used_by: Users) -> None:
    """An accumulator times an exponential for each row. Other factors are seldom 1, and other sums fuse the product."""

    def starts_a_dot(tile: Value) -> bool:
        return all(
            starts_a_dot(op.result) if isinstance(op, Broadcast) else isinstance(op, Dot) and op.operands[2] is tile
            for op in used_by[tile]
        )

    is_likely = _is_often_1(factor) or (factor.op.code in ("exp", "exp2") and starts_a_dot(product.result))
    if (
        is_likely
        and factor.shape
        and product.result.distribution.size >= FEWEST_FOR_EACH_TEST * factor.distribution.size
    ):
        product.skips_ones = True


def _condition(op: Op, body: Block) -> Value | None:
    """The c in `where(c, x, carried)` or in `carried * where(c, x, 1)`."""
    if op.code == "where" and op.operands[2] in body.args and op.operands[0].shape:
        return op.operands[0]
    factor = _factor(op, body)
    return factor.op.operands[0] if factor and _is_often_1(factor) and factor.op.operands[0].shape else None


def _guard(body: Block, condition: Value, updates: list[Op], used_by: Users) -> None:
    if sum(op.result.distribution.size for op in updates) < FEWEST_FOR_EACH_TEST * condition.distribution.size:
        return
    # The branch stands where the last input is ready, and the factors' broadcasts move into it.
    broadcasts = [x.op for op in updates for x in op.operands if isinstance(x.op, Broadcast) and used_by[x] == [op]]
    moved = [op for op in body.ops if op in broadcasts or op in updates]
    rest = [op for op in body.ops if op not in moved]
    inputs, results = {x for op in moved for x in op.operands}, {op.result for op in updates}
    position = max((number + 1 for number, op in enumerate(rest) if inputs.intersection(op.results)), default=0)
    if results & inputs or any(results.intersection(op.inputs()) for op in rest[:position]):
        return
    test = AnyLane([condition], span=updates[0].span)
    test.results = [Value(Type(BOOL), test)]
    branch = If(test.results[:], span=test.span, results=[op.result for op in updates])
    for op in updates:
        old = op.result
        old.op, op.results = branch, [Value(old.type, op, old.name, old.layout)]
    unchanged = [op.operands[2 if op.code == "where" else 0] for op in updates]
    branch.blocks = [Block(ops=moved, yields=[op.result for op in updates]), Block(yields=unchanged)]
    body.ops = [*rest[:position], test, branch, *rest[position:]]


def _test_shares(block: Block, test: Op, used_by: Users) -> None:
    """A row's maximum is some lane's own. So a test of the lanes' maxima misses nothing, and they can meet later.

    This is done where the branch is all that needs the maximum, and whatever is computed from it for the test.
    """
    inside = set(used_by[test.result][0].blocks[0].walk())
    for reduction in [op for op in block.ops if isinstance(op, Reduce) and op.combine in ("maximum", "minimum")]:
        masks = reduction.operands[0].distribution.lane_masks(reduction.axis)
        chain, reached = [], {reduction.result}
        for op in block.ops[block.ops.index(reduction) : block.ops.index(test)]:
            if isinstance(op, Elementwise) and reached.intersection(op.operands):
                chain.append(op)
                reached.add(op.result)
        is_private = {user for value in reached for user in used_by[value]} <= {*chain, test, *inside}
        is_plain = reduction.result.shape and not (reduction.per_wave or reduction.per_lane)
        if not (masks and is_plain and is_private and test.operands[0] in reached):
            continue
        whole = reduction.result
        shares = {value: Value(value.type, value.op, None, value.layout) for value in reached}
        join = JoinLanes([shares[whole]], combine=reduction.combine, masks=masks, span=test.span)
        whole.op, join.results, reduction.results = join, [whole], [shares[whole]]
        reduction.per_lane = True
        block.ops.insert(block.ops.index(reduction) + 1, join)
        for op in chain:
            own = shares[op.result]
            own.op = replace(op, operands=[shares.get(x, x) for x in op.operands], results=[own])
            block.ops.insert(block.ops.index(op), own.op)
        test.operands = [shares[test.operands[0]]]
        return
