"""How scalar, global, flat, scratch and buffer instructions turn their operands into addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, narrow
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.syntax import PRIVATE_APERTURE, SHARED_APERTURE, Operand
from ckdsl.backends.emulator.core.waves import Space, Waves
from ckdsl.backends.emulator.isa.operands import Reader, raw_reader, then
from ckdsl.backends.emulator.isa.statement import Statement

# The bit of a resource's last word (ADD_TID) that marks gfx90a's scratch.
SCRATCH_MARK = 1 << 23
_ADDRESS_BITS = (1 << 48) - 1


class Route(NamedTuple):
    """Where some lanes send some of their bytes."""

    space: Space
    address: Array
    active: Array | None
    start: int
    size: int


Router = Callable[[Waves], list[Route]]


def unsigned(statement: Statement, operand: Operand) -> Reader:
    """An offset or a pointer, as int64. `off` and `null` are zero."""
    read = raw_reader(statement, operand, "u64" if operand.count > 1 else "u32")
    return then(read, lambda bits: bits.astype(np.int64))


def _for_each_lane(waves: Waves, address: Array) -> Array:
    return address if address.shape == waves.shape else np.broadcast_to(address, waves.shape)


def global_router(statement: Statement, vector: Operand, scalar: Operand, size: int) -> Router:
    read_vector, read_scalar, offset = (
        unsigned(statement, vector),
        unsigned(statement, scalar),
        statement.number("offset"),
    )

    def route(waves: Waves) -> list[Route]:
        address = read_vector(waves) + (read_scalar(waves) + offset)
        return [Route(waves.spaces.memory, address, waves.active, 0, size)]

    return route


def scratch_router(statement: Statement, vector: Operand, scalar: Operand, size: int) -> Router:
    statement.local = True
    read_vector, read_scalar = raw_reader(statement, vector), raw_reader(statement, scalar)
    offset = statement.number("offset")

    def route(waves: Waves) -> list[Route]:
        address = (read_vector(waves) + read_scalar(waves)).view(np.int32).astype(np.int64) + offset
        return [Route(waves.spaces.scratch, _for_each_lane(waves, address), waves.active, 0, size)]

    return route


def flat_router(statement: Statement, vector: Operand, size: int) -> Router:
    """A generic pointer: its upper word chooses the address space, lane by lane."""
    statement.local = True
    read, offset = unsigned(statement, vector), statement.number("offset")

    def route(waves: Waves) -> list[Route]:
        pointer = read(waves)
        shared, private = pointer >> 32 == SHARED_APERTURE, pointer >> 32 == PRIVATE_APERTURE
        local_address = (pointer + offset) & 0xFFFF_FFFF
        routes = [Route(waves.spaces.memory, pointer + offset, narrow(waves.active, ~(shared | private)), 0, size)]
        if shared.any():
            routes.append(Route(waves.spaces.lds, local_address, narrow(waves.active, shared), 0, size))
        if private.any():
            routes.append(Route(waves.spaces.scratch, local_address, narrow(waves.active, private), 0, size))
        return routes

    return route


def resource_readers(statement: Statement, resource: Operand) -> tuple[Reader, Reader]:
    """A raw buffer's base address, and its size in bytes."""
    base = then(raw_reader(statement, resource, "u64"), lambda bits: bits.astype(np.int64) & _ADDRESS_BITS)
    return base, unsigned(statement, resource.word(2))


def buffer_router(statement: Statement, vector: Operand, resource: Operand, scalar: Operand, size: int) -> Router:
    """A raw buffer. Out of its range, loads give zero and stores are dropped; each word is judged alone."""
    statement.flag("offen")  # without it the vector operand is `off`
    read_base, read_size = resource_readers(statement, resource)
    read_format = raw_reader(statement, resource.word(3))
    read_vector, read_scalar = raw_reader(statement, vector), unsigned(statement, scalar)
    immediate = statement.number("offset") & 0xFFFF_FFFF
    may_be_scratch = statement.target.buffer_scratch and statement.context.has_scratch
    statement.local |= may_be_scratch
    word = min(size, 4)

    def route(waves: Waves) -> list[Route]:
        offset = _for_each_lane(waves, read_vector(waves) + immediate)  # only this sum wraps at 32 bits
        if (read_format(waves) & SCRATCH_MARK).all():
            if not may_be_scratch:
                raise Unsupported("buffers that add the lane's number to their index are not modelled")
            # The scalar offset counts a whole wave's bytes.
            return [Route(waves.spaces.scratch, offset + read_scalar(waves) // waves.lanes, waves.active, 0, size)]
        memory = waves.spaces.memory
        address = offset + (read_base(waves) + read_scalar(waves))
        room = read_size(waves) - read_scalar(waves) - offset
        if room.min() >= size:
            return [Route(memory, address, waves.active, 0, size)]
        whole = room >= size
        if (whole | (room < word)).all():
            return [Route(memory, address, narrow(waves.active, whole), 0, size)]
        return [
            Route(memory, address + start, narrow(waves.active, room >= start + word), start, word)
            for start in range(0, size, word)
        ]

    return route
