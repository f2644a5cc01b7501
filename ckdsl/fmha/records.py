"""A problem's sizes, and the result of running it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, int, int, int]


@dataclass
class FmhaProblem:
    batch: int = 2
    nhead_q: int = 8
    nhead_k: int = 8
    seqlen_q: int = 128
    seqlen_k: int = 128
    hdim_q: int = 128
    hdim_v: int = 128

    @property
    def scale(self) -> float:
        return float(self.hdim_q**-0.5)

    @property
    def num_ops(self) -> int:
        """Of the forward's two products, whatever a mask hides."""
        return 2 * self.batch * self.nhead_q * self.seqlen_q * self.seqlen_k * (self.hdim_q + self.hdim_v)

    def q_shape(self) -> Shape:
        return self.batch, self.nhead_q, self.seqlen_q, self.hdim_q

    def k_shape(self) -> Shape:
        return self.batch, self.nhead_k, self.seqlen_k, self.hdim_q

    def v_shape(self) -> Shape:
        return self.batch, self.nhead_k, self.seqlen_k, self.hdim_v

    def o_shape(self) -> Shape:
        return self.batch, self.nhead_q, self.seqlen_q, self.hdim_v


@dataclass
class FmhaResult:
    success: bool
    output: Any = None  # O, or (dQ, dK, dV), or the queries after appending
    time_ms: float = 0.0
    tflops: float = 0.0
    error: str = ""
    device: str = ""  # what ran it, and so whose time this is
    lse: np.ndarray | None = None
    randval: np.ndarray | None = None
    dbias: np.ndarray | None = None
    dsink: np.ndarray | None = None
    k_cache: np.ndarray | None = None
    v_cache: np.ndarray | None = None
