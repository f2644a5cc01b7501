"""The conformance kernels, on one target against the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckdsl.ir.types import BF16, Data
from ckdsl.library.sources import library_file

# Ties and near ties in each narrow type, the ends of their ranges, and what lies beyond.
_EDGES = [0.0, 1.005859375, 1.00390625, 1.01171875, 0.5, 1.5, 2.5, 240, 248, 448, 464, 57344, 61440, 65520, 3e9, 3e38]


@dataclass(frozen=True)
class Case:
    arguments: Callable[[np.random.Generator], list[Data]]
    tolerance: float = 0.0  # relative to an element, or to 1 if that is more


def _normal(random: np.random.Generator, *shape: int) -> Data:
    return random.standard_normal(shape, np.float32)


def _whole(random: np.random.Generator, dtype: Any, *shape: int) -> Data:
    return random.integers(-3, 4, shape).astype(dtype)


def _to_round(random: np.random.Generator) -> list[Data]:
    edges = np.array([*_EDGES, np.inf, np.nan], np.float32)
    count = 1024 - 2 * len(edges)
    # Few bits, so that many of them are ties.
    spread = random.integers(-4096, 4096, count) >> random.integers(0, 10, count)
    return [np.concatenate([edges, -edges, np.ldexp(spread, random.integers(-24, 8, count))], dtype=np.float32)]


CASES = {
    "integers": Case(lambda random: list(random.integers(0, 2**64, (2, 256), np.uint64))),
    "floats": Case(lambda random: list(_normal(random, 2, 256)), 2e-6),
    "casts": Case(_to_round),
    "products": Case(lambda random: [_whole(random, np.float32, 64, n) for n in (64, 48)]),
    "nibbles": Case(lambda random: list(random.integers(0, 256, (2, 32, 64), np.uint8))),
    "orders": Case(lambda random: [random.integers(-40, 41, (5, 300), np.int32)]),
    "pipeline": Case(
        lambda random: [
            *(_whole(random, BF16.numpy, *shape) for shape in ((70, 168), (72, 168), (168, 72))),
            random.integers(-2, 72, 70, np.int32),
        ]
    ),
    "movement": Case(
        lambda random: [_normal(random, 3, 24, 59), random.integers(-1, 25, 24, np.int32), _normal(random, 3, 59) > 0],
        1e-5,
    ),
}


def failure(name: str, arch: str, device: str = "auto") -> str | None:
    """How a conformance kernel's results differ from the interpreter's, if they do."""
    case, template = CASES[name], library_file("conformance")[name]

    def results(**options: str) -> dict[str, Data]:
        arguments = case.arguments(np.random.default_rng(0))
        tensors = template.specialize(arch="cpu").function.signature.tensors
        outputs = template(*arguments, **options)
        return dict(zip(tensors, [*arguments, *(outputs if isinstance(outputs, tuple) else [outputs])], strict=True))

    expected = results(arch="cpu")
    for tensor, got in results(arch=arch, device=device).items():
        if got.dtype == np.float32:
            agrees = np.isclose(got, expected[tensor], case.tolerance, case.tolerance, equal_nan=True)
        else:
            agrees = got == expected[tensor]
        if not agrees.all():
            first = tuple(map(int, np.argwhere(~agrees)[0]))
            example = f"{tensor}{list(first)} is {got[first]}, not {expected[tensor][first]}"
            return f"{np.count_nonzero(~agrees)} wrong; {example}"
    return None
