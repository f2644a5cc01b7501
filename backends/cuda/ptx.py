"""Wrappers for the PTX instructions whose operand lists depend on their shapes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from ckdsl.ir.matrix import Instruction


def _wrapped(items: Iterable[str], indent: int) -> str:
    return textwrap.fill(", ".join(items), 120, subsequent_indent=" " * indent)


def wgmma(unit: Instruction, a_in_registers: bool, transposes: list[bool]) -> tuple[str, str]:
    """A function's name and definition. `transposes` has a flag for each operand in shared memory."""
    flags = [str(int(flag)) for flag in transposes if unit.size == 2]
    formats, is_integer = [dtype.name.replace("i8", "s8") for dtype in unit.dtypes], unit.dtypes[0].is_integer
    name = f"wgmma_n{unit.n}_{'_'.join(dict.fromkeys(formats))}_{'r' if a_in_registers else 's'}s{''.join(flags)}"
    count = unit.c.size
    inputs = [*([f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']), '"l"(b)', '"r"(u32(adds))']
    *a, b, adds = (f"%{count + i}" for i in range(len(inputs)))
    sums = textwrap.wrap(", ".join(f"%{i}" for i in range(count)), 110)
    tail = [f"{{{', '.join(a)}}}" if a_in_registers else a[0], b, "p", *["1", "1"] * (not is_integer), *flags]
    lines = [
        f"{{.reg .pred p; setp.ne.u32 p, {adds}, 0;",
        f"wgmma.mma_async.sync.aligned.m64n{unit.n}k{unit.k}.{'s32' if is_integer else 'f32'}.{'.'.join(formats)} {{",
        *sums,
        f"}}, {', '.join(tail)};}}",
    ]
    text = "\n".join(f'      "{line}"' for line in lines)
    sum_type, constraint = ("int", "+r") if is_integer else ("float", "+f")
    outputs = _wrapped((f'"{constraint}"(c[{i}])' for i in range(count)), 8)
    head = f"DEV void {name}({sum_type}* c, {'const u32*' if a_in_registers else 'u64'} a, u64 b, bool adds)"
    return name, f"{head} {{\n  asm volatile(\n{text}\n      : {outputs}\n      : {', '.join(inputs)});\n}}"


def tma_load(rank: int) -> tuple[str, str]:
    name, axes = f"tma_load_{rank}d", range(rank)
    places, inputs = ", ".join(f"%{3 + i}" for i in axes), ", ".join(f'"r"(x{i})' for i in axes)
    return name, (
        f"DEV void {name}(void* to, const TensorMap& map, u32 signal, {', '.join(f'int x{i}' for i in axes)}) {{\n"
        f'  asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "\n'
        f'               "[%0], [%1, {{{places}}}], [%2];"\n'
        f'               ::"r"(shared_address(to)), "l"(&map), "r"(signal), {inputs} : "memory");\n'
        "}"
    )


def tma_store(rank: int, adds: bool) -> tuple[str, str]:
    """One lane makes the copy. It is predicated, as a branch could cost the kernel's loops their uniform registers."""
    name, axes = f"tma_{'add' if adds else 'store'}_{rank}d", range(rank)
    places, inputs = ", ".join(f"%{2 + i}" for i in axes), ", ".join(f'"r"(x{i})' for i in axes)
    copy = f"cp{'.reduce' * adds}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' * adds}.bulk_group"
    return name, (
        f"DEV void {name}(const TensorMap& map, u32 from, {', '.join(f'int x{i}' for i in axes)}) {{\n"
        f'  asm volatile("{{.reg .pred p; elect.sync _|p, -1; @p {copy} "\n'
        f'               "[%0, {{{places}}}], [%1]; cp.async.bulk.commit_group;}}"\n'
        f'               ::"l"(&map), "r"(from), {inputs} : "memory");\n'
        "}"
    )
