"""Binds the rules of the ALU tables to an instruction's operands, in each of its encodings."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Run
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS, Operand
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa import numerics as num
from ckdsl.backends.emulator.isa.dpp import Dpp
from ckdsl.backends.emulator.isa.operands import (
    HALVES,
    WHOLE,
    Field,
    Reader,
    Writer,
    bits_of,
    constant,
    encoder,
    reader,
    then,
    word_writer,
    writer,
)
from ckdsl.backends.emulator.isa.rules import Function, Rule, Slot, rule
from ckdsl.backends.emulator.isa.scalar_rules import SCALAR_RULES
from ckdsl.backends.emulator.isa.statement import Statement
from ckdsl.backends.emulator.isa.vector_rules import VECTOR_RULES

_RULES = SCALAR_RULES | VECTOR_RULES
_SDWA_FIELDS = {"DWORD": WHOLE, "WORD_0": HALVES[0], "WORD_1": HALVES[1]}
_SDWA_FIELDS |= {f"BYTE_{number}": Field(8 * number, 8) for number in range(4)}
_SDWA_REST = {"UNUSED_PAD": "zero", "UNUSED_SEXT": "sign", "UNUSED_PRESERVE": ""}
# On CDNA most 16-bit results clear the upper half of their register. These keep it, as all do on RDNA.
_KEEPS_OTHER_HALF = re.compile(r"v_(mad|mac|fma|div_fixup|m..3|m..imum3|bitop3|(add|sub)_i16|cvt_pk|cvt_scale|ashr_pk)")


class _Step(NamedTuple):
    """An instruction in two parts, so that a pair of them can read before either writes."""

    compute: Callable[[Waves], Any]
    commit: Writer


def bind(statement: Statement) -> Run | None:
    if statement.indexed:
        return None
    step = _bind_step(statement)
    if step is None:
        return None
    compute, commit = step
    if not statement.partner:
        return lambda waves: commit(waves, compute(waves))

    statement.turn_to(statement.partner)
    second = _bind_step(statement)
    if second is None:
        raise Unsupported(f"{statement.mnemonic} is not modelled")

    def run_both(waves: Waves) -> None:
        later = second.compute(waves).copy()  # it may be a view of the register that the first one writes
        commit(waves, compute(waves))
        second.commit(waves, later)

    return run_both


def _bind_step(statement: Statement) -> _Step | None:
    name = statement.name
    if statement.mnemonic == "v_dual_cndmask_b32":
        statement.operands.append(NAMED_OPERANDS["vcc_lo"])
    if name == "s_set_gpr_idx_on":
        statement.ignore_modifiers()  # the program has applied them to the instructions that follow
    if name.endswith(("_i32_iu8", "_i32_iu4")):
        name = _signed_dot(statement)
    if name in _RULES:
        return _plain(statement, _RULES[name])
    if name.startswith("v_cmpx_") and (compare := _RULES.get(name.replace("cmpx", "cmp"))):
        return _plain(statement, _writing_exec(compare, also_mask=statement.target.generation == 9))
    if name == "v_pk_mov_b32":
        return _packed_move(statement)
    if name.startswith("v_pk_") and (element := _RULES.get(name.replace("pk_", ""))):
        return _packed(statement, element)
    if name in ("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16"):
        return _mixed(statement)
    return None


def _signed_dot(statement: Statement) -> str:
    """RDNA says with `neg_lo` which operands of an integer dot are signed."""
    signed = statement.numbers("neg_lo")
    if signed[0] != signed[1]:
        raise Unsupported("a dot of signed with unsigned integers is not modelled")
    return statement.name.replace("_i32_iu", "_i32_i" if signed[0] else "_u32_u")


def _writing_exec(compare: Rule, also_mask: bool) -> Rule:
    if not also_mask:
        return replace(compare, results=(Slot("mask", "exec"),))
    results = (Slot("mask", ""), Slot("mask", "exec"))
    return Rule(results, compare.sources, lambda a, b: (compare.function(a, b),) * 2)


def _plain(statement: Statement, semantics: Rule) -> _Step:
    """One value for each lane, or for each wave: the SOP and VOP encodings, with SDWA, DPP and op_sel."""
    written = sum(not slot.place for slot in semantics.results)
    read = sum(not slot.place for slot in semantics.sources)
    if len(statement.operands) != written + read:
        raise Unsupported(f"{statement.mnemonic} is not modelled with {len(statement.operands)} operands")
    targets, sources = iter(statement.operands[:written]), enumerate(statement.operands[written:])
    dpp = Dpp.of(statement)
    field, rest = _result_field(statement, semantics.results[0].type, read)

    readers = []
    for slot in semantics.sources:
        if slot.place:
            readers.append(_implicit_source(statement, slot, field))
        else:
            position, operand = next(sources)
            readers.append(_explicit_source(statement, slot.type, operand, position, dpp))
    operands = [NAMED_OPERANDS[slot.place] if slot.place else next(targets) for slot in semantics.results]
    writers = [writer(statement, operands[0], semantics.results[0].type, field, rest)]
    for operand, slot in zip(operands[1:], semantics.results[1:], strict=True):
        writers.append(writer(statement, operand, slot.type))

    compute = _applying(_with_output_modifiers(statement, semantics), readers)
    commit = _committing(writers)
    return _Step(compute, dpp.restrict(statement, commit, operands[0]) if dpp else commit)


def _applying(function: Function, readers: list[Reader]) -> Callable[[Waves], Any]:
    return lambda waves: function(*[read(waves) for read in readers])


def _committing(writers: list[Writer]) -> Writer:
    def commit_all(waves: Waves, values: tuple[Array, ...]) -> None:
        for write, value in zip(writers, values, strict=True):
            write(waves, value)

    return writers[0] if len(writers) == 1 else commit_all


def _result_field(statement: Statement, type_name: str, sources: int) -> tuple[Field | None, str]:
    """Which bits of the destination take the result, and what becomes of the rest."""
    selected, unused = statement.modifier("dst_sel"), statement.modifier("dst_unused")
    narrow = bits_of(type_name) == 16
    if selected is not None and (selected != "DWORD" or not narrow):
        return _SDWA_FIELDS[selected], _SDWA_REST[unused or "UNUSED_PRESERVE"]
    if not narrow:
        return None, ""
    destination = statement.operands[0]
    half = statement.numbers("op_sel")[sources]
    if destination.half is not None:
        half = destination.half  # op_sel, if it is printed, only repeats this
    keeps = statement.target.generation > 9 or (
        _KEEPS_OTHER_HALF.match(statement.name) and "legacy" not in statement.name
    )
    return HALVES[half], "" if destination.file == "vector" and (keeps or half) and selected is None else "zero"


def _explicit_source(statement: Statement, type_name: str, operand: Operand, position: int, dpp: Dpp | None) -> Reader:
    field = None
    op_sel = statement.numbers("op_sel") if bits_of(type_name) < 32 else []
    if selected := statement.modifier(f"src{position}_sel"):
        field = _SDWA_FIELDS[selected]
    elif type_name == "u8":
        byte = statement.number("byte_sel", op_sel[0] + 2 * op_sel[1] if statement.target.generation == 9 else 0)
        field = Field(8 * byte, 8)
    elif op_sel:
        field = HALVES[op_sel[position]]
    is_float_dot = statement.name.startswith("v_dot2_f32")
    if is_float_dot and type_name == "f32" and statement.numbers("neg_lo")[position]:
        operand = replace(operand, negate=True)
    read = reader(statement, operand, type_name, field, dpp.shuffle if dpp and position == 0 else None)
    if is_float_dot and type_name != "f32":
        signs = statement.numbers("neg_lo")[position] << 15 | statement.numbers("neg_hi")[position] << 31
        return then(read, lambda pair: pair ^ signs)
    return read


def _implicit_source(statement: Statement, slot: Slot, result_field: Field | None) -> Reader:
    if slot.place == "dst":
        return reader(statement, statement.operands[0], slot.type, result_field)
    if slot.place in NAMED_OPERANDS:
        return reader(statement, NAMED_OPERANDS[slot.place], slot.type)
    if slot.place == "lane":
        return constant(np.arange(statement.target.lanes, dtype=np.int32)[None])
    if slot.place == "fnuz":
        return constant(np.array([[statement.target.fnuz]]))
    return constant(np.array([[statement.number(slot.place)]], np.uint32))


def _with_output_modifiers(statement: Statement, semantics: Rule) -> Function:
    function, type_name = semantics.function, semantics.results[0].type
    factor = statement.number("mul", 1) / statement.number("div", 1)
    clamp = statement.flag("clamp")
    if factor == 1 and not clamp:
        return function

    def modified_float(*sources: Array) -> Array:
        value = function(*sources) * factor
        return np.asarray(np.fmin(np.fmax(value, 0), 1) if clamp else value)

    def saturated(*sources: Array) -> Any:
        limits = np.iinfo(num.DTYPES[type_name])
        if len(semantics.results) == 1:
            # Products and dots widen by themselves, and need to see their sources' true width.
            packed = re.search(r"dot|24", statement.name)
            exact = function(*(source if packed else source.astype(np.int64) for source in sources))
            return np.clip(exact, limits.min, limits.max)
        exact, carry = function(*sources)
        return np.clip(exact, limits.min, limits.max), carry

    if type_name in ("f16", "f32", "f64") and len(semantics.results) == 1:
        return modified_float
    if type_name in ("u16", "i16", "u32", "i32") and factor == 1 and "cvt" not in statement.name:
        return saturated
    raise Unsupported(f"{statement.mnemonic} is not modelled with an output modifier")


def _packed(statement: Statement, element: Rule) -> _Step:
    """Two values for each lane: the halves of a register, or for f32 a pair of registers."""
    destination, *sources = statement.operands
    if element.sources[-1].place == "dst":
        sources.append(destination)
    type_name = element.results[0].type
    function = _with_output_modifiers(statement, element)

    def side(selects: list[int], negates: list[int]) -> Callable[[Waves], Array]:
        readers = []
        for operand, slot, select, negate in zip(sources, element.sources, selects, negates, strict=False):
            operand = replace(operand, negate=bool(negate))
            if type_name == "f32":
                readers.append(reader(statement, _word_of_pair(operand, select), "f32"))
            else:
                readers.append(reader(statement, operand, slot.type, HALVES[select]))
        return _applying(function, readers)

    low = side(statement.numbers("op_sel"), statement.numbers("neg_lo"))
    high = side(statement.numbers("op_sel_hi", 1), statement.numbers("neg_hi"))
    if type_name == "f32":
        return _Step(lambda waves: (low(waves), high(waves)), writer(statement, destination, "f32x2"))
    encode = encoder(statement, type_name)
    return _Step(
        lambda waves: encode(waves, low(waves)) & 0xFFFF | encode(waves, high(waves)) << 16,
        word_writer(statement, destination),
    )


def _word_of_pair(operand: Operand, number: int) -> Operand:
    if operand.file != "constant":
        return operand.word(number)
    extension = -1 if isinstance(operand.value, int) and operand.value < 0 else 0
    return replace(operand, value=extension) if number else operand


def _packed_move(statement: Statement) -> _Step:
    destination, *sources = statement.operands
    statement.flag("op_sel_hi")  # it has no effect here
    selects = statement.numbers("op_sel")
    low, high = (reader(statement, _word_of_pair(*chosen), "f32") for chosen in zip(sources, selects, strict=False))
    return _Step(lambda waves: (low(waves), high(waves)), writer(statement, destination, "f32x2"))


def _mixed(statement: Statement) -> _Step:
    """An f32 multiply-add in which `op_sel_hi` marks the sources that are f16."""
    destination, *sources = statement.operands
    readers = [
        reader(statement, operand, "f16", HALVES[select]) if is_half else reader(statement, operand, "f32")
        for operand, select, is_half in zip(
            sources, statement.numbers("op_sel"), statement.numbers("op_sel_hi"), strict=False
        )
    ]
    compute = _applying(_with_output_modifiers(statement, rule("f32 = f32 f32 f32", num.fma)), readers)
    if statement.name == "v_fma_mix_f32":
        return _Step(compute, writer(statement, destination, "f32"))
    return _Step(compute, writer(statement, destination, "f16", HALVES["mixhi" in statement.name]))
