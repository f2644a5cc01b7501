"""Instructions that move values between lanes, or between registers that are chosen at run time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Queue, Run
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa.operands import HALVES, raw_reader, reader, word_writer, writer
from ckdsl.backends.emulator.isa.statement import Statement

_LONGEST_TUPLE = 32  # the most registers that the compiler indexes as one array


def bind(statement: Statement) -> Run | None:
    if statement.indexed:
        if statement.name != "v_mov_b32" or statement.indexed not in ("SRC0", "DST"):
            raise Unsupported(f"{statement.mnemonic} is not modelled under register indexing")
        return _indexed_move(statement, into=statement.indexed == "DST")
    binder = _BINDERS.get(statement.name)
    return binder(statement) if binder else None


def _from_lanes(waves: Waves, values: Array, source: Array) -> Array:
    values = np.broadcast_to(values, waves.shape)
    return values.take(source + waves.lanes * np.arange(waves.shape[0])[:, None])


def _zero_if_idle(waves: Waves, values: Array) -> Array:
    return values if waves.active is None else values * waves.active


def _read_lane(statement: Statement) -> Run:
    destination, source, selector = statement.operands
    read, lane = raw_reader(statement, source), raw_reader(statement, selector)
    write = word_writer(statement, destination)
    return lambda waves: write(waves, _from_lanes(waves, read(waves), lane(waves) % waves.lanes))


def _read_first_lane(statement: Statement) -> Run:
    destination, source = statement.operands
    read, write = raw_reader(statement, source), word_writer(statement, destination)

    def run(waves: Waves) -> None:
        if waves.active is None:
            write(waves, read(waves)[:, :1])
        else:
            write(waves, _from_lanes(waves, read(waves), waves.active.argmax(axis=1)[:, None]))

    return run


def _write_lane(statement: Statement) -> Run:
    destination, source, selector = statement.operands
    read, lane = raw_reader(statement, source), raw_reader(statement, selector)
    statement.writes(destination)
    statement.keeps(destination)

    def run(waves: Waves) -> None:
        waves.v[destination.index, np.arange(waves.shape[0])[:, None], lane(waves) % waves.lanes] = read(waves)

    return run


def _swap(statement: Statement) -> Run:
    """Exchange two registers. The permlane forms exchange only the first's odd rows with the second's even rows."""
    row = 16 if "lane16" in statement.name else 32 if "lane32" in statement.name else 0
    lane = np.arange(statement.target.lanes)
    odd, even = lane & row == row, lane & row == 0
    type_name = "u16" if statement.name.endswith("16") else "u32"
    readers = [reader(statement, operand, type_name) for operand in statement.operands]
    writers = [
        writer(statement, operand, type_name, None if operand.half is None else HALVES[operand.half])
        for operand in statement.operands
    ]
    statement.flag("fi", "bound_ctrl")

    def run(waves: Waves) -> None:
        first, second = (read(waves) for read in readers)
        results = np.where(odd, second[:, lane ^ row], first), np.where(even, first[:, lane ^ row], second)
        for write, result in zip(writers, results, strict=True):
            write(waves, result)

    return run


def _permute_row(statement: Statement) -> Run:
    """v_permlane16 picks any lane of its own row of 16, and v_permlanex16 any lane of the other row."""
    destination, source, *selectors = statement.operands
    lane = np.arange(statement.target.lanes, dtype=np.uint32)
    row = (lane ^ 16 if "x16" in statement.name else lane) & 16
    read = raw_reader(statement, source)
    choices = [raw_reader(statement, selector) for selector in selectors]
    reads_idle_lanes, reads_zero = statement.numbers("op_sel")[:2]
    write = word_writer(statement, destination)

    def run(waves: Waves) -> None:
        if len(choices) == 1:
            chosen = choices[0](waves)
        else:
            chosen = np.where(lane & 8, choices[1](waves), choices[0](waves)) >> 4 * (lane & 7)
        origin = row | chosen & 15
        values = _from_lanes(waves, read(waves), origin)
        if waves.active is not None and not reads_idle_lanes:
            otherwise = 0 if reads_zero else waves.v[destination.index]
            values = np.where(_from_lanes(waves, waves.active, origin), values, otherwise)
        write(waves, values)

    return run


def _through_lds(statement: Statement) -> None:
    """These instructions use the LDS's crossbar and its queue, but none of its memory."""
    statement.operation.unit = "shuffle"
    statement.operation.queues = (Queue.LDS,)


