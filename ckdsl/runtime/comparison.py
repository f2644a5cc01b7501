"""Whether a device's result agrees with the interpreter's."""

from __future__ import annotations

import numpy as np

from ckdsl.ir.nodes import Function
from ckdsl.ir.types import FROM_NUMPY, Data

# Bounds on the relative RMS error. Rounding to the type gives a third to a half of each narrow one.
BOUNDS = {"f32": 1e-4, "f16": 1e-3, "bf16": 1e-2, "e4m3": 6e-2, "e4m3fnuz": 6e-2, "e5m2": 0.12, "e5m2fnuz": 0.12}
BOUNDS |= {"tf32": 1e-3, "e2m1": 0.25}


def bound_of(function: Function) -> float:
    """The bound of the narrowest float that the kernel rounds to: two right results may round differently."""
    casts = [op.result.dtype.name for op in function.body.walk() if op.code == "cast"]
    return max(BOUNDS.get(name, 0.0) for name in ["f32", *casts])


def compare(got: Data, expected: Data, bound: float) -> tuple[bool, str]:
    """Whether the arrays agree, and a phrase that says how well."""
    if not FROM_NUMPY[expected.dtype].is_float:
        wrong = np.count_nonzero(got != expected)
        return not wrong, f"{wrong} of {expected.size} elements differ" if wrong else "equal"
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(expected)
    if wrong := np.count_nonzero(~finite & (got != expected) & ~(np.isnan(got) & np.isnan(expected))):
        return False, f"{wrong} of {expected.size} elements are NaN or infinite on one side only"
    difference, size = np.linalg.norm(got[finite] - expected[finite]), np.linalg.norm(expected[finite])
    error = float(difference / size) if size else float("inf") if difference else 0.0
    return error <= bound, f"relative RMS error {error:.2e} (bound {bound:g})"
