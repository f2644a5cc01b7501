"""Branches, calls, waits, barriers, the MODE register, and the hints that change nothing here."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Event, Queue, Run
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa.operands import raw_reader, word_writer, writer
from ckdsl.backends.emulator.isa.statement import Statement

# The register that a branch tests, and whether it is taken when that is zero.
_CONDITIONAL = re.compile(r"s_cbranch_(?P<register>scc|vcc|exec)(?:(?P<if_zero>0|z)|1|nz)")

# The queues behind each counter. Those with none guard only stores, exports and images, which cause no hazard here.
_COUNTERS: dict[str, tuple[Queue, ...]] = {
    "vmcnt": (Queue.VECTOR,),
    "loadcnt": (Queue.VECTOR,),
    "lgkmcnt": (Queue.LDS, Queue.SCALAR),
    "dscnt": (Queue.LDS,),
    "kmcnt": (Queue.SCALAR,),
    **dict.fromkeys(("vscnt", "storecnt", "expcnt", "samplecnt", "bvhcnt"), ()),
}

# Timing, scheduling and cache control. The emulator has no pipeline and no cache.
_HINTS = {
    *("s_nop", "v_nop", "s_sleep", "s_setprio", "s_clause", "s_delay_alu", "s_wait_alu", "s_waitcnt_depctr"),
    *("s_sendmsg", "s_set_inst_prefetch_distance", "s_inst_prefetch", "s_prefetch_inst", "s_prefetch_data"),
    *("s_set_gpr_idx_off", "s_denorm_mode", "s_icache_inv", "s_dcache_inv", "s_dcache_wb", "s_gl1_inv"),
    *("buffer_wbl2", "buffer_inv", "buffer_invl2", "buffer_wbinvl1", "buffer_wbinvl1_vol"),
    *("buffer_gl0_inv", "buffer_gl1_inv", "global_wb", "global_wbinv", "global_inv"),
}

_MODE_REGISTER = 1
_ROUNDING_BITS = 0xF


def bind(statement: Statement) -> Run | None:
    name = statement.name
    if name in _HINTS:
        statement.operation.unit = "hint"
        statement.ignore_modifiers()
        if name == "global_inv":
            statement.operation.queues = (Queue.VECTOR,)  # it counts as a load
        return _nothing
    if name.startswith("s_wait"):
        return _wait(statement)
    binder = _branch if _CONDITIONAL.fullmatch(name) else _BINDERS.get(name)
    return binder(statement) if binder else None


def _nothing(_waves: Waves) -> None:
    return None


def _event(statement: Statement) -> Run:
    event = Event(statement.name)
    statement.operation.unit = "barrier" if "barrier" in statement.name else "branch"
    if event in (Event.BARRIER_SIGNAL, Event.BARRIER_WAIT) and statement.operands[0].value not in (-1, 0xFFFF):
        raise Unsupported("only the workgroup's own barrier is modelled")
    return lambda _waves: event


def _wait(statement: Statement) -> Run | None:
    statement.operation.unit = "wait"
    counters = statement.name.split("_")[2:]
    immediate = statement.instruction.word & 0xFFFF
    if statement.name == "s_waitcnt":
        limits = {counter: statement.number(counter) for counter in _COUNTERS if statement.flag(counter)}
    elif counters == ["idle"]:
        limits = dict.fromkeys(_COUNTERS, 0)
    elif not counters or any(counter not in _COUNTERS for counter in counters):
        return None
    elif len(counters) == 2:
        limits = {counters[0]: immediate >> 8 & 63, counters[1]: immediate & 63}
    else:
        limits = {counters[0]: immediate}
    statement.operation.waits = {queue: limit for counter, limit in limits.items() for queue in _COUNTERS[counter]}
    return _nothing


def _branch(statement: Statement) -> Run:
    statement.ignore_modifiers()  # hand-written code keeps its labels, and the target then prints as one
    statement.operation.unit = "branch"
    onward = statement.operation.next_address
    target = onward + 4 * ((statement.instruction.word & 0xFFFF ^ 0x8000) - 0x8000)  # a signed count of words
    if (condition := _CONDITIONAL.fullmatch(statement.name)) is None:
        everyone = np.array([target])
        return lambda _waves: everyone
    register, if_zero = condition.groups()
    double = register != "scc" and statement.target.lanes == 64
    read = raw_reader(statement, NAMED_OPERANDS[register], "u64" if double else "u32")
    set_target, zero_target = (onward, target) if if_zero else (target, onward)
    return lambda waves: np.where(read(waves)[:, 0], set_target, zero_target)


def _link(statement: Statement) -> Run:
    """Write the address of the next instruction."""
    write, onward = writer(statement, statement.operands[0], "u64"), statement.operation.next_address
    return lambda waves: write(waves, np.array([[waves.spaces.image_base + onward]]))


def _jump(statement: Statement) -> Run:
    statement.operation.unit = "branch"
    read = raw_reader(statement, statement.operands[-1], "u64")
    link = _link(statement) if statement.name == "s_swappc_b64" else _nothing

    def run(waves: Waves) -> Array:
        targets = read(waves)[:, 0].astype(np.int64) - waves.spaces.image_base
        link(waves)
        return targets

    return run


def _mode_field(statement: Statement) -> tuple[int, int]:
    """The offset and the mask of the bits that `hwreg(...)` names."""
    statement.flag("hwreg")
    word = statement.instruction.word
    if word & 63 != _MODE_REGISTER:
        raise Unsupported("of the hardware registers, only MODE is modelled")
    offset, size = word >> 6 & 31, (word >> 11 & 31) + 1
    return offset, ((1 << size) - 1) << offset & 0xFFFF_FFFF


def _get_mode(statement: Statement) -> Run:
    offset, mask = _mode_field(statement)
    read, write = raw_reader(statement, NAMED_OPERANDS["mode"]), word_writer(statement, statement.operands[0])
    return lambda waves: write(waves, (read(waves) & mask) >> offset)


def _set_mode(statement: Statement) -> Run:
    offset, mask = (0, _ROUNDING_BITS) if statement.name == "s_round_mode" else _mode_field(statement)
    read = raw_reader(statement, replace(statement.operands[-1], count=1))
    read_mode, write = raw_reader(statement, NAMED_OPERANDS["mode"]), word_writer(statement, NAMED_OPERANDS["mode"])

    def run(waves: Waves) -> None:
        mode = read_mode(waves) & (mask ^ 0xFFFF_FFFF) | read(waves) << offset & mask
        if (mode & _ROUNDING_BITS).any():
            raise Unsupported("rounding modes other than nearest-even are not modelled")
        write(waves, mode)

    return run


_BINDERS: dict[str, Callable[[Statement], Run]] = {
    **dict.fromkeys(Event, _event),
    "s_branch": _branch,
    "s_getpc_b64": _link,
    "s_setpc_b64": _jump,
    "s_swappc_b64": _jump,
    "s_getreg_b32": _get_mode,
    "s_setreg_b32": _set_mode,
    "s_setreg_imm32_b32": _set_mode,
    "s_round_mode": _set_mode,
}
