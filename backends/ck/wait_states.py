"""Builds a code object, and adds the wait states that LLVM leaves out after a branch.

LLVM's hazard recognizer walks back from each instruction and visits each basic block once. Where two paths lead to a
block it may count the longer one. Few kernels are affected, so only those are built again, by way of assembly.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence

from ckdsl.backends.emulator.code_object import CodeObject
from ckdsl.backends.emulator.paths import missing_wait_states
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.targets import TARGETS

log = logging.getLogger(__name__)

_LABEL = "ckdsl_line_"
_INSTRUCTION = re.compile(r"\s+(v|s|ds|buffer|global|flat|scratch)_")
_LONGEST_NOP = 8


def compile_safely(source: str, arch: str, flags: Sequence[str], warn: Callable[[str], None] = log.debug) -> CodeObject:
    toolchain = find_toolchain()
    code = CodeObject(toolchain.compile(source, arch, flags=flags, warn=warn))
    # RDNA's rules ask for one instruction, so LLVM's walk ends at the first on any path.
    if TARGETS[arch].architecture != "CDNA" or not missing_wait_states(code):
        return code
    return assemble_with_wait_states(toolchain.compile(source, arch, flags=flags, as_assembly=True).decode(), arch)


def assemble_with_wait_states(assembly: str, arch: str) -> CodeObject:
    toolchain, lines = find_toolchain(), assembly.splitlines()
    # A label on each instruction gives its address.
    labelled = [f"{_LABEL}{n}: {line}" if _INSTRUCTION.match(line) else line for n, line in enumerate(lines)]
    code = CodeObject(toolchain.assemble("\n".join(labelled), arch))
    numbers = {at: int(name.removeprefix(_LABEL)) for name, at in code.symbols.items() if name.startswith(_LABEL)}
    for address, count in missing_wait_states(code).items():
        number = numbers[address]
        log.info("adding %d wait states before %s", count, lines[number].strip())
        nops = (f"\ts_nop {min(left, _LONGEST_NOP) - 1}\n" for left in range(count, 0, -_LONGEST_NOP))
        lines[number] = "".join(nops) + lines[number]
    return CodeObject(toolchain.assemble("\n".join(lines), arch))
