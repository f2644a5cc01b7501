"""How memory instructions turn their operands into addresses."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer, narrow
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS, PRIVATE_APERTURE, SHARED_APERTURE, Operand
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa.operands import Reader, raw_reader, then
from ckdsl.backends.emulator.isa.statement import Statement

# The bit of a resource's last word (ADD_TID) that marks gfx90a's scratch.
SCRATCH_MARK = 1 << 23
_ADDRESS_BITS = (1 << 48) - 1
_STRIDE_BITS = (1 << 14) - 1
_SWIZZLE = 1 << 31

# Sends a transfer to where an instruction's operands point, and gives the bytes found.
Router = Callable[[Waves, Transfer], Array]


def unsigned(statement: Statement, operand: Operand) -> Reader:
    """An offset or a pointer, as int64. `off` and `null` are zero."""
    read = raw_reader(statement, operand, "u64" if operand.count > 1 else "u32")
    return then(read, lambda bits: bits.astype(np.int64))


def _for_each_lane(waves: Waves, address: Array) -> Array:
    return address if address.shape == waves.shape else np.broadcast_to(address, waves.shape)


def _global(statement: Statement, operands: list[Operand]) -> Router:
    read_vector, read_scalar = unsigned(statement, operands[0]), unsigned(statement, operands[1])
    offset = statement.number("offset")

    def route(waves: Waves, transfer: Transfer) -> Array:
        address = read_vector(waves) + (read_scalar(waves) + offset)
        return waves.spaces.memory(waves.rows, address, waves.active, transfer)

    return route


def _scratch(statement: Statement, operands: list[Operand]) -> Router:
    statement.operation.local = True
    read_vector, read_scalar = raw_reader(statement, operands[0]), raw_reader(statement, operands[1])
    offset = statement.number("offset")

    def route(waves: Waves, transfer: Transfer) -> Array:
        address = (read_vector(waves) + read_scalar(waves)).view(np.int32).astype(np.int64) + offset
        return waves.spaces.scratch(waves.rows, _for_each_lane(waves, address), waves.active, transfer)

    return route


def _flat(statement: Statement, operands: list[Operand]) -> Router:
    """A generic pointer: its upper word chooses the address space, lane by lane."""
    statement.operation.local = True
    read, offset = unsigned(statement, operands[0]), statement.number("offset")

    def route(waves: Waves, transfer: Transfer) -> Array:
        pointer = read(waves)
        shared, private = pointer >> 32 == SHARED_APERTURE, pointer >> 32 == PRIVATE_APERTURE
        found = waves.spaces.memory(waves.rows, pointer + offset, narrow(waves.active, ~(shared | private)), transfer)
        for space, lanes in ((waves.spaces.lds, shared), (waves.spaces.scratch, private)):
            if lanes.any():
                found = found | space(waves.rows, pointer + offset & 0xFFFF_FFFF, narrow(waves.active, lanes), transfer)
        return found

    return route


def lds_router(statement: Statement, base: Operand, offset: int) -> Router:
    read = raw_reader(statement, base)

    def route(waves: Waves, transfer: Transfer) -> Array:
        address = (read(waves) + offset).astype(np.int64)  # the sum wraps at 32 bits
        return waves.spaces.lds(waves.rows, address, waves.active, transfer)

    return route


def resource_readers(statement: Statement, resource: Operand) -> tuple[Reader, Reader]:
    """A raw buffer's base address, and its size in bytes."""
    base = then(raw_reader(statement, resource, "u64"), lambda bits: bits.astype(np.int64) & _ADDRESS_BITS)
    return base, unsigned(statement, resource.word(2))


def _buffer(statement: Statement, operands: list[Operand]) -> Router:
    """A raw buffer. Out of its range, loads give zero and stores are dropped; each word is judged alone."""
    if statement.target.generation == 9 and statement.flag("idxen"):
        return _structured_buffer(statement, operands)
    vector, resource, scalar = operands
    statement.flag("offen")  # without it the vector operand is `off`
    read_base, read_size = resource_readers(statement, resource)
    read_format = raw_reader(statement, resource.word(3))
    read_vector, read_scalar = raw_reader(statement, vector), unsigned(statement, scalar)
    immediate = statement.number("offset") & 0xFFFF_FFFF
    may_be_scratch = statement.target.buffer_scratch and statement.has_scratch
    statement.operation.local |= may_be_scratch

    def route(waves: Waves, transfer: Transfer) -> Array:
        size, word = transfer.size, min(transfer.size, 4)
        offset = _for_each_lane(waves, read_vector(waves) + immediate)  # only this sum wraps at 32 bits
        if (read_format(waves) & SCRATCH_MARK).all():
            if not may_be_scratch:
                raise Unsupported("buffers that add the lane's number to their index are not modelled")
            # The scalar offset counts a whole wave's bytes.
            return waves.spaces.scratch(waves.rows, offset + read_scalar(waves) // waves.lanes, waves.active, transfer)
        address = offset + (read_base(waves) + read_scalar(waves))
        room = read_size(waves) - read_scalar(waves) - offset
        if room.min() >= size:
            return waves.spaces.memory(waves.rows, address, waves.active, transfer)
        whole = room >= size
        if (whole | (room < word)).all():
            return waves.spaces.memory(waves.rows, address, narrow(waves.active, whole), transfer)
        if transfer.update:
            raise Unsupported("an atomic that lies partly outside its buffer is not modelled")
        found = []
        for start in range(0, size, word):
            part = Transfer(word, None if transfer.data is None else transfer.data[..., start : start + word])
            inside = narrow(waves.active, room >= start + word)
            found.append(waves.spaces.memory(waves.rows, address + start, inside, part))
        return np.concatenate(found, axis=2)

    return route


def _structured_buffer(statement: Statement, operands: list[Operand]) -> Router:
    """CDNA's array of records. Its size counts records, and only a lane's index is held to it."""
    vector, resource, scalar = operands
    read_base, read_records = resource_readers(statement, resource)
    read_layout, read_format = (raw_reader(statement, resource.word(number)) for number in (1, 3))
    read_index, read_scalar = unsigned(statement, vector.word(0)), unsigned(statement, scalar)
    read_offset = unsigned(statement, vector.word(1) if statement.flag("offen") else NAMED_OPERANDS["off"])
    immediate = statement.number("offset")

    def route(waves: Waves, transfer: Transfer) -> Array:
        layout, index = read_layout(waves), read_index(waves)
        stride = layout >> 16 & _STRIDE_BITS
        if not stride.all() or (layout & _SWIZZLE).any() or (read_format(waves) & SCRATCH_MARK).any():
            raise Unsupported("an indexed buffer is modelled only with a stride, and without swizzle or lane numbers")
        offset = index * stride + (read_offset(waves) + immediate) & 0xFFFF_FFFF
        inside = index < read_records(waves)
        active = waves.active if inside.all() else narrow(waves.active, inside)
        return waves.spaces.memory(waves.rows, offset + (read_base(waves) + read_scalar(waves)), active, transfer)

    return route


ROUTERS = {"global": _global, "scratch": _scratch, "flat": _flat, "buffer": _buffer}
