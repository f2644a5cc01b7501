"""Conversion between element types, which numpy does not define the way the language does."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ckdsl.ir.types import BOOL, Data, DType


def cast(x: Data, to: DType) -> Data:
    """Rounds to nearest even. From a float to fp8 or to an integer it saturates; between integers it wraps."""
    x = np.asarray(x)
    if to is BOOL:
        return np.asarray(x != 0)
    if to.is_integer and x.dtype.kind == "f":
        limits = np.iinfo(to.numpy)
        rounded = np.rint(np.nan_to_num(x.astype(np.float64), nan=0.0))
        too_big = rounded >= float(limits.max)
        inside = np.where(too_big, 0, np.maximum(rounded, limits.min)).astype(to.numpy)
        return np.where(too_big, to.numpy.type(limits.max), inside)
    if to.is_fp8:
        largest = float(ml_dtypes.finfo(to.numpy).max)  # type: ignore[no-untyped-call]
        x = np.clip(x, -largest, largest)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(x).astype(to.numpy)