def _permute(statement: Statement) -> Run:
    _through_lds(statement)
    destination, address, data = statement.operands
    read_address, read = raw_reader(statement, address), raw_reader(statement, data)
    write = word_writer(statement, destination)
    offset = statement.number("offset")

    def other_lane(waves: Waves) -> Array:
        return np.asarray((read_address(waves) + offset) >> 2 & (waves.lanes - 1))

    def pull(waves: Waves) -> None:
        write(waves, _from_lanes(waves, _zero_if_idle(waves, read(waves)), other_lane(waves)))

    def push(waves: Waves) -> None:
        senders = np.ones(waves.shape, np.bool_) if waves.active is None else waves.active
        received = np.zeros(waves.shape, np.uint32)
        received[np.nonzero(senders)[0], other_lane(waves)[senders]] = read(waves)[senders]
        write(waves, received)

    return pull if statement.name == "ds_bpermute_b32" else push


def _swizzle(statement: Statement) -> Run:
    _through_lds(statement)
    statement.flag("offset")  # printed symbolically; the encoding is easier to read
    pattern = statement.instruction.word & 0xFFFF
    lane = np.arange(statement.target.lanes)
    if pattern >= 0xE000:
        raise Unsupported("the FFT mode of ds_swizzle_b32 is not modelled")
    if pattern >= 0xC000:
        fixed, turn = pattern & 31, pattern >> 5 & 31
        source = lane & (32 | fixed) | (lane + (-turn if pattern & 0x400 else turn)) & (31 ^ fixed)
    elif pattern & 0x8000:
        source = lane & ~3 | pattern >> 2 * (lane & 3) & 3
    else:
        source = lane & 32 | (lane & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
    destination, data = statement.operands
    read, write = raw_reader(statement, data), word_writer(statement, destination)
    return lambda waves: write(waves, _zero_if_idle(waves, read(waves))[:, source])


def _indexed_move(statement: Statement, into: bool) -> Run:
    """A move whose source, or with `into` whose destination, is M0 registers further on."""
    destination, source = statement.operands
    base = destination if into else source
    reach = min(_LONGEST_TUPLE, statement.vector_registers - base.index)
    statement.keeps(replace(base, count=reach))
    index = raw_reader(statement, NAMED_OPERANDS["m0"])

    def chosen(waves: Waves) -> tuple[Array, Array]:
        # An index beyond the array comes from a lane whose result the program discards.
        return base.index + np.minimum(index(waves)[:, 0], reach - 1), np.arange(waves.shape[0])

    if not into:
        write = word_writer(statement, destination)
        return lambda waves: write(waves, waves.v[chosen(waves)])
    read = raw_reader(statement, source)

    def run(waves: Waves) -> None:
        place = chosen(waves)
        waves.v[place] = read(waves) if waves.active is None else np.where(waves.active, read(waves), waves.v[place])

    return run


def _indexed_scalar_move(statement: Statement) -> Run:
    destination, source = statement.operands
    into = "movreld" in statement.name
    base = destination if into else source
    statement.keeps(replace(base, count=min(_LONGEST_TUPLE, registers.VCC - base.index)))
    index = raw_reader(statement, NAMED_OPERANDS["m0"])
    type_name = "u64" if base.count == 2 else "u32"

    def chosen(waves: Waves) -> tuple[Array, Array]:
        first = np.minimum(base.index + index(waves) % _LONGEST_TUPLE, registers.VCC - base.count)
        return np.arange(waves.shape[0])[:, None], first + np.arange(base.count)

    if not into:
        write = writer(statement, destination, type_name)
        return lambda waves: write(waves, waves.s[chosen(waves)].view(f"u{4 * base.count}"))
    read = raw_reader(statement, source, type_name)

    def run(waves: Waves) -> None:
        waves.s[chosen(waves)] = read(waves).view(np.uint32)

    return run


_BINDERS: dict[str, Callable[[Statement], Run]] = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_first_lane,
    "v_writelane_b32": _write_lane,
    **dict.fromkeys(("v_swap_b16", "v_swap_b32", "v_permlane16_swap_b32", "v_permlane32_swap_b32"), _swap),
    **{f"v_permlane{form}_b32": _permute_row for form in ("16", "x16", "16_var", "x16_var")},
    "ds_bpermute_b32": _permute,
    "ds_permute_b32": _permute,
    "ds_swizzle_b32": _swizzle,
    "v_movrels_b32": lambda statement: _indexed_move(statement, into=False),
    "v_movreld_b32": lambda statement: _indexed_move(statement, into=True),
    **dict.fromkeys(("s_movrels_b32", "s_movrels_b64", "s_movreld_b32", "s_movreld_b64"), _indexed_scalar_move),
}
