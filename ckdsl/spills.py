"""What to try when a build spills. Only the vendor's compiler can tell that it does: an estimate is off by tens of
registers either way. Each remedy settles something that the schedule left open, and adds no matrix work:

    1. No work is delayed to run beside other work, LLVM need not leave room for a third wave, and on RDNA it orders
       the instructions itself.
    2. A bias, scales and the like are no longer loaded an iteration ahead.
    3. One by one, the operands that are loaded into registers, or held there through a loop, go through shared memory.
    4. Twice the waves share the tiles.
    5. The dots' operands are no longer prefetched: first without 3, then with it.
    6. In the leanest form with the usual waves, LLVM no longer hoists addresses out of loops.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ckdsl.analysis.layout_graph import LayoutGraph
from ckdsl.analysis.liveness import peak_registers
from ckdsl.errors import CompileError
from ckdsl.ir.directives import Placement, Schedule, Setting
from ckdsl.ir.nodes import Function, Value, look_through
from ckdsl.ir.ops import Dot, Load
from ckdsl.ir.printer import to_text
from ckdsl.ir.variants import Variant
from ckdsl.lowering import run_passes
from ckdsl.targets import Target
from ckdsl.transforms.placements import root_of


def lowerings(function: Function, schedule: Schedule, target: Target, variant: Variant) -> Iterator[Function]:
    """The scheduled IR, and then leaner forms of it. Those that leave room for fewer waves come last."""
    after: dict[str, Function] = {}
    yield (usual := run_passes(function, schedule, target, variant, after.__setitem__))
    if not target.avoids_spills:
        return
    target = replace(target, delays_vector_work=False, risks_spills=False)
    if to_text(early := run_passes(function, schedule, target, variant)) != to_text(usual):
        early.notes.append("so as not to spill: less latency is hidden")
        yield early
    # The pipeliner prefetches such loads only into registers that it takes to be spare.
    held = min(peak_registers(usual), target.processor.most_registers)
    tight = replace(target, processor=replace(target.processor, most_registers=held))
    forms: dict[str, Function] = {}
    for remedy, lean_schedule in _remedies(function, schedule, after["choose_staging"]):
        with contextlib.suppress(CompileError):  # shared memory is full, or the schedule's own lines rule it out
            lean = run_passes(function, lean_schedule, tight, variant)
            if peak_registers(lean) < peak_registers(usual) and _dot_cycles(lean, target) <= _dot_cycles(usual, target):
                forms.setdefault(to_text(lean), lean)
                lean.notes.append(f"so as not to spill: {remedy}")
    registers = target.most_registers(target.resident_waves)

    def room(form: Function) -> int:
        return target.resident(registers, form.shared_bytes, form.waves) * form.waves

    yield from sorted(forms.values(), key=lambda form: room(form) < room(usual))
    leanest = min([early, *(x for x in forms.values() if x.waves == usual.waves)], key=peak_registers)
    yield replace(leanest, rematerializes=True, notes=[*leanest.notes, "so as not to spill: addresses are recomputed"])


def _remedies(function: Function, schedule: Schedule, staged: Function) -> Iterator[tuple[str, Schedule]]:
    """Each in words, and as a schedule."""
    origins = {key: set(map(_origin, values)) for key, values in reversed(function.bindings.items())}
    variables = {only: key for key, (only, *others) in origins.items() if not others}

    def in_shared(tiles: list[Hashable]) -> tuple[str, Schedule]:
        moved = {key: Placement(key[1], "shared") for key in filter(None, map(variables.get, tiles))}
        words = f"{', '.join(name for _, name in moved)} in shared" if moved else "less is prefetched"
        return words, replace(schedule, placements={**moved, **schedule.placements})

    held = _held_operands(staged)
    steps = [in_shared(held[:count]) for count in range(len(held) + 1)]
    yield from steps
    for words, lean in steps if schedule.waves is None else ():
        yield f"waves {2 * staged.waves}; {words}", replace(lean, waves=Setting(2 * staged.waves))
    # A tile that is placed with no options does not run ahead.
    prefetched = [_origin(op.result) for op in staged.body.walk() if op.staging and op.staging.prefetch]
    yield in_shared(prefetched)
    yield in_shared(held + prefetched)


def _held_operands(staged: Function) -> list[Hashable]:
    """The largest first. Those that dots take in two orientations come last, since one of them is then read from
    shared memory an element at a time."""
    graph, sizes = LayoutGraph(staged), defaultdict[Hashable, list[int]](list)
    for dot, index in itertools.product(staged.body.find(Dot), (0, 1)):
        root = root_of(dot.factors[index])
        if root.op.staging is None and (isinstance(root.op, Load) or graph.is_invariant(root, dot)):
            sizes[_origin(root)].append(dot.planned.operand(index, dot.depth).size)
    return sorted(sizes, key=lambda tile: (len(sizes[tile]), -sum(sizes[tile])))


def _origin(tile: Value) -> Hashable:
    """What identifies a tile of the source through the passes, and through a conversion."""
    op = look_through(tile, "cast").op
    return op.span, op.code, isinstance(op, Load) and op.tensor.name


def _dot_cycles(function: Function, target: Target) -> int:
    return sum(target.rates.dot_cycles(dot) for dot in function.body.find(Dot))
