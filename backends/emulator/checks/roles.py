"""Says what an instruction does with each of its registers, in the terms of the ISA manuals' tables of wait states."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import StrEnum

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.operation import Operation
from ckdsl.backends.emulator.core.registers import EVERY_SCALAR, EVERY_VECTOR, EXEC_SET
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS, Instruction, parse_fields
from ckdsl.backends.emulator.core.targets import Target


class Role(StrEnum):
    """One use of a register, as a report words it. "VALU" leaves out the matrix instructions."""

    SETREG = "s_setreg writes"
    GETREG = "s_getreg reads"
    SALU_WRITES = "a scalar instruction writes"
    IMPLICIT_M0 = "a direct load, relative move or message reads"

    VALU_READS = "a VALU instruction reads"
    VALU_WRITES = "a VALU instruction writes"
    VALU_WRITES_SGPR = "a VALU instruction sets"
    CONSTANT = "a VALU instruction broadcasts"  # a scalar operand that is no carry or mask
    TRANS_WRITES = "a transcendental writes"
    NON_TRANS_READS = "another kind of VALU instruction reads"
    PART_WRITES = "dst_sel or op_sel writes part of"
    DOT_WRITES = "a dot product writes"
    DIV_FMAS = "v_div_fmas reads"
    DPP = "DPP reads"
    PERMLANE = "v_permlane reads"
    READLANE = "v_readlane or v_readfirstlane reads"
    LANE_SELECT = "a lane is selected with"
    LANE_EXEC = "an access to one lane depends on"

    MEMORY_READS = "a memory instruction reads"
    VMEM_READS_SGPR = "a vector memory instruction reads"
    WIDE_STORE = "a store of more than 64 bits reads"

    XDL_WRITES = "an MFMA writes"
    SGEMM_WRITES = "an f32 MFMA writes"
    DGEMM_WRITES = "an f64 MFMA writes"
    WMMA_WRITES = "a WMMA writes"
    MATRIX_READS = "a matrix instruction reads"
    SRC_AB = "a matrix instruction multiplies by"
    XDL_SRC_C = "an MFMA adds to"
    SGEMM_SRC_C = "an f32 MFMA adds to"
    DGEMM_SRC_C = "an f64 MFMA adds to"
    SAME_SRC_C = "an MFMA of the same kind adds to"  # exactly the earlier one's result, in as many passes


Roles = dict[Role, int]  # each with its set of registers


@dataclass(slots=True)
class Uses:
    roles: Roles
    passes: int = 2  # of an MFMA; the rules for other instructions do not depend on it
    parts: int = 1  # in which its result is written: in order, one in each of its last passes
    # A sum is forwarded from one instruction to the next of its kind. If an earlier instruction `gives` what this one
    # `takes`, then `chained` stands in for `roles`.
    gives: Hashable = None
    takes: Hashable = None
    chained: Roles = field(default_factory=dict)


_TRANSCENDENTAL = ("v_exp_", "v_log_", "v_rcp_", "v_rsq_", "v_sqrt_", "v_sin_", "v_cos_")
_TAKES_MASK = ("v_cndmask_", "v_addc_", "v_subb")  # as its last operand
_PACKED = ("v_pk_", "v_fma_mix", "v_dot")  # whose op_sel chooses among sources only
_VMEM = ("buffer_", "global_", "flat_", "scratch_")
_WIDE_STORE = re.compile(r"_store_dwordx[34]|cmpswap_x2")
_MFMA = re.compile(r"v_mfma(?:_scale)?_\w32_(?P<size>\d+)x\d+x\d+(?:_\d+b)?_?(?P<factors>\w+)")
_M0, _VCC, _MODE = (NAMED_OPERANDS[name].register_set for name in ("m0", "vcc", "mode"))


def uses_of(instruction: Instruction, operation: Operation, target: Target) -> Uses:
    name, reads, writes = instruction.mnemonic, registers.whole(operation.reads), registers.whole(operation.writes)
    if operation.unit == "matrix":
        return _matrix(instruction, target)
    if name.startswith("v_"):
        return _vector(instruction, reads | operation.keeps & writes, writes)
    if name.startswith("s_"):
        roles = {Role.SALU_WRITES: writes & _M0}
        if name.startswith(("s_movrel", "s_sendmsg")):
            roles[Role.IMPLICIT_M0] = _M0
        elif name.startswith(("s_setreg", "s_getreg")):
            roles[Role.SETREG if writes & _MODE else Role.GETREG] = reads & _MODE
        return Uses(roles)
    roles = {Role.MEMORY_READS: reads & EVERY_VECTOR}
    # LLVM also parts M0 from a buffer's direct load. The manuals do not ask for that, and AITER does without.
    if not name.startswith("buffer_load"):
        roles[Role.IMPLICIT_M0] = reads & _M0
    if name.startswith(_VMEM) and reads:
        roles[Role.VMEM_READS_SGPR] = reads & EVERY_SCALAR | EXEC_SET
    if _WIDE_STORE.search(name):
        operands = parse_fields(instruction.text)[1]
        # A buffer store with its offset in an SGPR reads its data in time.
        if not (name.startswith("buffer_") and operands[-1].file == "scalar"):
            roles[Role.WIDE_STORE] = next(it.register_set for it in operands if it.file == "vector" and it.count > 2)
    return Uses(roles)


def _vector(instruction: Instruction, reads: int, writes: int) -> Uses:
    name, text = instruction.mnemonic, instruction.text
    sources, results = reads & EVERY_VECTOR, writes & EVERY_VECTOR
    roles = {
        Role.VALU_READS: sources,
        Role.VALU_WRITES: results,
        Role.VALU_WRITES_SGPR: writes & EVERY_SCALAR,
        Role.CONSTANT: reads & EVERY_SCALAR,
    }

    def operand(position: int) -> int:
        return parse_fields(text)[1][position].register_set

    if name.startswith(_TRANSCENDENTAL):
        roles[Role.TRANS_WRITES] = results
    else:
        roles[Role.NON_TRANS_READS] = sources
    if "_sel:" in text and _writes_part(text):
        roles[Role.PART_WRITES] = results
    if name.endswith("_dpp"):
        roles[Role.DPP] = EXEC_SET | operand(2 if "_co_" in name else 1)

    if name.startswith(_TAKES_MASK):
        roles[Role.CONSTANT] &= ~operand(-1)
    elif name.startswith("v_div_fmas"):
        roles[Role.DIV_FMAS] = _VCC
    elif name.startswith("v_permlane"):
        roles[Role.PERMLANE] = EXEC_SET | sources
    elif name.startswith(("v_readlane", "v_readfirstlane", "v_writelane")):
        roles[Role.LANE_EXEC] = EXEC_SET
        roles[Role.LANE_SELECT] = operand(-1) & EVERY_SCALAR
        roles[Role.READLANE] = sources if "read" in name else 0
    elif name.startswith("v_dot"):
        chained = roles | {Role.VALU_READS: operand(1) | operand(2), Role.VALU_WRITES: 0}
        return Uses(roles | {Role.DOT_WRITES: results}, gives=name, takes=name, chained=chained)
    return Uses(roles)


def _writes_part(text: str) -> bool:
    name, operands, modifiers = parse_fields(text)
    if name.startswith(_PACKED):
        return False
    # The entries of op_sel after those of the sources are the result's.
    selects = modifiers.get("op_sel", "").strip("[]").split(",")
    return modifiers.get("dst_sel", "DWORD") != "DWORD" or "1" in selects[len(operands) - 1 :]


def _matrix(instruction: Instruction, target: Target) -> Uses:
    d, a, b, c, *scales = parse_fields(instruction.text)[1]
    factors = a.register_set | b.register_set
    for scale in scales:
        factors |= scale.register_set & EVERY_VECTOR
    roles = {Role.SRC_AB: factors, Role.MATRIX_READS: EXEC_SET | factors | c.register_set}
    if target.generation > 9:
        return Uses(roles | {Role.WMMA_WRITES: d.register_set})

    writes, adds, passes = Role.DGEMM_WRITES, Role.DGEMM_SRC_C, 8
    parts = 1
    if shape := _MFMA.match(instruction.mnemonic):
        size, split = int(shape["size"]), target.name != "gfx90a"  # CDNA3 parted the f32 unit from the rest
        sgemm = split and shape["factors"] == "f32"
        writes, adds = (Role.SGEMM_WRITES, Role.SGEMM_SRC_C) if sgemm else (Role.XDL_WRITES, Role.XDL_SRC_C)
        # It also halved the passes of the forms with one block, which CDNA4's widest (8 registers a factor) undo.
        doubled = split and not sgemm and d.count * target.lanes == size * size and max(a.count, b.count) < 8
        passes = size // (4 if doubled else 2)
        if split and not sgemm:
            parts = min(passes, d.count, 8)  # nothing shows that 16 passes give a longer lead
    # The manuals ask only for equal passes, but gfx950 does not forward between its new, wider forms and the old.
    kind = (writes, passes, a.count > 2)
    return Uses(
        roles | {writes: d.register_set, adds: c.register_set},
        passes,
        parts,
        gives=(kind, d.register_set),
        takes=(kind, c.register_set),
        chained=roles | {Role.SAME_SRC_C: c.register_set},
    )
