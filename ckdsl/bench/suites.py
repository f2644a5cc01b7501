"""The cases of each suite."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Iterable, Sequence

from ckdsl.bench.attention import Shape, backward, decode, forward, fp8_forward
from ckdsl.bench.case import Case
from ckdsl.bench.launches import CALLS, launch
from ckdsl.bench.products import product
from ckdsl.bench.variants import KINDS, variant
from ckdsl.errors import ArgumentError, one_of

# Every shape has about as many tokens, and as many channels in all its heads.
TOKENS, CHANNELS = 16384, 2048
RAGGED = 3001
_BOTH = (False, True)


def _shape(length: int, size: int, is_causal: bool, is_bshd: bool = False) -> Shape:
    return Shape(TOKENS // length, CHANNELS // size, length, size, is_causal, is_bshd)


def _shapes(sizes: Iterable[int]) -> list[Shape]:
    lengths = [(1024, False), (4096, False), (16384, False), (RAGGED, True)]
    return [_shape(s, d, causal, bshd) for d in sizes for s, bshd in lengths for causal in _BOTH]


_SKINNY = [
    (*others[:axis], side, *others[axis:])
    for axis, others, side in itertools.product(range(3), [(1000, 333), (1024, 4096), (8192, 8192)], (1, 7, 16))
]
_DECODES = [(1, 32768, False), (16, 8192, False), (128, 2048, False), (24, RAGGED, True)]

SUITES: dict[str, Sequence[Case]] = {
    "forward": [forward(shape) for shape in _shapes([64, 128, 256])],
    "variants": [
        variant(kind, shape)
        for kind in KINDS
        for shape in (_shape(4096, 128, kind != "softcap"), _shape(RAGGED, 64, True, True))
    ],
    "decode": [decode(Shape(b, 8, s, 128, is_bshd=bshd), 32, page) for page in (None, 16) for b, s, bshd in _DECODES],
    "backward": [backward(shape) for shape in _shapes([64, 128])],
    "fp8": [
        *(fp8_forward(_shape(16384, 128, causal), by_columns) for by_columns in _BOTH for causal in _BOTH),
        fp8_forward(_shape(16001, 128, True, True)),
    ],
    "gemm": [product(side, side, side, is_fp8=is_fp8) for is_fp8 in _BOTH for side in (4096, 8192)],
    "skinny": [product(*sizes, is_fp8=is_fp8) for is_fp8 in _BOTH for sizes in _SKINNY],
    "host": [launch(name) for name in CALLS],
}


def select(suites: Sequence[str], patterns: Sequence[str]) -> dict[str, Case]:
    """The cases of these suites whose full names, `suite/case`, hold one of the glob patterns. Empty means all."""
    chosen = [one_of("suite", suite, SUITES) for suite in suites or SUITES]
    cases = {f"{suite}/{case.name}": case for suite in chosen for case in SUITES[suite]}
    matches = {pattern: fnmatch.filter(cases, f"*{pattern}*") for pattern in patterns or ["*"]}
    for pattern, names in matches.items():
        if not names:
            raise ArgumentError(f"no case matches '{pattern}'; --list names them")
    return {name: case for name, case in cases.items() if any(name in names for names in matches.values())}
