"""Prints interleaved operations: the loop of each becomes one `spread` in a call of the prelude's `interleave`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ckdsl.backends.ck.ops import Pace
from ckdsl.backends.ck.tiles import Levels, Tiles
from ckdsl.backends.cxx.expressions import digit, fitted
from ckdsl.backends.cxx.text import Writer, bare
from ckdsl.errors import Span
from ckdsl.ir.types import cdiv


class Spreads:
    def __init__(self, out: Writer, tiles: Tiles) -> None:
        self.out, self.tiles = out, tiles
        self.spreads: list[tuple[Span | None, str, str]] = []  # each with its head and its statements

    @contextmanager
    def gathering(self, pace: Pace | None) -> Iterator[None]:
        """Takes one operation's loops, while its declarations are printed. Those before and after its main one, such
        as a reduction's start and its exchange between lanes, go whole into its first and its last slot."""
        self.tiles.gathered = loops = list[tuple[Levels, str]]()
        yield
        self.tiles.gathered = None
        if not loops:
            return
        assert pace is not None
        main = max(reversed(range(len(loops))), key=lambda n: [(name != "r", end) for name, end, _ in loops[n][0]])
        last = pace.first + pace.slots - 1
        for n, (levels, statements) in enumerate(loops):
            self._add(pace if n == main else Pace(pace.first if n < main else last, 1, ()), levels, statements)

    def _add(self, pace: Pace, levels: Levels, statements: str) -> None:
        counts = [cdiv(end, step) for _, end, step in levels]
        count, variables = math.prod(counts), []
        for level, (name, _, step) in enumerate(levels):
            place = math.prod(counts[level + 1 :])
            variables.append(f"{name} = {bare(digit('n', place, counts[level], count, step))}")
        if registers := pace.registers:
            position = fitted(registers, "n") or f"sequence<{', '.join(map(str, registers))}>::at(n)"
            count, variables = len(registers), [f"r = {bare(position)}"]
        if variables == ["r = n"]:
            parameter = "int r"
        else:
            parameter = "int n" if variables else "int"
            statements = f"const int {', '.join(variables)};\n" * bool(variables) + statements
        numbers = f"{pace.first}, {pace.slots}, {count}" if count > 1 else pace.first
        self.spreads.append((self.out.span, f"spread<{numbers}>([&]({parameter})", statements))

    def print(self) -> None:
        self.out.line("interleave(")
        with self.out.indented():
            for number, (span, head, statements) in enumerate(self.spreads, 1):
                self.out.span = span
                self.out.enclosed(head, statements, "));" if number == len(self.spreads) else "),")
