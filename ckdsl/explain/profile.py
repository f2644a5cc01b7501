"""Runs an AMD kernel in the emulator, to learn from the cycle model where its cycles go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from ckdsl.backends import emulator
from ckdsl.backends.ck.line_table import source_lines
from ckdsl.backends.emulator import Stall, Timing
from ckdsl.backends.emulator.timing.chips import chip_of
from ckdsl.builds.build import Build
from ckdsl.errors import ArgumentError, Span
from ckdsl.explain.example import arguments_for
from ckdsl.ir.host import Number
from ckdsl.runtime.binding import Launch
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel
from ckdsl.tuning.copies import emulated


@dataclass(frozen=True)
class Profile:
    timing: Timing
    slot: int  # the cycles that an issue takes
    workgroups: int
    sizes: Mapping[str, Number]
    is_made_up: bool
    spans: Mapping[int, Span | None]  # of each instruction that ran, by its address; one span stands for a whole line

    @cached_property
    def stalls_by_line(self) -> dict[Span | None, Counter[Stall]]:
        found: dict[Span | None, Counter[Stall]] = {}
        for address, stalls in self.timing.stalls_by_address.items():
            found.setdefault(self.spans[address], Counter()).update(stalls)
        return found


def profile(kernel: Kernel, call: PlannedCall | None) -> Profile:
    """Raises the `Error` of a launch that cannot be made up, or that fails."""
    run = emulated(call or kernel.plan(**arguments_for(kernel)))
    planned = [item for item in run.check().work if isinstance(item, Launch) and item.programs]
    with emulator.watch(check=False, timing=True) as launches:
        run.run()
    for bound, launch in zip(planned, launches, strict=True):
        if launch.code.binary == kernel.binary and (timing := launch.report.timing):
            sizes = {name: bound.numbers[name] for name in bound.specialization.signature.sizes}
            workgroups, spans = launch.report.waves // launch.waves, _spans(kernel.build, launch.report.executed)
            return Profile(timing, chip_of(kernel.arch).slot, workgroups, sizes, call is None, spans)
    raise ArgumentError("the call launches no program of this build")


def _spans(build: Build, addresses: Collection[int]) -> dict[int, Span | None]:
    """An instruction that LLVM gives no line, such as a wait, is counted with the next one that has one."""
    found, lines, following = source_lines(build, sorted(addresses, reverse=True)), dict[object, Span](), None
    for address, span in found.items():
        found[address] = following = lines.setdefault((span.path, span.line), span) if span else following
    return found
