"""The main loops of AMD's hand-written attention, from the wheel that holds CK. They are read, and not run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ckdsl.backends.emulator.core.syntax import Instruction, parse_listing
from ckdsl.backends.emulator.counts import COLUMNS, multiply_adds
from ckdsl.backends.emulator.disassembler import disassemble
from ckdsl.backends.rocm.install import CK, Part, install, unpack_aiter_wheel
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts.problems import Forward, Problem
from ckdsl.ir.types import BF16

# Those that round to nearest even.
_FILES = {"gfx942": "gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_rtne.co", "gfx950": "gfx950/fmha_v3_fwd/fwd_hd128_bf16.co"}
_PREFIXES = {
    None: ("s_wait", "s_nop", "v_nop", "s_setprio"),
    "barriers": ("s_barrier",),
    "matrix": ("v_mfma",),
    "vector": ("v_",),
    "scalar": ("s_",),
    "lds": ("ds_",),
    "memory": ("buffer_", "global_"),
}


def _fetch(part: Part, scratch: Path) -> Path:
    unpack_aiter_wheel(scratch, tuple(f"aiter_meta/hsa/{name}" for name in _FILES.values()))
    return scratch / "aiter_meta/hsa"


ASSEMBLY = Part("aiter", CK.version, "AMD's assembly kernels (PyPI's amd-aiter wheel)", "pass --no-rivals", _fetch)


def ceiling(problem: Problem, arch: str) -> dict[str, int] | None:
    """The instructions, by column, of as many iterations of the main loop as the problem's matrix work takes."""
    if not isinstance(problem, Forward) or problem != Forward(BF16, 128) or arch not in _FILES:
        return None
    home = find_toolchain().home
    install([ASSEMBLY], home)
    loop = list(_main_loop(disassemble((ASSEMBLY.folder(home) / _FILES[arch]).read_bytes(), arch)))
    work = 2 * problem.heads * problem.length**2 * problem.size
    iterations = work / sum(multiply_adds(x.text) for x in loop if _column(x) == "matrix")
    counts = Counter(map(_column, loop))
    return {column: round(counts[column] * iterations) for column in COLUMNS}


def _column(instruction: Instruction) -> str | None:
    return next(column for column, prefixes in _PREFIXES.items() if instruction.text.startswith(prefixes))


def _main_loop(listing: str) -> Iterator[Instruction]:
    """The first loop, which is that of one wave group. A branch within it skips a mask, and is taken."""
    instructions = {instruction.address: instruction for instruction in parse_listing(listing)}
    last = next(x for x in instructions.values() if x.mnemonic == "s_branch" and _target(x) < x.address)
    address = _target(last)
    while address <= last.address:
        yield (instruction := instructions[address])
        skips = instruction.mnemonic.startswith("s_cbranch") and address < _target(instruction) <= last.address
        address = _target(instruction) if skips else address + instruction.size


def _target(branch: Instruction) -> int:
    return branch.address + 4 + 4 * ((branch.word & 0xFFFF ^ 0x8000) - 0x8000)
