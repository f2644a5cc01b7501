"""Global memory: the caller's arrays at their real host addresses, and nothing else."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ckdsl.backends.emulator.core.arrays import Array, Transfer, pick, spread
from ckdsl.backends.emulator.core.faults import Kind, Reporter
from ckdsl.backends.emulator.core.tally import Tally
from ckdsl.ir.types import round_up

# A region's view is rounded out to this, which never leaves its pages, so that offsets are aligned as addresses are.
_VIEW_ALIGNMENT = 64
_REGION_BITS = 40


@dataclass(frozen=True)
class Allocation:
    """An array that the kernel may use."""

    name: str
    array: Array
    counted: bool = True  # whether reading it is global traffic; kernel arguments and code are not

    def covers(self, addresses: Array) -> Array:
        """Which byte addresses lie in an element, as opposed to outside the array or in a gap between its rows."""
        start, end = byte_bounds(self.array)
        inside: Array = (addresses >= start) & (addresses < end)
        axes = zip(self.array.strides, self.array.shape, strict=True)
        run = self.array.itemsize  # the length of the innermost stretch that has no gap
        reach = run
        outer: list[tuple[int, int]] = []
        for stride, extent in sorted((abs(stride), extent) for stride, extent in axes if extent > 1):
            if stride <= run and not outer:
                run += stride * (extent - 1)
            elif stride < reach:
                return inside  # axes that interleave have no simple test
            else:
                outer.append((stride, extent))
            reach += stride * (extent - 1)
        rest = addresses - start
        for stride, extent in reversed(outer):
            index, rest = np.divmod(rest, stride)
            inside &= index < extent
        return inside & (rest < run)


class _Region:
    """A stretch of host memory, spanned by one allocation or by several that overlap."""

    def __init__(self, start: int, end: int, allocations: list[Allocation]) -> None:
        self.start = start
        self.end = end
        self.allocations = allocations
        self.name = allocations[0].name
        self.counted = allocations[0].counted
        self.base = start - start % _VIEW_ALIGNMENT
        length = round_up(end, _VIEW_ALIGNMENT) - self.base
        self.bytes = np.frombuffer(memoryview((ctypes.c_uint8 * length).from_address(self.base)), np.uint8)
        self.writable = [allocation for allocation in allocations if allocation.array.flags.writeable]
        self.all_writable = any(
            allocation.array.flags.forc and allocation.array.nbytes == end - start for allocation in self.writable
        )


class GlobalMemory:
    def __init__(self, allocations: Sequence[Allocation], reporter: Reporter, report: Tally) -> None:
        self._regions = _merge(allocations)
        self._starts = np.array([region.start for region in self._regions])
        self._reporter = reporter
        self._report = report

    def access(self, rows: Array, address: Array, active: Array | None, transfer: Transfer) -> Array:
        values = None if transfer.data is None else pick(transfer.data, active)
        found = np.empty((address.size if active is None else np.count_nonzero(active), transfer.found_size), np.uint8)
        for region, chosen, offsets in self._resolve(rows, address, active, transfer):
            found[chosen] = transfer.apply(region.bytes, offsets, None if values is None else values[chosen])
            if values is not None:
                self._report.global_bytes_written += len(offsets) * transfer.size
            if values is not None or region.counted:
                self._report.global_bytes_read += len(offsets) * transfer.found_size
        return spread(found, address.shape, active)

    def normalized(self, address: Array) -> Array:
        """The addresses as they would be if each region began on a boundary of its own, as a GPU's allocations do."""
        numbers = self._region_numbers(address)
        return np.asarray((numbers << _REGION_BITS) + (address - self._starts[numbers]))

    def _resolve(
        self, rows: Array, address: Array, active: Array | None, transfer: Transfer
    ) -> Iterator[tuple[_Region, slice | Array, Array]]:
        """For each region that the active lanes touch: the region, which of them do, and their offsets in it."""
        addresses, size, writing = pick(address, active), transfer.size, transfer.data is not None
        if not len(addresses):
            return
        # A 16-bit atomic swaps its whole word, and leaves the other half as it was. That half may be the first.
        may_be_half = bool(transfer.update) and size == 4
        for region, chosen in self._partition(addresses + 2 * may_be_half):
            some = addresses[chosen]
            bad = _outside(region, some, size, transfer.slack, writing)
            if bad is not None and may_be_half:
                halves = [_outside(region, some + start, 2, transfer.slack, writing) for start in (0, 2)]
                bad = None if halves[0] is None or halves[1] is None else halves[0] & halves[1]
            if bad is not None and bad.any():
                position = pick(np.arange(address.size).reshape(address.shape), active)[chosen][bad.argmax()]
                wave, lane = divmod(int(position), address.shape[1])
                culprit = f"lane {lane}" if address.shape[1] > 1 else "a scalar load"
                place = self._describe(int(address[wave, lane]), size)
                message = f"{culprit} {'writes' if writing else 'reads'} {size} bytes {place}"
                self._reporter.fatal(Kind.OUT_OF_BOUNDS, message, rows[wave])
            yield region, chosen, some - region.base

    def _partition(self, addresses: Array) -> list[tuple[_Region, slice | Array]]:
        low, high = self._region_numbers(np.array([addresses.min(), addresses.max()]))
        if low == high:
            return [(self._regions[low], slice(None))]
        numbers = self._region_numbers(addresses)
        return [(self._regions[number], np.flatnonzero(numbers == number)) for number in np.unique(numbers)]

    def _region_numbers(self, addresses: Array) -> Array:
        return np.maximum(np.searchsorted(self._starts, addresses, side="right") - 1, 0)

    def _describe(self, address: int, size: int) -> str:
        def distance(region: _Region) -> int:
            return max(region.start - address, address - region.end + 1, 0)

        region = min(self._regions, key=distance)
        offset = address - region.start
        length = region.end - region.start
        if distance(region) > max(length, 1 << 16):
            return f"at {address % (1 << 64):#x}, far from every argument"
        if offset < 0 or offset + size > length:
            return f"at offset {offset} of {region.name}, which spans {length} bytes"
        reason = "between its elements" if region.writable else "which is read-only"
        return f"at offset {offset} of {region.name}, {reason}"


def _outside(region: _Region, addresses: Array, size: int, slack: int, writing: bool) -> Array | None:
    last = min(region.end - 1, round_up(region.end, slack) - size)
    if addresses.min() < region.start or addresses.max() > last:
        return np.asarray((addresses < region.start) | (addresses > last))
    return ~_writable(region, addresses, size) if writing and not region.all_writable else None


def _writable(region: _Region, addresses: Array, size: int) -> Array:
    every_byte = addresses[:, None] + np.arange(size)
    covered = np.zeros(every_byte.shape, np.bool_)
    for allocation in region.writable:
        covered |= allocation.covers(every_byte)
    return np.asarray(covered.all(axis=1))


def _merge(allocations: Sequence[Allocation]) -> list[_Region]:
    spans: list[tuple[int, int, list[Allocation]]] = []
    filled = [allocation for allocation in allocations if allocation.array.size]
    for allocation in sorted(filled, key=lambda allocation: byte_bounds(allocation.array)):
        start, end = byte_bounds(allocation.array)
        if spans and start < spans[-1][1]:
            first, last, others = spans.pop()
            spans.append((first, max(last, end), [*others, allocation]))
        else:
            spans.append((start, end, [allocation]))
    return [_Region(*span) for span in spans]
