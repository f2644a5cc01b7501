"""The nominal rates of one multiprocessor of each GPU. The caches' are round figures. No pass reads these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

LATENCY_CYCLES = 600  # of a load from global memory: a round figure, for drawing the timeline


@dataclass(frozen=True)
class Processor:
    """Each rate is for one cycle."""

    name: str
    card: str  # whose memory bandwidth is assumed
    multiply_adds: Mapping[int, int]  # by the operands' size in bytes
    vector_lanes: int
    special_lanes: int  # exponentials, reciprocals and the like
    shared_rate: int  # bytes
    cache_rate: int  # bytes
    memory_rate: float  # bytes: the card's GB/s, over its multiprocessors and its GHz


_CU, _WGP, _SM = "compute unit", "workgroup processor", "multiprocessor"
PROCESSORS = {
    "gfx90a": Processor(_CU, "MI250X", {2: 512, 4: 128}, 64, 16, 128, 32, 3200 / 220 / 1.7),
    "gfx942": Processor(_CU, "MI300X", {1: 2048, 2: 1024, 4: 128}, 64, 16, 128, 32, 5300 / 304 / 2.1),
    "gfx950": Processor(_CU, "MI355X", {1: 2048, 2: 2048, 4: 128}, 64, 32, 256, 64, 8000 / 256 / 2.4),
    "gfx1100": Processor(_WGP, "RX 7900 XTX", {2: 512, 4: 128}, 128, 32, 256, 64, 960 / 48 / 2.5),
    "gfx1201": Processor(_WGP, "RX 9070 XT", {1: 2048, 2: 1024, 4: 128}, 128, 32, 256, 64, 640 / 32 / 2.97),
    "sm_90": Processor(_SM, "H100 SXM", {1: 4096, 2: 2048, 4: 128}, 128, 16, 128, 64, 3350 / 132 / 1.83),
}
