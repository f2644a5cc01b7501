"""What one processor of each GPU holds, and its nominal rates. The caches' are round figures. No pass reads these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckdsl.ir.types import cdiv, round_up
from ckdsl.targets import KIB

SIMDS = 4  # in a processor, on every target
LATENCY_CYCLES = 600  # of a load from global memory: a round figure, for drawing the timeline


@dataclass(frozen=True)
class Processor:
    name: str
    card: str  # whose memory bandwidth is assumed
    registers: int  # for each lane of a SIMD
    register_granule: int
    wave_slots: int  # in a SIMD
    shared_bytes: int
    # For each cycle.
    multiply_adds: Mapping[int, int]  # by the operands' size in bytes
    vector_lanes: int
    special_lanes: int  # exponentials, reciprocals and the like
    shared_rate: int  # bytes
    cache_rate: int  # bytes
    memory_rate: float  # bytes: the card's bandwidth, over its processors and its clock
    reserved_bytes: int = 0  # of shared memory, for each workgroup


_GFX90A = Processor("compute unit", "MI250X", 512, 8, 8, 64 * KIB, {2: 512, 4: 128}, 64, 16, 128, 32, 3200 / 220 / 1.7)
_GFX942 = replace(_GFX90A, card="MI300X", multiply_adds={1: 2048, 2: 1024, 4: 128}, memory_rate=5300 / 304 / 2.1)
_GFX1100 = Processor(
    "workgroup processor", "RX 7900 XTX", 1536, 24, 16, 128 * KIB, {2: 512, 4: 128}, 128, 32, 256, 64, 960 / 48 / 2.5
)

PROCESSORS = {
    "gfx90a": _GFX90A,
    "gfx942": _GFX942,
    "gfx950": replace(
        _GFX942,
        card="MI355X",
        shared_bytes=160 * KIB,
        multiply_adds={1: 2048, 2: 2048, 4: 128},
        special_lanes=32,
        shared_rate=256,
        cache_rate=64,
        memory_rate=8000 / 256 / 2.4,
    ),
    "gfx1100": _GFX1100,
    "gfx1201": replace(
        _GFX1100, card="RX 9070 XT", multiply_adds={1: 2048, 2: 1024, 4: 128}, memory_rate=640 / 32 / 2.97
    ),
    "sm_90": Processor(
        "multiprocessor",
        "H100 SXM",
        registers=512,
        register_granule=8,
        wave_slots=16,
        shared_bytes=228 * KIB,
        multiply_adds={1: 4096, 2: 2048, 4: 128},
        vector_lanes=128,
        special_lanes=16,
        shared_rate=128,
        cache_rate=64,
        memory_rate=3350 / 132 / 1.83,
        reserved_bytes=KIB,
    ),
}
MOST_WORKGROUPS = 32


@dataclass(frozen=True)
class Occupancy:
    workgroups: int  # on one processor at a time
    waves_per_simd: int  # on the fullest one
    limits: tuple[str, ...]  # what leaves no room for one more workgroup


def occupancy(processor: Processor, waves: int, registers: int, shared_bytes: int) -> Occupancy:
    by_registers = processor.registers // round_up(max(registers, 1), processor.register_granule)
    room = {
        "registers": SIMDS * by_registers // waves,
        "shared memory": processor.shared_bytes // max(round_up(shared_bytes, 128) + processor.reserved_bytes, 1),
        "wave slots": min(SIMDS * processor.wave_slots // waves, MOST_WORKGROUPS),
    }
    workgroups = min(room.values())
    limits = tuple(name for name, count in room.items() if count == workgroups)
    return Occupancy(workgroups, cdiv(workgroups * waves, SIMDS), limits)
