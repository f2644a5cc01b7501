"""Data-parallel primitives: modifiers with which an ALU instruction takes its first source from another lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.syntax import Operand
from ckdsl.backends.emulator.core.waves import Waves
from ckdsl.backends.emulator.isa.operands import Reader, Writer
from ckdsl.backends.emulator.isa.statement import Statement

_NO_LANE = -1

# From each lane's number and the modifier's value, the lane that it reads. A row is 16 lanes.
_PATTERNS: dict[str, Callable[[Array, Any], Any]] = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "dpp8": lambda lane, order: lane & ~7 | np.array(order)[lane & 7],
    "row_shl": lambda lane, n: np.where(lane % 16 + n < 16, lane + n, _NO_LANE),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n, lane - n, _NO_LANE),
    "row_ror": lambda lane, n: lane & ~15 | (lane - n) & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, mask: lane ^ mask,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_bcast": lambda lane, last: np.where(lane > last, (lane & ~last) - 1, _NO_LANE),
    "wave_shl": lambda lane, _: np.where(lane < 63, lane + 1, _NO_LANE),
    "wave_shr": lambda lane, _: np.where(lane > 0, lane - 1, _NO_LANE),
    "wave_rol": lambda lane, _: (lane + 1) & 63,
    "wave_ror": lambda lane, _: (lane - 1) & 63,
}


class Dpp:
    @staticmethod
    def of(statement: Statement) -> Dpp | None:
        if not statement.mnemonic.endswith("_dpp"):
            return None
        return next((Dpp(statement, pattern) for pattern in _PATTERNS if statement.flag(pattern)), None)

    def __init__(self, statement: Statement, pattern: str) -> None:
        lane = np.arange(statement.target.lanes)
        text = statement.modifier(pattern)
        value = statement.numbers(pattern) if pattern in ("quad_perm", "dpp8") else int(text or "0", 0)
        self._source: Array = _PATTERNS[pattern](lane, value)
        rows, banks = statement.number("row_mask", 15), statement.number("bank_mask", 15)
        self._enabled = (rows >> lane // 16 & banks >> lane // 4 % 4 & 1).astype(np.bool_)
        # Without this, a lane that has no source keeps its old value.
        self._reads_zero = statement.flag("bound_ctrl") or pattern == "dpp8"
        self._reads_idle_lanes = bool(statement.number("fi"))

    def shuffle(self, read: Reader) -> Reader:
        return lambda waves: np.broadcast_to(read(waves), waves.shape)[:, self._source] * self._has_source(waves)

    def restrict(self, statement: Statement, commit: Writer, destination: Operand) -> Writer:
        statement.keeps(destination)

        def commit_where_enabled(waves: Waves, value: Any) -> None:
            enabled = self._enabled if self._reads_zero else self._enabled & self._has_source(waves)
            waves.active = np.broadcast_to(enabled, waves.shape) if waves.active is None else waves.active & enabled
            commit(waves, value)
            waves.refresh_active()

        return commit_where_enabled

    def _has_source(self, waves: Waves) -> Array:
        exists: Array = self._source != _NO_LANE
        return exists if waves.active is None or self._reads_idle_lanes else exists & waves.active[:, self._source]
