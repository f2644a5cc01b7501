"""Scalar loads, and the global, flat, scratch and buffer instructions."""

from __future__ import annotations

import re

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Queue, Run
from ckdsl.backends.emulator.core.races import Mode
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS, Operand
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa import addressing
from ckdsl.backends.emulator.isa.addressing import Router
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
    statement.unit = "scratch" if space == "scratch" else "global"
    if name["verb"] == "atomic":
        atomic = Atomic.parse(name["rest"])
        return _atomic(statement, space, atomic) if atomic else None
    width = Width.parse(name["rest"])
    if name["verb"] == "store":
        return _store(statement, space, width)
    if name["lds"] or statement.flag("lds"):
        return _load_to_lds(statement, space, width)
    return _load(statement, space, width)


def _join_queues(statement: Statement, space: str, returns: bool) -> None:
    # RDNA counts stores apart from loads.
    queues = [Queue.VECTOR] if returns or statement.target.generation == 9 else []
    statement.queues = (*queues, Queue.LDS) if space == "flat" else tuple(queues)


def _router(statement: Statement, space: str, operands: list[Operand], size: int) -> Router:
    if space == "flat":
        return addressing.flat_router(statement, operands[0], size)
    if space == "buffer":
        return addressing.buffer_router(statement, operands[0], operands[1], operands[2], size)
    router = addressing.global_router if space == "global" else addressing.scratch_router
    return router(statement, operands[0], operands[1], size)


def _fetch(waves: Waves, route: Router, size: int) -> Array:
    routes = route(waves)
    parts = [part.space.load(waves.rows, part.address, part.size, part.active) for part in routes]
    if len(parts) == 1:
        return parts[0]
    data = np.zeros((*waves.shape, size), np.uint8)
    for part, loaded in zip(routes, parts, strict=True):
        data[..., part.start : part.start + part.size] |= loaded
    return data


def _load(statement: Statement, space: str, width: Width) -> Run:
    _join_queues(statement, space, returns=True)
    destination, *place = statement.operands
    route, write = _router(statement, space, place, width.size), data_writer(statement, destination, width)
    return lambda waves: write(waves, _fetch(waves, route, width.size))


def _load_to_lds(statement: Statement, space: str, width: Width) -> Run:
    """Consecutive lanes fill consecutive slots from M0. The immediate offset moves both the source and the slots."""
    statement.queues = (Queue.VECTOR,)
    statement.local = True
    route = _router(statement, space, statement.operands, width.size)
    read_base = raw_reader(statement, NAMED_OPERANDS["m0"])
    slots = statement.number("offset") + np.arange(statement.target.lanes) * (16 if width.size > 4 else 4)

    def run(waves: Waves) -> None:
        data = _fetch(waves, route, width.size)
        if width.size < 4:
            data = width.extend(data)[..., None].view(np.uint8)
        address = (read_base(waves) & _LDS_BASE_BITS) + slots
        waves.spaces.lds.store(waves.rows, address, data, waves.active, Mode.DIRECT)

    return run


def _take_data(space: str, operands: list[Operand]) -> Operand:
    """Remove the data operand, which comes first for a buffer and otherwise follows the vector address."""
    return operands.pop(0 if space == "buffer" else 1)


def _store(statement: Statement, space: str, width: Width) -> Run:
    _join_queues(statement, space, returns=False)
    operands = list(statement.operands)
    read = data_reader(statement, _take_data(space, operands), width)
    route = _router(statement, space, operands, width.size)

    def run(waves: Waves) -> None:
        data = read(waves)
        for part in route(waves):
            part.space.store(waves.rows, part.address, data[..., part.start : part.start + part.size], part.active)

    return run


def _atomic(statement: Statement, space: str, atomic: Atomic) -> Run:
    returns = statement.flag("glc", "sc0") or "RETURN" in (statement.modifier("th") or "")
    _join_queues(statement, space, returns)
    operands = list(statement.operands)
    destination = operands.pop(0) if returns and space != "buffer" else operands[0]
    write = data_writer(statement, destination, Width(atomic.size)) if returns else None
    data_size = atomic.size * (2 if atomic.name in COMPARE_AND_SWAP else 1)
    read = data_reader(statement, _take_data(space, operands), Width(data_size))
    route = _router(statement, space, operands, atomic.size)

    def run(waves: Waves) -> None:
        data = read(waves)
        found = np.zeros((*waves.shape, atomic.size), np.uint8)
        for part in route(waves):
            if part.size != atomic.size:
                raise Unsupported("an atomic that lies partly outside its buffer is not modelled")
            found |= part.space.atomic(waves.rows, part.address, part.size, data, atomic.update, part.active)
        if write:
            write(waves, found)

    return run


def _scalar_load(statement: Statement, width: Width, from_buffer: bool) -> Run:
    statement.unit = "scalar load"
    statement.queues = (Queue.SCALAR,)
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
            return waves.spaces.memory.load(waves.rows, read_base(waves) + offset, word, inside)
    else:
        read_base = addressing.unsigned(statement, base)

        def fetch(waves: Waves) -> Array:
            address = read_base(waves) + read_offset(waves) + immediate & -word
            return waves.spaces.memory.load_scalar(waves.rows, address, width.size, None)

    def run(waves: Waves) -> None:
        data = fetch(waves)
        words = width.extend(data) if word < 4 else data.view(np.uint32).reshape(len(data), -1)
        waves.s[:, destination.index : destination.index + destination.count] = words

    return run
