"""Matrix multiplication."""

from __future__ import annotations

from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import F16, FROM_NUMPY
from ckdsl.library.sources import library_file
from ckdsl.runtime.arrays import current_stream, describe


def gemm(
    a: Any, b: Any, out_dtype: Any = None, arch: str | None = None, *, out: Any = None, device: str = "auto"
) -> Any:
    """a @ b, summed in f32, over arrays of any strides. The result has the type of `a`, or f16 if that is an fp8."""
    constants = {} if out is not None and out_dtype is None else {"OUT": out_dtype or _result_type(a)}
    return library_file("gemm")["gemm"](a, b, c=out, arch=arch, device=device, **constants)


def _result_type(a: Any) -> object:
    dtype = FROM_NUMPY.get(describe(a, current_stream(a)).dtype)
    if dtype is None or not dtype.is_float:
        raise ArgumentError(f"gemm multiplies floats of up to 32 bits, not {a.dtype}")
    return F16 if dtype.size == 1 else dtype
