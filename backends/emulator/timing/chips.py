"""Reads each chip's parameters from chips.toml. Times are in shader cycles, and rates in bytes a cycle."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

EVIDENCE = ("documented", "measured", "guessed")


@dataclass(frozen=True, eq=False)
class Chip:
    # Issue.
    slot: int  # a wave issues at most once in so many cycles, and so does each of a SIMD's units
    taken_branch: int
    misaligned_fetch: int  # the delay of an instruction that crosses a 32-byte boundary
    barrier: int  # from the last wave's arrival
    dispatch: int  # from a workgroup's end to its successor's first instruction

    # The vector and matrix units.
    vector: int
    transcendental: int
    slow: Mapping[str, int]  # the cycles of other instructions, by a pattern
    vector_latency: int
    to_scalar_latency: int  # until a scalar instruction or a branch can use a vector one's result
    multiply_adds: Mapping[str, int]  # of a SIMD in a cycle, by the operands' size in bytes
    matrix_closed: int  # how long a matrix instruction holds the vector unit
    barred: str  # the pattern of the vector instructions that cannot run under a matrix one
    barred_gap: int  # and how long after its end they start

    # The LDS.
    lds_port: int  # the rate of a pair of SIMDs, each way
    lds_arrays: int  # sets of banks that work side by side
    lds_latency: int
    lds_queue: int  # instructions, for a pair of SIMDs

    # Global memory.
    memory_queue: int  # instructions that wait for the L1
    l1_bytes: int  # which also bounds the bytes in flight
    l1_latency: int
    scalar_latency: int  # of a hit in the scalar cache
    memory_latency: int  # of a miss in either, with no queueing
    l2_rate: float  # for each unit, when all are asking
    atomic_rate: float  # likewise
    memory_burst: int  # the bytes that a unit may take beyond its share, after a lull
    memory_efficiency: float  # the share of the card's peak bandwidth that can be had


@cache
def parameters(arch: str) -> dict[str, tuple[Any, str]]:
    """Each parameter's value, and its kind of evidence."""
    table = tomllib.loads(resources.files(__package__).joinpath("chips.toml").read_text(encoding="utf-8"))[arch]
    borrowed = parameters(table["like"]) if "like" in table else {}
    own = {name: (value, kind) for kind in EVIDENCE for name, value in table.get(kind, {}).items()}
    return {name: (value, "guessed") for name, (value, _) in borrowed.items()} | own


@cache
def chip_of(arch: str) -> Chip:
    return Chip(**{name: value for name, (value, _) in parameters(arch).items()})
