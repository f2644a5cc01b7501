"""Finds the wait states that a program lacks on any path between its basic blocks, without running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ckdsl.backends.emulator.checks.wait_states import MOST_WAIT_STATES, Recent, WaitStates
from ckdsl.backends.emulator.code_object import CodeObject
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Operation
from ckdsl.backends.emulator.core.syntax import Instruction, parse_fields
from ckdsl.backends.emulator.program import Program

Block = Sequence[Instruction]


def missing_wait_states(code: CodeObject) -> dict[int, int]:
    """How many to add before each address. Only the ends of each block are read, so this is quick."""
    program, (blocks, successors) = Program(code), _control_flow(code.instructions())
    checker, missing = WaitStates(program.target, is_strict=True), dict[int, int]()

    def bound(run: Block) -> Iterator[tuple[Instruction, Operation]]:
        for line in run:
            with contextlib.suppress(Unsupported):  # such a kernel may still run on a GPU
                yield line, program.bind(line.address)

    def follow(recent: Recent, run: Block) -> Recent:
        after, hazards = checker.follow(recent, run[0].address, run[-1].address + run[-1].size, frozenset(), bound(run))
        for hazard in hazards:
            missing[hazard.address] = max(missing.get(hazard.address, 0), hazard.missing)
        return after

    pending = [(start, Recent()) for start in blocks]
    seen = set(pending)
    while pending:
        start, recent = pending.pop()
        block = blocks[start]
        if len(block) > 2 * MOST_WAIT_STATES:
            follow(recent, block[:MOST_WAIT_STATES])
            recent, block = Recent(), block[-MOST_WAIT_STATES:]
        after = follow(recent, block)
        # One instruction at a time, or a chain of short branches would multiply the states.
        new = {(target, Recent((step,))) for target in successors[start] for step in after.steps} - seen
        seen |= new
        pending += new
    return missing


def _control_flow(lines: Block) -> tuple[dict[int, Block], dict[int, list[int]]]:
    """The basic blocks by their first address, and those that can follow each."""
    exits = {line.address: found for at, line in enumerate(lines) if (found := _exits(lines, at)) is not None}
    starts = {target for targets in exits.values() for target in targets}
    blocks: dict[int, list[Instruction]] = {}
    block = None
    for line in lines:
        if block is None or line.address in starts:
            block = blocks[line.address] = []
        block.append(line)
        if line.address in exits:
            block = None
    successors = {}
    for start, (*_, last) in blocks.items():
        successors[start] = [x for x in exits.get(last.address, [last.address + last.size]) if x in blocks]
    return dict(blocks), successors


def _exits(lines: Block, at: int) -> list[int] | None:
    """Where a branch can go. None for an instruction that is not one."""
    line = lines[at]
    if not line.text.startswith(("s_branch", "s_cbranch", "s_setpc", "s_endpgm")):
        return None
    after = line.address + line.size
    if line.mnemonic == "s_endpgm":
        return []
    if line.mnemonic == "s_setpc_b64":  # a long branch, which is s_getpc and a sum
        add = next(x for x in reversed(lines[:at]) if x.mnemonic == "s_add_u32")
        return [(add.address + int(parse_fields(add.text)[1][2].value)) % 2**32]
    target = after + 4 * (((line.word & 0xFFFF) ^ 0x8000) - 0x8000)
    return [target] if line.mnemonic == "s_branch" else [target, after]
