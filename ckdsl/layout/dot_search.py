"""Chooses, for all dots together, the instruction, its orientation, the waves' arrangement and the order along k.

Each choice has a cost of its own, and two choices cost more when a tile would have to change layout between them.
Costs are rough cycles for one wave.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import networkx as nx

from ckdsl.analysis.context import Context
from ckdsl.analysis.layout_graph import LayoutGraph
from ckdsl.errors import CompileError
from ckdsl.ir.matrix import DotPlan, Instruction
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Broadcast, Concat, Dot, Elementwise, Extract, Load, Reduce, Reshape, Scan, TensorAccess
from ckdsl.ir.registers import Digits, Layout, count
from ckdsl.ir.rewrite import ties
from ckdsl.ir.types import Dims, cdiv, round_up
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.ir.views import exchanged_axis, is_strided_slice, piece_of
from ckdsl.targets import SIMDS, Target
from ckdsl.transforms.placements import root_of

SHARED_BYTES_PER_CYCLE = 32
STORED_BYTES_PER_CYCLE = 16
SECTOR_BYTES = 64  # a shorter run of a store takes as long as one of this length
ISSUE_CYCLES = 4
BARRIER_CYCLES = 200
SHUFFLE_CYCLES = 16
PADDING_CYCLES = 32  # for a register of the result that holds padding: it crowds out others, and is worked on
RESIDENT_REGISTERS = 64  # the most that an operand should hold through a loop
BEAM = 24
DEEPEST_UNPACKING = 12  # operations


@dataclass(frozen=True, eq=False)
class DotChoice:
    """With `transposed`, the plan computes b.T @ a.T."""

    plan: DotPlan
    transposed: bool
    k: int

    @cached_property
    def layouts(self) -> tuple[Layout | None, Layout | None, Layout]:
        """Of a, b and the result as the user wrote them. An operand that must be in shared memory has none."""
        plan = self.plan
        a, b = plan.operand(0, self.k), None if plan.instruction.reads_shared else plan.operand(1, self.k)
        if not self.transposed:
            return a, b, plan.c
        return b and b.projected((1, 0)), a.projected((1, 0)), plan.c.projected((1, 0))


@dataclass(frozen=True)
class _Port:
    dot: Dot
    index: int  # into DotChoice.layouts
    dims: Dims

    def threads(self, choice: DotChoice) -> tuple[Digits, Digits] | None:
        """The waves and lanes that hold the tile. Which registers they use costs nothing to change."""
        if (layout := choice.layouts[self.index]) is None:
            return None
        layout = layout.projected(self.dims)
        if self.index == 2 and choice.plan.instruction.repeats_halves:
            layout = layout.joined_halves() or layout
        return layout.waves, layout.lanes


class _Conversion(NamedTuple):
    """A tile whose layout follows both from one dot's result and from an operand or the result of another."""

    first: _Port
    second: _Port
    cost: float


