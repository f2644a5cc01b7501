"""The facts about each GPU that the passes need."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ckdsl.ir.matrix import Instruction, fma, mfma, wgmma, wmma_gfx11, wmma_gfx12
from ckdsl.ir.types import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, round_up

KIB = 1024
SIMDS = 4  # in a multiprocessor, on every target


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["amd", "nvidia"]
    lanes: int
    shared_bytes: int  # the most that one workgroup's buffers may take
    banks: int
    instructions: tuple[Instruction, ...]
    direct_bytes: int = 0  # what each lane can load from global straight into shared memory
    has_tma: bool = False
    transposing_reads: bool = False  # of 16-bit elements, from shared memory to registers
    # The order in which the banks serve fours of lanes that read 16 bytes each.
    wide_read_order: tuple[int, ...] = tuple(range(8))
    packed_f32: bool = False  # one instruction adds or multiplies two
    vector_atomics: bool = False  # of f32
    shortest_store: int = 16  # bytes: a wave's stores in shorter runs are better transposed in shared memory first
    orders_grid: bool = False  # whether its longest programs start first unasked; only where that was timed
    chiplets: int = 1  # each with a cache of its own
    max_waves: int = 16
    # Waves that should share one multiprocessor's shared memory, so that some can run while others wait.
    resident_waves: int = 8

    def room(self, registers: int, shared_bytes: int, waves: int) -> dict[str, int]:
        """For how many workgroups one multiprocessor has room, by each resource. RDNA's has twice a workgroup's LDS."""
        file, granule, slots, shared = (512, 8, 8, 1) if self.lanes == 64 else (1536, 24, 16, 2)
        capacity, most = shared * self.shared_bytes, slots * SIMDS // waves
        if self.vendor == "nvidia":  # the driver keeps 1 KiB beside each workgroup's
            file, granule, most = 512, 8, min(most, 32)
            capacity, shared_bytes = 228 * KIB, round_up(shared_bytes, 128) + KIB
        by_registers = file // round_up(max(registers, 1), granule) * SIMDS // waves
        return {"registers": by_registers, "shared memory": capacity // max(shared_bytes, 1), "wave slots": most}

    def resident(self, registers: int, shared_bytes: int, waves: int) -> int:
        return min(self.room(registers, shared_bytes, waves).values())


_HALVES = (F16, BF16)
_CDNA2 = (*(mfma(t, m, 256 // m, 256) for t in _HALVES for m in (32, 16)), mfma(F32, 16, 4, 32))
_CDNA3 = (*_CDNA2, *(mfma(t, m, 512 // m, 512) for t in (E4M3FNUZ, E5M2FNUZ) for m in (32, 16)))
_CDNA4 = (
    *(mfma(t, m, 512 // m, 512) for t in (*_HALVES, E4M3, E5M2) for m in (32, 16)),
    *(mfma(t, 16, 16, 256) for t in _HALVES),  # for a contraction that would be half padding
    mfma(F32, 16, 4, 32),
)
_RDNA3 = (*map(wmma_gfx11, _HALVES), fma(32))
_RDNA4 = (*map(wmma_gfx12, (*_HALVES, E4M3, E5M2)), fma(32))
# An fp8 product needs registers beside its sum's, so it is no wider than 128.
_HOPPER = (*(wgmma(t, n) for t in (*_HALVES, E4M3, E5M2) for n in range(16, 128 * t.size + 1, 16)), fma(32))

_GFX90A = Target(
    "gfx90a", "amd", 64, 64 * KIB, 32, _CDNA2, 4, packed_f32=True, wide_read_order=(0, 5, 1, 4, 2, 7, 3, 6)
)
_GFX1100 = Target("gfx1100", "amd", 32, 64 * KIB, 32, _RDNA3, max_waves=32)

TARGETS = {
    target.name: target
    for target in (
        _GFX90A,
        replace(_GFX90A, name="gfx942", instructions=_CDNA3, chiplets=8),
        replace(
            _GFX90A,
            name="gfx950",
            instructions=_CDNA4,
            shared_bytes=160 * KIB,
            banks=64,
            direct_bytes=16,
            transposing_reads=True,
            packed_f32=False,  # it has the instructions, and one of them may drop a lane
            chiplets=8,
            wide_read_order=(0, 3, 5, 6, 1, 2, 4, 7),
        ),
        _GFX1100,
        replace(_GFX1100, name="gfx1201", instructions=_RDNA4),
        # Of Hopper's 227 KiB, one holds the barriers that TMA signals.
        Target(
            "sm_90",
            "nvidia",
            32,
            226 * KIB,
            32,
            _HOPPER,
            16,
            has_tma=True,
            vector_atomics=True,
            shortest_store=32,
            orders_grid=True,
            max_waves=32,
        ),
    )
}
