"""An explanation in a screen of text."""

from __future__ import annotations

import textwrap
from collections import Counter

from ckdsl.backends.emulator import Stall
from ckdsl.errors import Error, Span
from ckdsl.explain.estimate import Estimate
from ckdsl.explain.explanation import BufferUse, Explanation
from ckdsl.explain.work import UNITS
from ckdsl.ir.nodes import Buffer
from ckdsl.ir.types import Type

_BAR_COLUMNS = 24
_MOST_REGIONS, _MOST_LINES = 3, 5
_SOURCE_COLUMNS = 56
_LEAST_SHARE = 0.01
_PARTS = {"matrix": UNITS["matrix"], "vector": UNITS["vector"], "L2": "L2 bandwidth", "memory": "memory bandwidth"}


def to_summary(explanation: Explanation) -> str:
    lines = [title(explanation)]
    for heading, (first, *rest) in sections(explanation).items():
        lines += [f"  {heading:<13}{first}", *(f"  {'':<13}{line}" for line in rest)]
    return "\n".join(line.rstrip() for line in lines)


def title(explanation: Explanation) -> str:
    kernel = explanation.kernel
    return f"{kernel.name} for {kernel.arch}, with the {kernel.schedule.name} schedule"


def sections(explanation: Explanation) -> dict[str, list[str]]:
    used, fit, processor = explanation.build.resources, explanation.occupancy, explanation.target.processor
    registers = [f"{used.registers} a lane", *([f"{used.scalar_registers} scalar"] if used.scalar_registers else [])]
    registers += ["before the producer gives up its share"] * (used.waves > explanation.function.waves)
    registers.append(f"{used.spilled_bytes} bytes a lane spilled" if used.spilled_bytes else "no spills")
    found = {
        "registers": [", ".join(registers)],
        "occupancy": [
            f"{_counted(fit.workgroups, 'workgroup')} of {_counted(used.waves, 'wave')} on a {processor.name} "
            f"({fit.waves_per_simd} a SIMD), set by {' and '.join(fit.limits)}"
        ],
        "dots": [f"{explanation.where(op.span)}: {op.planned}" for op in explanation.dots],
        "buffers": [f"{used.shared_bytes} bytes of shared memory", *_table(list(map(_row, explanation.buffers)))],
        "conversions": _conversions(explanation),
        "conflicts": [*{f"{x.buffer.name}: {x.conflicts}": None for x in explanation.buffers if x.conflicts != "none"}]
        or ["none in the banks of shared memory"],
        **_cycles(explanation),
        "lost": [f"{explanation.where(span)}: {outcome}: {cause}" for span, outcome, cause in explanation.lost],
        "notes": explanation.function.notes,
        "warnings": list(explanation.build.warnings),
    }
    return {heading: lines for heading, lines in found.items() if lines}


def contents(buffer: Buffer) -> str:
    return f"{f'{buffer.stages} x ' if buffer.stages > 1 else ''}{Type(buffer.dtype, buffer.shape)}"


def _row(use: BufferUse) -> list[str]:
    return [use.buffer.name, contents(use.buffer), f"{use.buffer.bytes} bytes", use.purpose]


def _conversions(explanation: Explanation) -> list[str]:
    lines = [
        f"{explanation.where(use.buffer.span)}: {contents(use.buffer)} through shared memory"
        + (", on every iteration" if use.in_loop else "")
        for use in explanation.buffers
        if use.converts
    ]
    lines += [f"{len(explanation.permutes)} within lanes, which move no data"] if explanation.permutes else []
    return list(dict.fromkeys(lines)) or ["none"]


def _cycles(explanation: Explanation) -> dict[str, list[str]]:
    cycles = explanation.cycles
    if isinstance(cycles, Estimate):
        return {"limit": _limits(explanation, cycles)}
    if isinstance(cycles, Error):
        place = f" ({explanation.where(cycles.span)})" if cycles.span else ""
        remedy = "give arguments that it can run with --shape and --input, or in Python a plan"
        return {"limit": [f"not modelled: {cycles.message.splitlines()[0]}{place}", remedy]}
    timing, stalls = cycles.timing, cycles.timing.stalls
    busy = {_PARTS.get(part, part): share for part, share in timing.busy.items()}
    sizes = ", ".join(f"{name}={size}" for name, size in cycles.sizes.items())
    launch = _counted(cycles.workgroups, "workgroup") + f", with {sizes}" * bool(sizes)
    worst = sorted(cycles.stalls_by_line.items(), key=lambda item: -item[1].total())[:_MOST_LINES]
    worst = [(span, own) for span, own in worst if own.total() >= _LEAST_SHARE * stalls.total()]
    return {
        "launch": [f"{launch}{', made up' * cycles.is_made_up}"],
        "limit": [
            f"busiest: {max(busy, key=busy.__getitem__)}; a full {explanation.target.processor.name} ends a workgroup "
            f"every {timing.work / cycles.workgroups:,.0f} modelled cycles",
            *_bars({f"  {part}": share for part, share in busy.items()}),
        ],
        "stalls": _bars({str(cause): count / stalls.total() for cause, count in stalls.most_common()}),
        "stalled at": _table([_stalled_at(explanation, span, own, stalls.total()) for span, own in worst]),
    }


def _stalled_at(explanation: Explanation, span: Span | None, stalls: Counter[Stall], total: int) -> list[str]:
    text = textwrap.shorten(span.text, _SOURCE_COLUMNS, placeholder=" ...") if span else ""
    return [explanation.where(span), f"{stalls.total() / total:>4.0%}", stalls.most_common(1)[0][0], text]


def _bars(shares: dict[str, float]) -> list[str]:
    shown = {name: share for name, share in shares.items() if share >= _LEAST_SHARE}
    return _table([[name, f"{share:>4.0%}", "#" * round(_BAR_COLUMNS * share)] for name, share in shown.items()])


def _limits(explanation: Explanation, estimate: Estimate) -> list[str]:
    lines = []
    for region in explanation.regions[:_MOST_REGIONS]:
        cycles = (work := estimate.work(region)).cycles
        rows = [
            [f"  {name}", f"{cycles[unit]:>6}", "#" * round(_BAR_COLUMNS * cycles[unit] / max(cycles.values()))]
            for unit, name in {**UNITS, "global": "cache"}.items()
            if cycles[unit]
        ]
        lines += [f"in {region.title}: {estimate.verdict(work)}", *_table(rows)]
    if explanation.occupancy.waves_per_simd == 1:
        lines.append("with one wave a SIMD, the units mostly alternate, so their cycles add up")
    if explanation.build.resources.spilled_bytes:
        lines.append("the spills come on top: use smaller tiles, or more waves")
    return [*lines, f"These are modelled cycles at an {explanation.target.rates.card}'s peak rates, not measurements."]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