def choose_waves(function: Function, context: Context) -> int:
    target, setting = context.target, context.schedule.waves
    dots = function.body.find(Dot)
    warpgroup = max((unit.waves for dot in dots for unit in _instructions(dot, context)), default=1)
    if setting is not None:
        if setting.value % warpgroup or setting.value > target.max_waves:
            multiple = f", in multiples of {warpgroup} for a dot" if warpgroup > 1 else ""
            raise CompileError(f"{target.name} runs up to {target.max_waves} waves{multiple}", setting.span)
        return setting.value
    tiles = [op.result for op in function.body.walk() if isinstance(op, Load | Dot | Elementwise)]
    # What a dot reads may never be in registers as a whole.
    operands = {root_of(operand) for dot in dots for operand in dot.factors}
    largest = max((tile.type.elements for tile in tiles if tile not in operands), default=1)
    if not dots:
        most = target.max_waves if largest > 256 * 128 else 256 // target.lanes
        # A sorting network is cheapest in registers. One or two exchanges do not pay for the waves that this costs.
        each = 32 if sum(exchanged_axis(op) is not None for op in function.body.walk()) > 2 else 8
        return min(most, _power_of_two_in(largest // (each * target.lanes)))
    results = sorted(dot.result.type.elements for dot in dots)
    groups = context.schedule.groups.value if context.schedule.groups else 1
    if warpgroup > 1:
        # A dot that two warpgroups cannot share leaves one of them idle, which is worth it only to hold the sums.
        are_shared = [max(x.result.shape) >= 128 and min(x.result.shape) >= 64 for x in dots]
        is_large = largest > 128 * 128 or all(are_shared) or (any(are_shared) and sum(results[-3:]) > 160 * 128)
        rows = [cdiv(dot.result.shape[0], _instructions(dot, context)[0].m) for dot in dots]
        # Two warpgroups or three, whichever leaves fewer of them with only padding.
        best = min((2, 3), key=lambda count: sum(-x % count for x in rows))
        return warpgroup * (groups if groups > 1 else best if is_large else 1)
    waves = min(4, _power_of_two_in(max(results[-1] // 256, largest // (16 * target.lanes))))
    while max(sum(results[-3:]), largest) > 128 * waves * target.lanes and waves * target.lanes < 512:
        waves *= 2
    if len(dots) == 1 and _instructions(dots[0], context)[0].kind == "wmma":
        # Two waves on each SIMD, with 64 sums in a lane, have the registers to delay a slice of it.
        waves = max(waves, 2 * SIMDS * (results[0] >= 64 * 2 * SIMDS * target.lanes))
    return max(waves, groups)


def _power_of_two_in(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)


def choose_dots(function: Function, context: Context) -> dict[Dot, DotChoice]:
    graph = LayoutGraph(function)
    dots = function.body.find(Dot)
    conversions = list(_conversions(dots, graph, function.waves))
    chains: nx.Graph[Dot] = nx.from_dict_of_lists({dot: list(accumulated_dots(dot)) for dot in dots})
    beam: list[tuple[float, dict[Dot, DotChoice]]] = [(0, {})]
    threads = cache(_Port.threads)
    for dot in dots:
        model = _CostModel(dot, graph, context)
        depths = [other.depth for other in nx.node_connected_component(chains, dot)]
        own = {choice: model.cost(choice) for choice in _choices(dot, max(depths), context, function.waves)}
        known = {dot, *beam[0][1]}
        due = [m for m in conversions if dot in (m.first.dot, m.second.dot) and known >= {m.first.dot, m.second.dot}]
        grown = []
        for (total, earlier), (choice, cost) in itertools.product(beam, own.items()):
            chosen = {**earlier, dot: choice}
            moves = sum(price for a, b, price in due if threads(a, chosen[a.dot]) != threads(b, chosen[b.dot]))
            grown.append((total + cost + moves, chosen))
        beam = sorted(grown, key=lambda state: state[0])[:BEAM]
    return beam[0][1]


def instructions_for(dot: Dot, target: Target, transposed: bool = False) -> list[Instruction]:
    formats = dot.formats[:: -1 if transposed else 1]
    return [unit for unit in target.instructions if unit.dtypes == formats and unit.is_scaled == bool(dot.scales)]


def _instructions(dot: Dot, context: Context, transposed: bool = False) -> list[Instruction]:
    units = instructions_for(dot, context.target, transposed)
    setting = context.schedule.matrix
    if setting is None:
        return units
    legal = sorted({unit.m for unit in context.target.instructions if unit.kind != "fma"})
    if setting.value not in legal:
        sizes = " or ".join(map(str, legal))
        raise CompileError(f"the matrix instructions of {context.target.name} have {sizes} rows", setting.span)
    return [unit for unit in units if unit.m == setting.value] or units


def accumulated_dots(dot: Dot) -> Iterator[Dot]:
    """The dots whose results may reach this one's accumulator in the very registers that they were left in."""
    seen, work = set(), [dot.acc]
    while work:
        if (value := work.pop()) not in seen and value.shape:
            seen.add(value)
            if isinstance(value.op, Dot):
                yield value.op
            # A rescaling or a choice may be skipped at run time.
            work += value.op.operands if value.op.code in ("broadcast", "mul", "where") else ties(value)


def _choices(dot: Dot, depth: int, context: Context, waves: int) -> Iterator[DotChoice]:
    """`depth` is the longest contraction among the dots that share its accumulator, so all take one instruction."""
    units, k = [_instructions(dot, context, transposed) for transposed in (False, True)], dot.depth
    packed = {8 * VECTOR_BYTES // bits for bits in map(_stored_bits, dot.factors) if bits < 8}
    # ptxas refuses a wgmma whose sums do not fit in the registers that a lane has before the producer gives any up.
    most_sums = context.target.most_registers(waves + SIMDS) - 32
    for transposed, rows in itertools.product((False, True), sorted({unit.m for unit in units[0]})):
        m, n = dot.result.shape[::-1] if transposed else dot.result.shape
        family = [x for x in units[transposed] if x.m == rows and (x.c.size <= most_sums or not x.reads_shared)]
        groups = waves // family[0].waves
        for along_m in (d for d in range(groups, 0, -1) if groups % d == 0):
            share = cdiv(n, groups // along_m)
            unit = min(family, key=lambda x: (round_up(share, x.n), -x.n, round_up(depth, x.k) / x.rate, x.k))
            runs = {VECTOR_BYTES // unit.size, *(() if unit.is_scaled else (unit.c.run(0), unit.a.size, *packed))}
            for run in [unit.a.run(1)] if unit.reads_shared else sorted(runs, reverse=True):
                yield DotChoice(DotPlan(unit, m, n, (along_m, groups // along_m), run), transposed, k)


def _conversions(dots: list[Dot], graph: LayoutGraph, waves: int) -> Iterator[_Conversion]:
    ports = [(dot, index) for dot in dots for index in range(3)]
    reached = {(dot, index): graph.reach([*dot.factors, dot.result][index]) for dot, index in ports}
    for position, first in enumerate(dots):
        for second, index in ports:
            if second is first or (index == 2 and dots.index(second) < position):
                continue
            ours, theirs = reached[first, 2], reached[second, index]
            if common := [value for value in ours if value in theirs and value not in graph.free]:
                tile = max(common, key=lambda value: value.type.elements)
                cycles = 2 * BARRIER_CYCLES + 8 * tile.type.elements / waves / SHARED_BYTES_PER_CYCLE
                # Two results meet in several small tiles, such as a running maximum and what follows from it.
                weight = min(graph.weight(first), graph.weight(second)) * (4 if index == 2 else 1)
                yield _Conversion(_Port(first, 2, ours[tile]), _Port(second, index, theirs[tile]), weight * cycles)


class _CostModel:
    def __init__(self, dot: Dot, graph: LayoutGraph, context: Context) -> None:
        self.dot, self.graph, self.context = dot, graph, context
        self.downstream, self.stored_bits = graph.reach(dot.result), list(map(_stored_bits, dot.factors))

    def cost(self, choice: DotChoice) -> float:
        plan, unit = choice.plan, choice.plan.instruction
        issued = math.prod(plan.repeats) * plan.depth(choice.k) // unit.k
        cycles = issued * (unit.m * unit.n * unit.k / unit.waves / unit.rate + ISSUE_CYCLES)
        cycles += sum(self._operand(choice, index) for index in (0, 1))
        cycles += PADDING_CYCLES * (plan.c.size - plan.m * plan.n / count(plan.c.waves + plan.c.lanes))
        return self.graph.weight(self.dot) * cycles + self._downstream_cost(choice.layouts[2])

    def _operand(self, choice: DotChoice, index: int) -> float:
        plan, root = choice.plan, root_of(self.dot.operands[index])
        layout, placement = choice.layouts[index], root.op.placement
        if layout is None:
            tile = plan.instruction.n * plan.depth(choice.k) * root.dtype.size / plan.instruction.waves
            forbidden = placement is not None and placement.space == "registers"
            return math.inf if forbidden else math.prod(plan.repeats) * tile / SHARED_BYTES_PER_CYCLE
        nbytes = layout.size * root.dtype.size
        if self.graph.is_invariant(root, self.dot) and fits_in_registers(layout, root):
            return nbytes / 4
        if plan.instruction.reads_shared and isinstance(root.op, Load):
            nbytes *= plan.repeats[1]  # each instruction reads it anew
        narrow_reads = 1 + 0.1 * (plan.run * self.stored_bits[index] < 8 * VECTOR_BYTES)
        return nbytes * count(layout.lanes) / SHARED_BYTES_PER_CYCLE * narrow_reads

    def _downstream_cost(self, result: Layout) -> float:
        """What the result's layout does to the reductions, loads and stores that follow from it."""
        total = 0.0
        for value, dims in self.downstream.items():
            split = value.op.placement.split if value.op.placement else None
            if split is not None and any(digit.dim != split for digit in result.projected(dims).waves):
                return math.inf
            for op in [value.op, *self.graph.users[value]]:
                if isinstance(op, Reduce) and value is op.operands[0]:
                    layout, axis = result.projected(dims), op.axis
                    shuffles = math.log2(count(digit for digit in layout.lanes if digit.dim == axis))
                    rows = layout.size / count(digit for digit in layout.registers if digit.dim == axis)
                    across_waves = any(digit.dim == axis for digit in layout.waves)
                    total += self.graph.weight(op) * (16 * rows * shuffles + 2 * BARRIER_CYCLES * across_waves)
                elif op is not value.op and isinstance(op, Extract | Reshape | Scan):
                    total += self.graph.weight(op) * self._moving_cost(op, value, result.projected(dims))
                elif isinstance(op, TensorAccess) and value is op.tile:
                    total += self.graph.weight(op) * self._access_cost(op, result.projected(dims))
        return total

    def _access_cost(self, op: TensorAccess, layout: Layout) -> float:
        inner, size = self.context.inner_dim(op), op.tile.dtype.size
        width = math.gcd(layout.run(inner), self.context.vector_width(op))
        run = layout.run_at_once(inner, self.context.vector_width(op))
        cycles = layout.size / width * ISSUE_CYCLES * (8 if run * size < VECTOR_BYTES else 2)
        # After the loops, a store's short runs are transposed in shared memory first.
        if op.code == "atomic" or (op.code == "store" and self.graph.loops(op)):
            wasted = max(SECTOR_BYTES / run - size, 0)
            cycles += layout.size * count(layout.lanes) * wasted / STORED_BYTES_PER_CYCLE
        return cycles

    def _moving_cost(self, op: Op, tile: Value, layout: Layout) -> float:
        """Of a scan, or of a slice that parts lanes or waves. Either may follow a reshape."""
        if isinstance(op, Reshape):
            reshaped, users = layout.reshaped(tile.shape, op.result.shape), self.graph.users[op.result]
            return sum(self._moving_cost(user, op.result, reshaped) for user in users) if reshaped else 0
        if isinstance(op, Scan):
            lanes, waves = (any(d.dim == op.axis for d in digits) for digits in (layout.lanes, layout.waves))
        elif is_strided_slice(op):
            uncut = [range(abs(step) or 1, length + 1) for (_, step), length in zip(op.axes, piece_of(op), strict=True)]
            lanes, waves = (
                any(
                    d.dim is not None and not (d.stride in uncut[d.dim] and d.stride * d.size in uncut[d.dim])
                    for d in digits
                )
                for digits in (layout.lanes, layout.waves)
            )
        else:
            return 0
        return (lanes or waves) * SHUFFLE_CYCLES * layout.size + waves * 2 * BARRIER_CYCLES


def _stored_bits(tile: Value) -> int:
    """4 for a tile that is unpacked from the halves of bytes, and otherwise its type's."""
    sources = {tile}
    for _ in range(DEEPEST_UNPACKING):
        derived = [x.op for x in sources if isinstance(x.op, Elementwise | Broadcast | Reshape | Concat)]
        sources |= {operand for op in derived for operand in op.operands if operand.shape}
    bytes_loaded = [x.type.elements for x in sources if isinstance(x.op, Load) and x.dtype.size == 1]
    return 4 if tile.type.elements / 2 in bytes_loaded else 8 * tile.dtype.size


def is_replicated(layout: Layout) -> bool:
    return any(digit.dim is None for digit in layout.waves)


def fits_in_registers(layout: Layout, value: Value) -> bool:
    return layout.size * value.dtype.size <= 4 * RESIDENT_REGISTERS
