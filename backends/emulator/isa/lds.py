"""The `ds_` instructions that touch LDS."""

from __future__ import annotations

import re

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer
from ckdsl.backends.emulator.core.operation import Queue, Run
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa.addressing import lds_router
from ckdsl.backends.emulator.isa.statement import Statement
from ckdsl.backends.emulator.isa.transfers import Atomic, Width, data_reader, data_writer

_TRANSFER = re.compile(r"ds_(?P<verb>read|write)(?P<pair>2|2st64)?_(?P<width>\w+?)(?:_tr_b(?P<transposed>8|16))?")


def bind(statement: Statement) -> Run | None:
    if not statement.name.startswith("ds_"):
        return None
    statement.operation.unit = "lds"
    statement.operation.queues = (Queue.LDS,)
    statement.operation.local = True
    if transfer := _TRANSFER.fullmatch(statement.name):
        width = Width.parse(transfer["width"])
        if transfer["pair"]:
            stride = width.size * (64 if transfer["pair"] == "2st64" else 1)
            offsets = [statement.number("offset0") * stride, statement.number("offset1") * stride]
        else:
            offsets = [statement.number("offset")]
        if transfer["verb"] == "write":
            return _write(statement, width, offsets)
        return _read(statement, width, offsets, int(transfer["transposed"] or 0) // 8)
    atomic = Atomic.parse(statement.name.removeprefix("ds_"))
    return _atomic(statement, atomic) if atomic else None


def _read(statement: Statement, width: Width, offsets: list[int], transposed_bytes: int) -> Run:
    (destination, base), load = statement.operands, Transfer(width.size)
    routes = [lds_router(statement, base, offset) for offset in offsets]
    writers = [data_writer(statement, destination.word(n * width.size // 4), width) for n in range(len(offsets))]

    def run(waves: Waves) -> None:
        loaded = [route(waves, load) for route in routes]
        for write, data in zip(writers, loaded, strict=True):
            write(waves, _transpose(data, transposed_bytes) if transposed_bytes else data)

    return run


def _transpose(data: Array, element_bytes: int) -> Array:
    """Each 16 lanes address a matrix that is 16 elements wide, row by row. Each lane receives one of its columns."""
    elements = data.view(f"u{element_bytes}")
    matrices = elements.reshape(-1, elements.shape[2], 16)
    return np.ascontiguousarray(matrices.swapaxes(1, 2)).view(np.uint8).reshape(data.shape)


def _write(statement: Statement, width: Width, offsets: list[int]) -> Run:
    base, *sources = statement.operands
    parts = [
        (lds_router(statement, base, offset), data_reader(statement, source, width))
        for offset, source in zip(offsets, sources, strict=True)
    ]

    def run(waves: Waves) -> None:
        for route, read in parts:
            route(waves, Transfer(width.size, read(waves)))

    return run


def _atomic(statement: Statement, atomic: Atomic) -> Run:
    width = Width(atomic.size)
    operands = list(statement.operands)
    write = data_writer(statement, operands.pop(0), width) if "_rtn" in statement.name else None
    base, *sources = operands
    if atomic.name == "cmpst":
        sources.reverse()  # CDNA names the expected value first
    route = lds_router(statement, base, statement.number("offset"))
    readers = [data_reader(statement, source, width) for source in sources]

    def run(waves: Waves) -> None:
        data = np.concatenate([read(waves) for read in readers], axis=2)
        found = route(waves, Transfer(atomic.size, data, atomic.update))
        if write:
            write(waves, found)

    return run
