"""Scalar loads, and the global, flat, scratch and buffer instructions."""

from __future__ import annotations

import re

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer, Update
from ckdsl.backends.emulator.core.operation import Queue, Run
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa import addressing
from ckdsl.backends.emulator.isa.operands import raw_reader
from ckdsl.backends.emulator.isa.statement import Statement
from ckdsl.backends.emulator.isa.transfers import COMPARE_AND_SWAP, Atomic, Width, data_reader, data_writer

_VECTOR = re.compile(r"(?P<space>global|flat|scratch|buffer)_(?P<verb>load|store|atomic)(?P<lds>_lds)?_(?P<rest>\w+)")
_SCALAR = re.compile(r"s_(?P<buffer>buffer_)?load_(?P<width>\w+)")
_CACHE_POLICIES = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "nv", "th", "scope")
_LDS_BASE_BITS = (1 << 18) - 1


def bind(statement: Statement) -> Run | None:
    if scalar := _SCALAR.fullmatch(statement.name):
        statement.flag(*_CACHE_POLICIES)
        return _scalar_load(statement, Width.parse(scalar["width"]), bool(scalar["buffer"]))
    name = _VECTOR.fullmatch(statement.name)
    if name is None:
        return None
    statement.flag(*_CACHE_POLICIES)
    space = name["space"]
    statement.operation.unit = "scratch" if space == "scratch" else "global"
    if name["verb"] == "atomic":
        if (atomic := Atomic.parse(name["rest"])) is None:
            return None
        returns = statement.flag("glc", "sc0") or "RETURN" in (statement.modifier("th") or "")
        statement.operation.polls = returns
        sent = Width(atomic.size * (2 if atomic.name in COMPARE_AND_SWAP else 1))
        return _access(statement, space, Width(atomic.size), sent, returns, atomic.update)
    width = Width.parse(name["rest"])
    if name["verb"] == "store":
        return _access(statement, space, width, sent=width, returns=False)
    if name["lds"] or statement.flag("lds"):
        return _load_to_lds(statement, space, width)
    return _access(statement, space, width, sent=None, returns=True)


def _access(
    statement: Statement, space: str, width: Width, sent: Width | None, returns: bool, update: Update | None = None
) -> Run:
    """A load, a store or an atomic. `sent` is how much data it takes from registers."""
    # RDNA counts stores apart from loads.
    queues = [Queue.VECTOR] if returns or statement.target.generation == 9 else []
    statement.operation.queues = (*queues, Queue.LDS) if space == "flat" else tuple(queues)
    # The destination comes first, and the data follows the vector address. A buffer has one operand for both, in front.
    operands = list(statement.operands)
    destination = operands.pop(0) if returns or space == "buffer" else operands[0]
    write = data_writer(statement, destination, width) if returns else None
    read = data_reader(statement, destination if space == "buffer" else operands.pop(1), sent) if sent else None
    route = addressing.ROUTERS[space](statement, operands)

    def run(waves: Waves) -> None:
        found = route(waves, Transfer(width.size, read(waves) if read else None, update))
        if write:
            write(waves, found)

    return run


def _load_to_lds(statement: Statement, space: str, width: Width) -> Run:
    """Consecutive lanes fill consecutive slots from M0. The immediate offset moves both the source and the slots."""
    statement.operation.queues = (Queue.VECTOR,)
    statement.operation.local = True
    route = addressing.ROUTERS[space](statement, statement.operands)
    read_base = raw_reader(statement, NAMED_OPERANDS["m0"])
    slots = statement.number("offset") + np.arange(statement.target.lanes) * (16 if width.size > 4 else 4)

    def run(waves: Waves) -> None:
        data = route(waves, Transfer(width.size))
        if width.size < 4:
            data = width.extend(data)[..., None].view(np.uint8)
        address = (read_base(waves) & _LDS_BASE_BITS) + slots
        waves.spaces.lds(waves.rows, address, waves.active, Transfer(data.shape[2], data, direct=True))

    return run


def _scalar_load(statement: Statement, width: Width, from_buffer: bool) -> Run:
    statement.operation.unit = "scalar load"
    statement.operation.queues = (Queue.SCALAR,)
    destination, base, displacement = statement.operands
    statement.writes(destination)
    immediate = statement.number("offset")
    if displacement.file == "constant":
        immediate += int(displacement.value)
        displacement = NAMED_OPERANDS["null"]
    read_offset = addressing.unsigned(statement, displacement)
    word = min(width.size, 4)  # the address is rounded down to this

    if from_buffer:
        read_base, read_size = addressing.resource_readers(statement, base)
        starts = np.arange(0, width.size, word)

        def fetch(waves: Waves) -> Array:
            offset = (read_offset(waves) + immediate & -word) + starts
            inside = offset + word <= read_size(waves)
            return waves.spaces.memory(waves.rows, read_base(waves) + offset, inside, Transfer(word))
    else:
        read_base = addressing.unsigned(statement, base)
        # The compiler widens a scalar load to its alignment, so it may end a little past the data.
        transfer = Transfer(width.size, slack=min(width.size & -width.size, 16))

        def fetch(waves: Waves) -> Array:
            address = read_base(waves) + read_offset(waves) + immediate & -word
            return waves.spaces.memory(waves.rows, address, None, transfer)

    def run(waves: Waves) -> None:
        data = fetch(waves)
        words = width.extend(data) if word < 4 else data.view(np.uint32).reshape(len(data), -1)
        waves.s[:, destination.index : destination.index + destination.count] = words

    return run
