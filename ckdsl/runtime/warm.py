"""Makes a repeated GPU call cheap. It is checked and planned once, and later calls only issue what that recorded.

All that a call does follows from its *outline* (names, types, devices, alignments, which arrays start at one address,
and its other options) and its *numbers* (extents, strides and numeric arguments), provided that what it writes
overlaps nothing. When an outline keeps coming with new numbers, as in decoding, its call is traced too, so that the
checks and the plan shrink to a few lines of arithmetic.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.frontend.objects import Closure
from ckdsl.ir.types import DType
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.runtime import autograd
from ckdsl.runtime.arrays import Allocator, Array, allocator, describe, is_array, stream_of
from ckdsl.runtime.binding import remember
from ckdsl.runtime.driver import Driver, require_gpu
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.overlap import byte_range, overlap
from ckdsl.runtime.queues import RECORDING, Action, Issue, Recording, Slot, Unrecordable, needs_counter
from ckdsl.runtime.reserve import Reserve, reserve
from ckdsl.runtime.tracing import Trace

log = logging.getLogger(__name__)

Numbers = tuple[int | float, ...]
_PLAIN = frozenset({str, bool, type(None)})
_ARRAY_TYPES: set[type] = set()  # those seen so far that can be on a GPU
# What os.environ keeps its values in. Its own lookup of an absent name would be a tenth of a warm call.
_ENVIRONMENT: Mapping[bytes, bytes] = vars(os.environ)["_data"]
_MOST_TRACES = 16
# A trace takes as long as some twenty recordings. It is paid for from credit, which its uses earn back.
_TRACE_COST, _FIRST_CREDIT, _CREDIT_FOR_A_USE = 256, 8 * 256, 16


class _Replay(NamedTuple):
    driver: Driver
    buffers: tuple[tuple[Allocator | None, tuple[int, ...]], ...]
    actions: tuple[Action, ...]
    counters: Reserve | None  # if an action needs one
    # (a, b, low, high): the spans of the arrays at places a and b meet if low < b's address - a's < high.
    hazards: tuple[tuple[int, int, int, int], ...]
    results: int | tuple[int, ...] | None
    written: tuple[int, ...]  # the places of the caller's arrays that it writes


class _Family:
    """The calls that share an outline."""

    def __init__(self, first: Numbers) -> None:
        self.first, self.is_recordable = first, True
        self.replays: dict[Numbers, _Replay] = {}
        self.packed: dict[tuple[object, ...], list[Issue]] = {}
        self.traces: list[Callable[[Numbers], _Replay | None]] = []
        self.varying: set[int] = set()
        self.credit = _FIRST_CREDIT
        self.interleaved: dict[tuple[Numbers, int, int, int], bool] = {}

    def from_a_trace(self, numbers: Numbers) -> _Replay | None:
        for trace in self.traces:
            if (replay := trace(numbers)) is not None:
                self.credit += _CREDIT_FOR_A_USE
                remember(self.replays, numbers, replay)
                return replay
        return None

    def issue(self, replay: _Replay, numbers: Numbers, addresses: Sequence[int], stream: int) -> None:
        """Allocators hand out the same addresses step after step, so packed arguments are worth keeping."""
        counter = replay.counters.counter(stream) if replay.counters else 0
        if (issues := self.packed.get(key := (numbers, counter, *addresses))) is None:
            issues = [action.at(replay.driver, addresses, counter) for action in replay.actions]
            remember(self.packed, key, issues)
        for issue in issues:
            issue(stream)

    def are_apart(self, numbers: Numbers, arrays: Sequence[Any], stream: int, a: int, b: int, distance: int) -> bool:
        """Whether two arrays whose spans meet are only interleaved."""
        if (key := (numbers, a, b, distance)) not in self.interleaved:
            is_apart = not overlap(describe(arrays[a], stream), describe(arrays[b], stream))
            return bool(remember(self.interleaved, key, is_apart))
        return self.interleaved.get(key, False)


class WarmCalls:
    def __init__(self, takes_stream: bool) -> None:
        """`takes_stream` says whether the keyword `stream` is the option of that name."""
        self._takes_stream = takes_stream
        self._families: dict[tuple[object, ...], _Family] = {}

    def forget(self) -> None:
        self._families.clear()

    def call(self, cold: Callable[..., Any], arguments: Sequence[object], keywords: Mapping[str, Any]) -> Any:
        """Gives what `cold(*arguments, **keywords)` gives."""
        outline: list[object] = [_ENVIRONMENT.get(b"CKDSL_DEBUG"), *keywords]
        listed: list[int | float] = []
        arrays: list[Any] = []
        if not _sort((*arguments, *keywords.values()), outline, listed, arrays) or not arrays or RECORDING.get():
            return cold(*arguments, **keywords)
        stream = keywords.get("stream") if self._takes_stream else None
        found = (stream is None and _read_torch(arrays, outline, listed)) or _read(arrays, stream, outline, listed)
        if found is None:
            return cold(*arguments, **keywords)
        addresses, stream, _keep_alive = found
        if len(set(addresses)) < len(addresses):
            outline.append(tuple(map(addresses.index, addresses)))
        key, numbers = tuple(outline), tuple(listed)
        family = self._families.get(key) or remember(self._families, key, _Family(numbers))

        replay = family.replays.get(numbers) or family.from_a_trace(numbers)
        if replay is not None:
            for a, b, low, high in replay.hazards:
                distance = addresses[b] - addresses[a]
                if low < distance < high and not family.are_apart(numbers, arrays, stream, a, b, distance):
                    return cold(*arguments, **keywords)
        elif (replay := _Example(cold, arguments, keywords, arrays, stream).teach(family, numbers)) is None:
            return cold(*arguments, **keywords)

        driver, buffers, _, _, _, results, written = replay
        if written:
            autograd.mark_written([arrays[place] for place in written])
        for make, shape in buffers:
            made, address = make(shape, stream) if make else (None, 0)
            arrays.append(made)
            addresses.append(address)
        if driver.is_current():
            family.issue(replay, numbers, addresses, stream)
        else:
            with driver.current():
                family.issue(replay, numbers, addresses, stream)
        if isinstance(results, int):
            return arrays[results]
        return results and tuple([arrays[place] for place in results])


def _sort(values: Iterable[Any], outline: list[object], numbers: list[int | float], arrays: list[Any]) -> bool:
    """False if there is a numpy array, or anything else that only the cold path knows."""
    for value in values:
        kind = type(value)
        outline.append(kind)
        if kind in _ARRAY_TYPES:
            arrays.append(value)
        elif kind in _PLAIN:
            outline.append(value)
        elif _is_number(value):
            numbers.append(value)
        elif kind is Helper:
            outline += value.closure, *value.arguments
            if not _sort(value.arguments.values(), outline, numbers, arrays):
                return False
        elif kind in (tuple, list) and all(type(item) is int or type(item) in _PLAIN for item in value):
            outline.append(repr(value))
        elif isinstance(value, np.ndarray):
            return False
        elif isinstance(value, float | np.generic):
            outline.append(np.asarray(value).tobytes())
        elif isinstance(value, int | str | type | np.dtype | DType | Closure) or kind.__name__ == "dtype":
            outline.append(value)
        elif is_array(value):
            _ARRAY_TYPES.add(kind)
            arrays.append(value)
        else:
            return False
    return True


def _is_number(value: Any) -> bool:
    """0.0 and -0.0 are equal, and yet differ in what they do, so they go in the outline as bytes."""
    return type(value) is int or (type(value) is float and value != 0)


# The two readers add their arrays to an outline and its numbers alike. They give the addresses, the stream, and
# whatever keeps the memory alive.


def _read_torch(
    arrays: list[Any], outline: list[object], numbers: list[int | float]
) -> tuple[list[int], int, Any] | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    kinds, extents, addresses = (torch.Tensor, torch.nn.Parameter), [], []
    facts: list[object] = []
    if torch.autograd.forward_ad._current_level >= 0:  # some tensor may have a tangent
        return None
    try:
        for x in arrays:
            if type(x) not in kinds or not x.is_cuda or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                return None
            addresses.append(address := x.data_ptr())
            extents += x.shape
            extents += x.stride()
            facts += x.dtype, (ordinal := x.get_device()), address % VECTOR_BYTES, len(extents)
    except RuntimeError:  # it is sparse, or nested
        return None
    outline += facts
    numbers += extents
    return addresses, torch._C._cuda_getCurrentRawStream(ordinal), None


def _read(
    arrays: list[Any], stream: Any, outline: list[object], numbers: list[int | float]
) -> tuple[list[int], int, Any] | None:
    if any(map(autograd.needs_gradient, arrays)):
        return None
    if stream is None:
        stream = stream_of(arrays)
    elif type(stream) is not int or not 0 <= stream < 2**64:
        return None
    try:
        described = [describe(obj, stream) for obj in arrays]
    except ArgumentError:
        return None
    for x in described:
        if x.gpu is None:
            return None
        numbers += x.shape
        numbers += x.strides
        outline += x.writable, x.dtype, x.gpu, x.address % VECTOR_BYTES, len(numbers)
    return [x.address for x in described], stream, described


class _Example:
    """A call that has to be planned, and from which its family learns."""

    def __init__(
        self,
        cold: Callable[..., Any],
        arguments: Sequence[object],
        keywords: Mapping[str, object],
        objects: Sequence[Any],
        stream: int,
    ) -> None:
        self._cold, self._arguments, self._keywords = cold, arguments, keywords
        self._objects, self._stream = objects, stream
        self._arrays: list[Array] = []

    def teach(self, family: _Family, numbers: Numbers) -> _Replay | None:
        """None if the cold path must make the call, or say what is wrong with it."""
        if not family.is_recordable:
            return None
        try:
            self._arrays = [describe(obj, self._stream) for obj in self._objects]
            replay = self._record(numbers, is_traced=False)
        except Unrecordable:
            family.is_recordable = False
            return None
        except ArgumentError:
            return None
        family.varying |= {place for place, number in enumerate(numbers) if number != family.first[place]}
        family.credit += 1
        if len(family.replays) >= 2 and family.credit >= _TRACE_COST:
            family.credit -= _TRACE_COST
            self._trace(family, numbers, replay)
        remember(family.replays, numbers, replay)
        return replay

    def _trace(self, family: _Family, numbers: Numbers, expected: _Replay) -> None:
        trace = Trace(numbers, family.varying)
        try:
            redo = trace.close(self._record(trace.inputs, is_traced=True))
        except Exception as cause:  # some code could tell a traced number from a plain one; calls are merely slower
            log.debug("could not trace a call: %r", cause)
            trace.is_open = False
            return
        if redo(numbers) == expected:
            family.traces = [redo, *family.traces[: _MOST_TRACES - 1]]

    def _record(self, numbers: Sequence[Any], is_traced: bool) -> _Replay:
        arrays, start = [], len(numbers) - sum(2 * len(x.shape) for x in self._arrays)
        extents = iter(numbers[start:])
        for place, x in enumerate(self._arrays):
            shape, strides = (tuple([next(extents) for _ in x.shape]) for _ in range(2))
            arrays.append(Array(x.dtype, shape, strides, x.address, x.gpu, x.writable, Slot(place, x.address)))
        stand_ins = iter(numbers), iter(arrays)
        arguments = [_replaced(value, *stand_ins) for value in self._arguments]
        keywords = {name: _replaced(value, *stand_ins) for name, value in self._keywords.items()}
        token = RECORDING.set(recording := Recording(len(arrays), is_traced))
        try:
            outcome = self._cold(*arguments, **keywords)
        finally:
            RECORDING.reset(token)

        results: int | tuple[int, ...] | None = None
        if isinstance(outcome, tuple):
            results = tuple(recording.place(array, True)[0] for array in outcome)
        elif outcome is not None:
            results = recording.place(outcome, True)[0]
        buffers = tuple(
            (allocator(self._objects[example], dtype) if place in recording.used else None, shape)
            for place, (example, shape, dtype) in enumerate(recording.buffers, len(arrays))
        )
        driver = require_gpu(arrays[0].gpu or 0)
        counters = reserve(driver) if any(map(needs_counter, recording.actions)) else None
        hazards = _hazards(arrays, recording.written)
        written = tuple(place for place in range(len(arrays)) if place in recording.written)
        return _Replay(driver, buffers, tuple(recording.actions), counters, hazards, results, written)


def _replaced(value: Any, numbers: Iterator[Any], arrays: Iterator[Array]) -> object:
    """Takes the stand-ins in the order of `_sort`."""
    if isinstance(value, Helper):
        return replace(value, arguments={name: _replaced(x, numbers, arrays) for name, x in value.arguments.items()})
    return next(arrays) if type(value) in _ARRAY_TYPES else next(numbers) if _is_number(value) else value


def _hazards(arrays: Sequence[Array], written: set[int]) -> tuple[tuple[int, int, int, int], ...]:
    places = range(len(arrays))
    pairs = [(a, b) for a in places for b in places if a in written and (b > a or b not in written)]
    spans = [byte_range(array) for array in arrays] if pairs else []
    return tuple((a, b, spans[a][0] - spans[b][1], spans[a][1] - spans[b][0]) for a, b in pairs)
