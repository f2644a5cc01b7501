"""Instructions that move data between lanes."""

from typing import NamedTuple

import numpy as np
import pytest

from ckdsl.backends.emulator import launch

from .building import ARCHES, hip, lanes_of, poisoned

CDNA, RDNA = ARCHES[:3], ARCHES[3:]
OLD, ZERO = -1, -2  # in place of a lane: the result is the lane's own `y`, or zero


class Move(NamedTuple):
    code: str  # of x, y and the lane l
    source: object  # from the lane and the wave's width, the lane whose x arrives
    arches: tuple = ARCHES


def dpp(control, rows=15, banks=15, zero="false"):
    return f"__builtin_amdgcn_update_dpp(y, x, {control}, {rows}, {banks}, {zero})"


MOVES = {
    "bpermute": Move("__builtin_amdgcn_ds_bpermute(4 * (5 * l + 3), x)", lambda n, w: (5 * n + 3) % w),
    "permute": Move("__builtin_amdgcn_ds_permute(4 * (l + 3), x)", lambda n, w: (n - 3) % w),
    "shuffle_xor": Move("__shfl_xor(x, 16)", lambda n, w: n ^ 16),
    "swizzle_bits": Move("__builtin_amdgcn_ds_swizzle(x, 0x101e | 2 << 5)", lambda n, w: (n & ~1 | 2) ^ 4),
    "swizzle_quads": Move("__builtin_amdgcn_ds_swizzle(x, 0x801b)", lambda n, w: n ^ 3),
    "readlane": Move("__builtin_amdgcn_readlane(x, 21)", lambda n, w: 21),
    "readfirstlane": Move("l > 6 ? __builtin_amdgcn_readfirstlane(x) : y", lambda n, w: 7 if n > 6 else OLD),
    "writelane": Move("write_lane(__builtin_amdgcn_readlane(x, 2), 9, y)", lambda n, w: 2 if n == 9 else OLD),
    "quad_perm": Move(dpp(0b01_00_11_10), lambda n, w: n ^ 2),
    "row_shl": Move(dpp(0x103), lambda n, w: n + 3 if n % 16 < 13 else OLD),
    "row_shr": Move(dpp(0x112, zero="true"), lambda n, w: n - 2 if n % 16 > 1 else ZERO),
    "row_ror": Move(dpp(0x125), lambda n, w: n - 5 if n % 16 > 4 else n + 11),
    "row_mirror": Move(dpp(0x140), lambda n, w: n // 16 * 16 + 15 - n % 16),
    "half_mirror": Move(dpp(0x141), lambda n, w: n // 8 * 8 + 7 - n % 8),
    "masks": Move(dpp(0xB1, rows=0b1010, banks=0b0110), lambda n, w: n ^ 1 if n & 16 and 4 <= n % 16 < 12 else OLD),
    "idle_source": Move(f"l != 4 ? {dpp(0xB1)} : y", lambda n, w: OLD if n in (4, 5) else n ^ 1),
    "fused": Move(f"{dpp(0xB1, zero='true')} + y - opaque(y)", lambda n, w: n ^ 1),
    "wave_shr": Move(dpp(0x138), lambda n, w: n - 1 if n else OLD, CDNA),
    "wave_rol": Move(dpp(0x134), lambda n, w: (n + 1) % 64, CDNA),
    "bcast15": Move(dpp(0x142, rows=0b1010), lambda n, w: n // 16 * 16 - 1 if n & 16 else OLD, CDNA),
    "bcast31": Move(dpp(0x143, rows=0b1100), lambda n, w: 31 if n > 31 else OLD, CDNA),
    "row_share": Move(dpp(0x156), lambda n, w: n // 16 * 16 + 6),
    "row_xmask": Move(dpp(0x169), lambda n, w: n ^ 9, RDNA),
    "dpp8": Move("__builtin_amdgcn_mov_dpp8(x, 007654321)", lambda n, w: n // 8 * 8 + (n + 1) % 8, RDNA),
    "permlane16": Move("__builtin_amdgcn_permlane16(y, x, 0x89abcdef, 0x01234567, 0, 0)", lambda n, w: n ^ 15, RDNA),
    "permlanex16": Move("__builtin_amdgcn_permlanex16(y, x, 0x76543210, 0xfedcba98, 0, 0)", lambda n, w: n ^ 16, RDNA),
    "swap32": Move(
        "__builtin_amdgcn_permlane32_swap(y, x, 0, 0)[0]", lambda n, w: n - 32 if n & 32 else OLD, ("gfx950",)
    ),
    "swap16": Move(
        "__builtin_amdgcn_permlane16_swap(x, y, 0, 0)[1]", lambda n, w: OLD if n & 16 else n + 16, ("gfx950",)
    ),
}

HEAD = """
extern "C" __device__ i32 write_lane(i32, i32, i32) __asm("llvm.amdgcn.writelane.i32");
__device__ i32 opaque(i32 x) { asm volatile("" : "+v"(x)); return x; }
#define MOVE(name, ...) KERNEL name(const i32* xs, const i32* ys, i32* out) { \\
    const i32 x = xs[THREAD], y = ys[THREAD], l = __lane_id(); out[THREAD] = __VA_ARGS__; }
KERNEL vote(const i32* xs, u64* out) { out[THREAD] = xs[THREAD] & 1 ? __ballot(xs[THREAD] > 0) : 0; }
"""


def code_for(arch):
    return hip(
        HEAD + "".join(f"MOVE({name}, {move.code})\n" for name, move in MOVES.items() if arch in move.arches), arch
    )


@pytest.mark.parametrize(("arch", "name"), [(arch, name) for name, move in MOVES.items() for arch in move.arches])
def test_move(arch, name):
    width = lanes_of(arch)
    x, y = np.random.default_rng(0).integers(1, 1 << 30, (2, 128 // width, width), np.int32)
    out = poisoned(x.shape, np.int32)
    launch(code_for(arch), name, (1, 1, 1), (128, 1, 1), [x, y, out])
    source = np.array([MOVES[name].source(lane, width) for lane in range(width)])
    np.testing.assert_array_equal(out, np.select([source == OLD, source == ZERO], [y, 0], x[:, source]))


@pytest.mark.parametrize("arch", ARCHES)
def test_only_active_lanes_vote(arch):
    width = lanes_of(arch)
    x = np.random.default_rng(0).integers(-99, 99, (128 // width, width), np.int32)
    out = poisoned(x.shape, np.uint64)
    launch(code_for(arch), "vote", (1, 1, 1), (128, 1, 1), [x, out])
    odd = x % 2 == 1
    votes = ((odd & (x > 0)).astype(np.uint64) << np.arange(width, dtype=np.uint64)).sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(out, votes * odd)
