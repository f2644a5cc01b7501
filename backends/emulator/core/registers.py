"""How registers are numbered, and sets of them as the bits of an integer."""

from __future__ import annotations

from collections.abc import Iterator

# Scalar registers keep their hardware numbers. SCC and MODE follow, so that they are tracked like the rest.
VCC = 106
TTMP = 108
M0 = 124
EXEC = 126
SCC = 128
MODE = 129
SCALARS = 130

AGPR = 256  # accumulation registers follow the ordinary ones in one vector file
VECTORS = 512

# In a set, scalar n is bit n and vector n is bit SCALARS + n. A set of half registers is two such sets side by side.
WIDTH = SCALARS + VECTORS
EVERY = (1 << WIDTH) - 1
EVERY_SCALAR = (1 << SCALARS) - 1
EVERY_VECTOR = EVERY & ~EVERY_SCALAR
EXEC_SET = 3 << EXEC


def halves(registers: int, half: int | None) -> int:
    """The low (0) or high (1) halves of a set of registers, or both."""
    if half is None:
        return registers | registers << WIDTH
    return registers << (WIDTH * half)


def whole(half_registers: int) -> int:
    return (half_registers | half_registers >> WIDTH) & EVERY


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def vectors_in(registers: int) -> list[int]:
    return list(members(registers >> SCALARS))


def scalars_in(registers: int) -> list[int]:
    return list(members(registers & EVERY_SCALAR))


def first_name(registers: int) -> str:
    number = next(members(registers))
    if number < SCALARS:
        return {VCC: "vcc_lo", VCC + 1: "vcc_hi", M0: "m0"}.get(number, f"s{number}")
    number -= SCALARS
    return f"v{number}" if number < AGPR else f"a{number - AGPR}"
