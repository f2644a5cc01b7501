"""Element types and tile types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Dims = tuple[int | None, ...]  # for each axis of one tile, the axis of another that it lies along
Data = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    numpy: np.dtype[Any]

    @property
    def bits(self) -> int:
        return 4 if self is E2M1 else 8 * self.numpy.itemsize

    @property
    def size(self) -> int:
        """In bytes. A tile of e2m1 has a byte for each element; only tensors pack them."""
        return self.numpy.itemsize

    @property
    def accumulator(self) -> DType:
        """The type in which a `dot` sums its products."""
        return F32 if self.is_float else I32

    @property
    def is_fp8(self) -> bool:
        return self in (E4M3, E4M3FNUZ, E5M2, E5M2FNUZ)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_narrow(self) -> bool:
        """Narrow floats are stored, selected and multiplied by `dot`; all other arithmetic on them goes through f32."""
        return self.is_float and self is not F32

    @property
    def largest(self) -> float:
        """A float type's largest finite value."""
        return float(self._format.max)

    @property
    def precision(self) -> int:
        """The bits of a float's significand."""
        return 11 if self is TF32 else int(self._format.nmant) + 1

    @property
    def cleared(self) -> Any:
        """The number whose bits are all clear. That is zero, in every type but e8m0."""
        return np.zeros((), self.numpy).item()

    def holds(self, other: DType) -> bool:
        """Whether this float type has every value of the other."""
        is_in_range = self._format.maxexp >= other._format.maxexp and self._least <= other._least
        return self.precision >= other.precision and bool(is_in_range)

    @property
    def _least(self) -> float:
        return float(self._format.smallest_subnormal)

    @property
    def _format(self) -> Any:
        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()  # types are compared by identity, so each is pickled as its constant below


BOOL = DType("bool", "bool", np.dtype(np.bool_))
I8 = DType("i8", "signed", np.dtype(np.int8))
I16 = DType("i16", "signed", np.dtype(np.int16))
I32 = DType("i32", "signed", np.dtype(np.int32))
I64 = DType("i64", "signed", np.dtype(np.int64))
U8 = DType("u8", "unsigned", np.dtype(np.uint8))
U16 = DType("u16", "unsigned", np.dtype(np.uint16))
U32 = DType("u32", "unsigned", np.dtype(np.uint32))
U64 = DType("u64", "unsigned", np.dtype(np.uint64))
F32 = DType("f32", "float", np.dtype(np.float32))
TF32 = DType("tf32", "float", np.dtype(np.float32))
F16 = DType("f16", "float", np.dtype(np.float16))
BF16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16))
E4M3 = DType("e4m3", "float", np.dtype(ml_dtypes.float8_e4m3fn))
E4M3FNUZ = DType("e4m3fnuz", "float", np.dtype(ml_dtypes.float8_e4m3fnuz))
E5M2 = DType("e5m2", "float", np.dtype(ml_dtypes.float8_e5m2))
E5M2FNUZ = DType("e5m2fnuz", "float", np.dtype(ml_dtypes.float8_e5m2fnuz))
E2M1 = DType("e2m1", "float", np.dtype(ml_dtypes.float4_e2m1fn))
E8M0 = DType("e8m0", "float", np.dtype(ml_dtypes.float8_e8m0fnu))

_INTEGERS = (I8, I16, I32, I64, U8, U16, U32, U64)
DTYPES = {t.name: t for t in (BOOL, *_INTEGERS, F32, TF32, F16, BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E2M1, E8M0)}
FROM_NUMPY = {t.numpy: t for t in DTYPES.values() if t not in (TF32, E2M1)}  # those that an array can have
UNSIGNED = {t.size: t for t in _INTEGERS if t.kind == "unsigned"}  # by their bytes
SCALE_BLOCK = 32  # neighbours along a contraction that share an e8m0 scale


@dataclass(frozen=True)
class Type:
    """A tile in registers, or a reference to one in another memory space. A scalar has no axes."""

    dtype: DType
    shape: Shape = ()
    space: Literal["registers", "shared"] = "registers"

    @property
    def shared(self) -> bool:
        return self.space == "shared"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        extents = f"[{', '.join(map(str, self.shape))}]" if self.shape else ""
        return f"{'&' if self.shared else ''}{self.dtype}{extents}"


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple
