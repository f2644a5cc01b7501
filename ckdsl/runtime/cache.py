"""The plan cache, which makes a repeated GPU call cheap. It works as torch.compile's automatic dynamic shapes do.

The first call with a key is planned for its exact numbers. When a later one differs, the numbers that have changed
become symbols, and the new plan serves every call that passes its guards:

    keys = 3000    planned, for 3000 alone
    keys = 3001    planned, for 2816 <= keys < 3072
    keys = 3002    a few additions and comparisons, and the launch
"""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ckdsl.errors import ArgumentError
from ckdsl.runtime import autograd, keys
from ckdsl.runtime.aliasing import byte_range, overlap
from ckdsl.runtime.arrays import Allocator, Array, allocator, describe
from ckdsl.runtime.commands import Commands, Issue
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.evaluator import Reader, Slots, picker
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.symbols import Trace

log = logging.getLogger(__name__)

MISS = object()  # the executor must make the call, or say what is wrong with it
MOST_ENTRIES = 1024  # in each dictionary, which is then emptied
MOST_SYMBOLIC_PLANS = 64  # for one key. A miss tries them all, so further plans are for exact numbers.

T = TypeVar("T")
Numbers = tuple[int | float, ...]
Planner = Callable[..., PlannedCall]


class GuardedPlan:
    """A call's commands, with the guards under which they are right. Arrays go by their places among the arguments."""

    def __init__(self, call: PlannedCall, trace: Trace, numbers: Sequence[Any], given: list[Array], objects: list[Any]):
        checked, gpu = call.check(), call.device
        assert isinstance(gpu, Driver)
        arrays = call.placeholders(checked.buffers)
        self.commands = Commands(gpu, checked.work, arrays, len(numbers))
        evaluator = self.commands.evaluator
        places = {name: [id(x) for x in given].index(id(array)) for name, array in call.arrays.items()}
        self.buffers: list[tuple[Allocator, Reader]] = []
        for name, buffer in checked.buffers.items():
            places[name] = places[buffer.within] if buffer.within else len(given) + len(self.buffers)
            if not buffer.within:
                make = allocator(objects[places[call.plan.example]], buffer.dtype.numpy)
                self.buffers.append((make, evaluator.reader(buffer.shape)))
        self.places = [places[name] for name in arrays]
        self.written = [places[name] for name in checked.written]
        tensors = [place for place in self.written if autograd.is_tensor(objects[place])]
        self.versioned = picker(tensors) if tensors else None
        self.results = [places[name] for name in call.plan.results if name in places]
        self.pairs = [(a, b) for a in self.written for b in range(len(given)) if b > a or b not in self.written]
        spans = [byte_range(array) for array in given] if self.pairs else []
        self.read_lows, self.read_highs = (evaluator.reader(span[end] for span in spans) for end in (0, 1))
        self.read_numbers = evaluator.reader(numbers)
        self.read_guarded, self.ranges = evaluator.reader(trace.guards), [*trace.guards.values()]

    def sized(self, numbers: Numbers) -> SizedPlan | None:
        """None if a guard fails."""
        try:
            slots = self.commands.evaluator(numbers)
        except ArithmeticError:
            return None
        if tuple(self.read_numbers(slots)) != numbers or not all(
            map(operator.contains, self.ranges, self.read_guarded(slots))
        ):
            return None
        return SizedPlan(self, slots, [(make, tuple(read(slots))) for make, read in self.buffers])


@dataclass(eq=False, slots=True)
class SizedPlan:
    plan: GuardedPlan
    slots: Slots
    buffers: list[tuple[Allocator, tuple[int, ...]]]

    def pack(self, arrays: list[Any], addresses: list[int], counter: int, stream: int) -> list[Issue] | None:
        """None if an array that is written overlaps another. Those whose spans meet may only be interleaved."""
        plan, slots = self.plan, self.slots
        lows, highs = plan.read_lows(slots), plan.read_highs(slots)
        for a, b in plan.pairs:
            spans_meet = lows[a] - highs[b] < addresses[b] - addresses[a] < highs[a] - lows[b]
            if spans_meet and overlap(describe(arrays[a], stream), describe(arrays[b], stream)):
                return None
        return plan.commands.pack(slots, [addresses[place] for place in plan.places], counter)


class _Entry:
    """All that is known of the calls with one key."""

    def __init__(self, first: Numbers) -> None:
        self.first, self.is_cacheable = first, True
        self.dynamic: set[int] = set()  # the places of the numbers that have changed
        self.symbolic: list[GuardedPlan] = []  # the latest to be used comes first
        self.sized: dict[Numbers, SizedPlan] = {}
        # Allocators hand out the same addresses step after step, so packed arguments are worth keeping.
        self.packed: dict[tuple[object, ...], list[Issue]] = {}

    def find(self, numbers: Numbers) -> SizedPlan | None:
        for plan in self.symbolic:
            if sized := plan.sized(numbers):
                if plan is not self.symbolic[0]:
                    self.symbolic = [plan, *(other for other in self.symbolic if other is not plan)]
                return _remember(self.sized, numbers, sized)
        return None

    def add(
        self, plan: Callable[[list[Any], list[Array]], PlannedCall], numbers: Numbers, objects: list[Any], stream: int
    ) -> SizedPlan | None:
        self.dynamic |= {place for place, number in enumerate(numbers) if number != self.first[place]}
        dynamic = sorted(self.dynamic) if len(self.symbolic) < MOST_SYMBOLIC_PLANS else []
        trace, symbols, values = Trace(), dict[object, Any](), list[Any](numbers)
        for place in dynamic:  # equal numbers share a symbol, as the lengths of K and V do
            key = type(numbers[place]), numbers[place]
            values[place] = symbols.setdefault(key, trace.symbol(f"n{place}", numbers[place]))
        try:
            arrays = [describe(obj, stream) for obj in objects]
            extents = iter(values[len(values) - sum(2 * len(x.shape) for x in arrays) :])
            for place, x in enumerate(arrays):
                shape, strides = (tuple(next(extents) for _ in x.shape) for _ in range(2))
                arrays[place] = Array(x.dtype, shape, strides, x.address, x.gpu, x.writable, None)
            call = plan(values, arrays)
            self.is_cacheable = not call.plan.debug and isinstance(call.device, Driver)
            if not self.is_cacheable:
                return None
            guarded = GuardedPlan(call, trace, values, arrays, objects)
        except ArgumentError:
            return None
        except Exception as cause:
            if not dynamic:
                raise
            log.info("planning with symbols failed, so this call is planned in full: %r", cause)
            return None
        finally:
            trace.is_open = False
        self.symbolic = [guarded, *self.symbolic] if dynamic else self.symbolic
        return _remember(self.sized, numbers, guarded.sized(numbers))

    def issue(self, sized: SizedPlan, arrays: list[Any], addresses: list[int], stream: int) -> bool:
        commands = sized.plan.commands
        if not commands.gpu.is_current():
            with commands.gpu.current():
                return self.issue(sized, arrays, addresses, stream)
        counter = commands.counter(stream)
        if (issues := self.packed.get(key := (sized, counter, *addresses))) is None:
            if (issues := sized.pack(arrays, addresses, counter, stream)) is None:
                return False
            _remember(self.packed, key, issues)
        for issue in issues:
            issue(stream)
        return True


class PlanCache:
    def __init__(self, takes_stream: bool) -> None:
        self.takes_stream = takes_stream
        self._entries: dict[Hashable, _Entry] = {}

    def call(self, planner: Planner, arguments: Sequence[object], keywords: Mapping[str, Any]) -> Any:
        """Gives what `planner(*arguments, **keywords).run()` gives, or MISS."""
        facts: list[object] = [*keywords]
        listed: list[int | float] = []
        arrays: list[Any] = []
        if not keys.read_values((*arguments, *keywords.values()), facts, listed, arrays) or not arrays:
            return MISS
        stream = keywords.get("stream") if self.takes_stream else None
        found = stream is None and keys.read_torch_tensors(arrays, facts, listed)
        if not (found := found or keys.read_arrays(arrays, stream, facts, listed)):
            return MISS
        addresses, stream, _keep_alive = found
        if len(set(addresses)) < len(addresses):
            facts.append(tuple(map(addresses.index, addresses)))
        key, numbers = tuple(facts), tuple(listed)
        entry = self._entries.get(key) or _remember(self._entries, key, _Entry(numbers))
        sized = entry.sized.get(numbers) or entry.find(numbers)
        if sized is None and entry.is_cacheable:
            sized = entry.add(functools.partial(self._plan, planner, arguments, keywords), numbers, arrays, stream)
        if sized is None:
            return MISS

        plan = sized.plan
        for make, shape in sized.buffers:
            made, address = make(shape, stream)
            arrays.append(made)
            addresses.append(address)
        if not entry.issue(sized, arrays, addresses, stream):
            return MISS
        if plan.versioned:
            autograd.bump_versions(plan.versioned(arrays))
        results = plan.results
        return arrays[results[0]] if len(results) == 1 else tuple([arrays[place] for place in results]) or None

    def _plan(
        self,
        planner: Planner,
        arguments: Sequence[object],
        keywords: Mapping[str, Any],
        numbers: list[Any],
        arrays: list[Array],
    ) -> PlannedCall:
        """Plans the call with these numbers and arrays in place of its own."""
        substitutes = iter(numbers), iter(arrays)
        positional = [keys.replaced(value, *substitutes) for value in arguments]
        named = {name: keys.replaced(value, *substitutes) for name, value in keywords.items()}
        if self.takes_stream:
            named.pop("stream", None)
        return planner(*positional, **named)


def _remember(memo: dict[Any, Any], key: Hashable, value: T) -> T:
    if len(memo) >= MOST_ENTRIES:
        memo.clear()
    memo[key] = value
    return value
