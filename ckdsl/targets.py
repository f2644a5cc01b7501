"""One record for each GPU. Shared passes ask it for a capability or a cost, and never for its vendor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ckdsl.ir.matrix import Instruction
from ckdsl.ir.ops import Dot
from ckdsl.ir.registers import Digit, Layout
from ckdsl.ir.types import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, I8, TF32, DType, cdiv, round_up

KIB = 1024
SIMDS = 4  # in a multiprocessor, on every target
LATENCY_CYCLES = 600  # of a load from global memory: a round figure


@dataclass(frozen=True)
class Processor:
    """What one multiprocessor holds."""

    name: str
    registers: int  # for one lane of each of a SIMD's waves, together
    granule: int  # a wave takes a multiple of so many
    most_registers: int  # for one lane
    wave_slots: int  # of a SIMD
    shared_bytes: int
    reserved_bytes: int = 0  # of shared memory, which the driver keeps beside each workgroup's
    most_workgroups: int = 64


@dataclass(frozen=True)
class Rates:
    """What one multiprocessor does in a cycle, nominally. The caches' are round figures."""

    card: str  # which the cycle model runs, and a plan assumes where it knows no GPU
    processors: int  # of that card
    multiply_adds: Mapping[int, int]  # by the operands' size in bytes
    vector_lanes: int
    special_lanes: int  # exponentials, reciprocals and the like
    shared_rate: int  # bytes
    cache_rate: int  # bytes
    memory_rate: float  # bytes: the card's GB/s, over its multiprocessors and its GHz
    # Of a full wave's time. Idle multiprocessors leave the rest more power and bandwidth; 1 where that was not timed.
    partial_wave: float = 1.0

    def dot_cycles(self, dot: Dot) -> int:
        (rows, columns), unit = dot.planned.c.extents, dot.planned.instruction
        rate = self.multiply_adds.get(unit.size, self.multiply_adds[2])
        special = {(TF32, TF32): self.multiply_adds[2] // 2, (E2M1, E2M1): 2 * rate}
        return cdiv(rows * columns * dot.depth, special.get((unit.dtypes[0], unit.dtypes[1]), rate))


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    vendor: Literal["amd", "nvidia"]  # for the launcher: whose driver runs it
    architecture: Literal["CDNA", "RDNA", "Hopper"]  # for the library: which of its schedules suit it
    backend: str  # the package with its own passes and its emitter
    lanes: int
    processor: Processor
    rates: Rates
    instructions: tuple[Instruction, ...]
    sibling_of: str | None = None  # the target whose matrix instructions it has, and whose schedules serve it
    max_waves: int = 16
    avoids_spills: bool = False  # a build that spills is made again in a leaner form; see spills.py
    risks_spills: bool = True  # to hide latency, if the registers seem to suffice. A leaner form does not
    chiplets: int = 1  # each with a cache of its own
    features_off: tuple[str, ...] = ()  # what the C++ compiler is not to use

    # Shared memory.
    shared_bytes: int = 64 * KIB  # the most that one workgroup's buffers may take
    # Waves that should share one multiprocessor's shared memory, so that some can run while others wait.
    resident_waves: int = 8
    banks: int = 32
    # The order in which the banks serve fours of lanes that read 16 bytes each.
    wide_read_order: tuple[int, ...] = tuple(range(8))
    transposing_reads: bool = False  # of 16-bit elements, from shared memory to registers

    # Global memory.
    direct_bytes: int = 0  # what each lane can load from global straight into shared memory
    direct_scatters: bool = False  # each lane says where its piece goes; otherwise they lie end to end
    has_tma: bool = False
    checks_bounds: bool = True  # a buffer instruction checks a range at no cost, and adds a short offset
    atomic_bytes: int = 4  # of floats that one lane adds at once
    slow_atomics: bool = False  # so slow that repeating a dot costs less than adding its result with them
    shortest_store: int = 16  # bytes: a wave's stores in shorter runs are better transposed in shared memory first
    transposed_share: float = 1.0  # of a workgroup's shared memory, that this is worth

    # Arithmetic.
    paired: tuple[DType, ...] = (F16,)  # the types that it adds and multiplies two at a time
    packed_f32: bool = False  # it does so for f32 too, but not under a matrix instruction
    rounds_pairs: bool = False  # one instruction rounds two f32 to 16 bits
    flushes_denormals: bool = False  # its matrix unit reads a denormal f16 or bf16 as zero

    # Issue.
    overlaps_vector_work: bool = False  # a SIMD runs vector instructions under a matrix one
    alternates_waves: bool = False  # its dots are too short to hide their own wave's vector work; see ck/priorities.py
    delays_vector_work: bool = False  # to run under its own wave's dots, which holds its operands longer
    joins_branches: bool = True  # a scalar branch costs more than a few scalar instructions
    split_barriers: bool = False  # a wave can arrive at a barrier and not wait
    orders_grid: bool = False  # whether its longest programs start first unasked; only where that was timed

    @property
    def family(self) -> str:
        return self.sibling_of or self.name

    def sibling(
        self, name: str, card: str, processors: int, memory_rate: float, processor: Processor | None = None
    ) -> Target:
        rates = replace(self.rates, card=card, processors=processors, memory_rate=memory_rate)
        return replace(self, name=name, sibling_of=self.name, rates=rates, processor=processor or self.processor)

    @property
    def async_dots(self) -> bool:
        """Whether a dot reads shared memory by itself, and runs on while the wave does other work."""
        return any(unit.reads_shared for unit in self.instructions)

    def multiplies(self, dtype: DType) -> bool:
        return any(unit.dtypes == (dtype, dtype) for unit in self.instructions)

    @property
    def reads_transposed(self) -> bool:
        """Whether a dot can take a 16-bit operand from shared memory whichever of its axes is contiguous."""
        return self.transposing_reads or self.async_dots

    def most_registers(self, waves: int) -> int:
        """What one lane may have, in a workgroup of so many waves."""
        return min(self.processor.registers // cdiv(waves, SIMDS), self.processor.most_registers)

    def room(self, registers: int, shared_bytes: int, waves: int) -> dict[str, int]:
        """For how many workgroups one multiprocessor has room, by each resource."""
        unit = self.processor
        taken = round_up(shared_bytes, 128) + unit.reserved_bytes if unit.reserved_bytes else max(shared_bytes, 1)
        return {
            "registers": unit.registers // round_up(max(registers, 1), unit.granule) * SIMDS // waves,
            "shared memory": unit.shared_bytes // taken,
            "wave slots": min(unit.wave_slots * SIMDS // waves, unit.most_workgroups),
        }

    def resident(self, registers: int, shared_bytes: int, waves: int) -> int:
        return min(self.room(registers, shared_bytes, waves).values())


# The matrix instructions, as the layouts of their operands and their result.


def mfma(dtype: DType, m: int, k: int, rate: int) -> Instruction:
    groups = 64 // m
    a = Layout(2, (), (Digit(m, 0, 1), Digit(groups, 1, k // groups)), (Digit(k // groups, 1, 1),))
    c = Layout(2, (), (Digit(m, 1, 1), Digit(groups, 0, 4)), (Digit(4, 0, 1), Digit(m // 4 // groups, 0, 4 * groups)))
    return Instruction("mfma", (dtype, dtype), a, a.projected((1, 0)), c, rate)


def scaled_mfma(dtypes: tuple[DType, ...], m: int) -> Instruction:
    """A lane holds 32 terms of each operand, which for e2m1 are 16 bytes."""
    a, b = (mfma(dtype, m, 256 * dtype.bits // m, 2048 if dtypes == (E2M1, E2M1) else 1024) for dtype in dtypes)
    return replace(a, dtypes=dtypes, b=b.b, is_scaled=True)


def wmma_gfx11(dtype: DType) -> Instruction:
    """Its result has the even rows in one half of the wave, and the odd ones in the other. The rows of a are dealt to
    the lanes so that each half ends up with runs of 4, which pack into words that can move whole."""
    a = Layout(2, (), (Digit(2, 0, 4), Digit(4, 0, 1), Digit(2, 0, 8), Digit(2)), (Digit(16, 1, 1),))
    b = Layout(2, (), (Digit(16, 1, 1), Digit(2)), (Digit(16, 0, 1),))
    c = Layout(2, (), (Digit(16, 1, 1), Digit(2, 0, 4)), (Digit(4, 0, 1), Digit(2, 0, 8)))
    return Instruction("wmma", (dtype, dtype), a, b, c, 128)


def wmma_gfx12(dtype: DType) -> Instruction:
    a = Layout(2, (), (Digit(16, 0, 1), Digit(2, 1, 8)), (Digit(8, 1, 1),))
    b = c = a.projected((1, 0))
    return Instruction("wmma", (dtype, dtype), a, b, c, 512 // dtype.size)


def wgmma(dtype: DType, n: int) -> Instruction:
    def fragment(run: int, columns: int) -> Layout:
        registers = (Digit(run, 1, 1), Digit(2, 0, 8), Digit(columns // (4 * run), 1, 4 * run))
        return Layout(2, (Digit(4, 0, 16),), (Digit(4, 1, run), Digit(8, 0, 1)), registers)

    k = 32 // dtype.size
    whole = Layout(2, (Digit(4),), (Digit(32),), (Digit(k, 0, 1), Digit(n, 1, 1)))
    return Instruction("wgmma", (dtype, dtype), fragment(4 // dtype.size, k), whole, fragment(2, n), 2048 // dtype.size)


def fma(lanes: int) -> Instruction:
    """One multiply-add in each lane is an outer product."""
    columns, rows = Digit(8, 1, 1), Digit(lanes // 8, 0, 1)
    a, b = Layout(2, (), (Digit(8), rows)), Layout(2, (), (columns, Digit(rows.size)))
    return Instruction("fma", (F32, F32), a, b, Layout(2, (), (columns, rows)), 32)


def of_fp8(formats: tuple[DType, DType], *units: Instruction) -> Iterator[Instruction]:
    """Each instruction for either format of a with either of b."""
    return (replace(unit, dtypes=pair) for pair in itertools.product(formats, repeat=2) for unit in units)


_HALVES, _OCP, _FNUZ = (F16, BF16), (E4M3, E5M2), (E4M3FNUZ, E5M2FNUZ)
_CDNA2 = (*(mfma(t, m, 256 // m, 256) for t in _HALVES for m in (32, 16)), mfma(F32, 16, 4, 32))
_BYTE_MFMAS = tuple(mfma(I8, m, 512 // m, 512) for m in (32, 16))

GFX90A = Target(
    "gfx90a",
    "amd",
    "CDNA",
    "ckdsl.backends.ck",
    64,
    Processor("compute unit", 512, 8, 512, 8, 64 * KIB),
    Rates("MI250X", 110, {2: 512, 4: 128}, 64, 16, 128, 32, 3200 / 220 / 1.7),  # a device is one of its two dies
    (*_CDNA2, *(mfma(I8, m, 256 // m, 256) for m in (32, 16))),
    avoids_spills=True,
    wide_read_order=(0, 5, 1, 4, 2, 7, 3, 6),
    direct_bytes=4,
    shortest_store=64,
    transposed_share=0.5,  # any more would cost a third workgroup its place
    overlaps_vector_work=True,
    delays_vector_work=True,
    packed_f32=True,
    flushes_denormals=True,
)
GFX942 = replace(
    GFX90A,
    name="gfx942",
    rates=Rates("MI300X", 304, {1: 2048, 2: 1024, 4: 128}, 64, 16, 128, 32, 5300 / 304 / 2.1),
    instructions=(
        *_CDNA2,
        *of_fp8(_FNUZ, *_BYTE_MFMAS),
        *_BYTE_MFMAS,
        *(mfma(TF32, m, 128 // m, 128) for m in (32, 16)),
    ),
    chiplets=8,
    slow_atomics=True,
    alternates_waves=True,
    delays_vector_work=False,
    flushes_denormals=False,
    transposed_share=1.0,
)
GFX950 = replace(
    GFX942,
    name="gfx950",
    processor=replace(GFX942.processor, shared_bytes=160 * KIB),
    rates=Rates("MI355X", 256, {1: 4096, 2: 2048, 4: 128}, 64, 32, 256, 64, 8000 / 256 / 2.4),
    instructions=(
        *(mfma(t, m, 512 // m, 512) for t in _HALVES for m in (32, 16)),
        *of_fp8(_OCP, *(mfma(E4M3, m, 2048 // m, 1024) for m in (32, 16))),
        *(mfma(I8, m, 1024 // m, 1024) for m in (32, 16)),
        *(scaled_mfma(pair, m) for pair in itertools.product((*_OCP, E2M1), repeat=2) for m in (32, 16)),
        # At half the rate, for a contraction that would be half padding.
        *(mfma(t, 16, 16, 256) for t in _HALVES),
        *of_fp8(_OCP, *_BYTE_MFMAS),
        mfma(F32, 16, 4, 32),
    ),
    shared_bytes=160 * KIB,
    banks=64,
    wide_read_order=(0, 3, 5, 6, 1, 2, 4, 7),
    transposing_reads=True,
    direct_bytes=16,
    rounds_pairs=True,
    packed_f32=False,  # its v_pk_fma_f32 may drop a lane under some values of op_sel
)
GFX1100 = Target(
    "gfx1100",
    "amd",
    "RDNA",
    "ckdsl.backends.ck",
    32,
    Processor("workgroup processor", 1536, 24, 256, 16, 128 * KIB),
    Rates("RX 7900 XTX", 48, {2: 512, 4: 128}, 128, 32, 256, 64, 960 / 48 / 2.5),
    (*map(wmma_gfx11, (*_HALVES, I8)), fma(32)),
    max_waves=32,
    avoids_spills=True,
    shortest_store=32,
    # With 16-bit registers, which are its default on gfx11, clang 21 packs the high halves of two registers wrongly.
    features_off=("real-true16",),
)
_FEWER_REGISTERS = replace(GFX1100.processor, registers=1024, granule=16)
GFX1101 = GFX1100.sibling("gfx1101", "RX 7800 XT", 30, 624 / 30 / 2.43)
GFX1102 = GFX1100.sibling("gfx1102", "RX 7600", 16, 288 / 16 / 2.66, _FEWER_REGISTERS)
GFX1150 = GFX1100.sibling("gfx1150", "Radeon 890M", 8, 128 / 8 / 2.9, _FEWER_REGISTERS)
GFX1151 = GFX1100.sibling("gfx1151", "Radeon 8060S", 20, 256 / 20 / 2.9)
GFX1201 = replace(
    GFX1100,
    name="gfx1201",
    rates=Rates("RX 9070 XT", 32, {1: 2048, 2: 1024, 4: 128}, 128, 32, 256, 64, 640 / 32 / 2.97),
    instructions=(*map(wmma_gfx12, (*_HALVES, I8)), *of_fp8(_OCP, wmma_gfx12(E4M3)), fma(32)),
    features_off=(),
)
GFX1200 = GFX1201.sibling("gfx1200", "RX 9060 XT", 16, 320 / 16 / 3.13)
SM_90 = Target(
    "sm_90",
    "nvidia",
    "Hopper",
    "ckdsl.backends.cuda",
    32,
    Processor("multiprocessor", 512, 8, 255, 16, 228 * KIB, KIB, most_workgroups=32),
    Rates("H100 SXM", 132, {1: 4096, 2: 2048, 4: 128}, 128, 16, 128, 64, 3350 / 132 / 1.83, partial_wave=0.8),
    (
        *(wgmma(t, n) for t in (*_HALVES, TF32, I8) for n in range(16, 257, 16)),
        # An fp8 product needs registers beside its sum's, so it is no wider than 128.
        *of_fp8(_OCP, *(wgmma(E4M3, n) for n in range(16, 129, 16))),
        fma(32),
    ),
    max_waves=32,
    shared_bytes=226 * KIB,  # of its 227, one holds the mbarriers
    direct_bytes=16,
    direct_scatters=True,
    has_tma=True,
    checks_bounds=False,
    atomic_bytes=16,
    shortest_store=32,
    paired=_HALVES,
    rounds_pairs=True,
    joins_branches=False,
    split_barriers=True,
    orders_grid=True,
)

TARGETS = {
    target.name: target
    for target in (GFX90A, GFX942, GFX950, GFX1100, GFX1101, GFX1102, GFX1150, GFX1151, GFX1200, GFX1201, SM_90)
}


def family_of(arch: str) -> str:
    """The interpreter, which has no record, is a family of its own."""
    return TARGETS[arch].family if arch in TARGETS else arch


def architecture_of(arch: str) -> str | None:
    return TARGETS[arch].architecture if arch in TARGETS else None
