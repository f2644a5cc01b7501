"""Brings the caller's numpy arrays into the library's types and layouts, and results back into the caller's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import DTYPES, FROM_NUMPY, cdiv
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.quantization import native_fp8

BHSD = "BHSD"


def element_type(name: str, arch: str, examples: Sequence[object] = ()) -> np.dtype:
    """For fp8, the family that an example already has, which no cast could keep whole, or else the target's own."""
    if name not in ("e4m3", "e5m2"):
        return DTYPES[name].numpy
    ocp, fnuz = DTYPES[name].numpy, DTYPES[f"{name}fnuz"].numpy
    given = [x.dtype for x in examples if isinstance(x, np.ndarray) and x.dtype in (ocp, fnuz)]
    return given[0] if given else native_fp8(name, arch).numpy


def cast(name: str, given: object, dtype: np.dtype[Any] | type[np.generic]) -> np.ndarray:
    """A C-order copy, rounded to nearest. As in a kernel, fp8 saturates."""
    array, dtype = _numbers(name, given), np.dtype(dtype)
    if array.dtype.kind == "u" and array.itemsize == dtype.itemsize < 4:
        raise ArgumentError(
            f"'{name}' is {array.dtype}, which does not say what its bits mean; "
            f"pass floats, or a view such as {name}.view(ml_dtypes.{dtype.name if dtype != np.float16 else 'bfloat16'})"
        )
    if dtype.itemsize == 1 and array.dtype != dtype:
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        array = np.clip(array.astype(np.float32), -largest, largest)
    with np.errstate(over="ignore"):  # a mask's -1e9 is as good as -inf
        return array.astype(dtype, order="C")


def indices(name: str, given: object) -> np.ndarray:
    array = _numbers(name, given)
    if array.dtype.kind not in "iu" or (array.astype(np.int32) != array).any():
        raise ArgumentError(f"'{name}' must hold integers that fit in 32 bits")
    return array.astype(np.int32, order="C")


def lengths(name: str, given: object, batch: int) -> np.ndarray:
    """From lengths, or from their prefix sums."""
    array = indices(name, given)
    if array.shape not in ((batch,), (batch + 1,)):
        raise ArgumentError(f"'{name}' must hold {batch} lengths or their prefix sums, but its shape is {array.shape}")
    return array if len(array) == batch else np.diff(array)


def prefix_sums(counts: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(counts, dtype=np.int32, include_initial=True)


def widened(array: np.ndarray) -> np.ndarray:
    """In a type that plain numpy has."""
    return np.ascontiguousarray(array, None if array.dtype == np.float16 else np.float32)


def _numbers(name: str, given: object) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as cause:
        raise ArgumentError(f"'{name}' is not a numpy array: {cause}") from None
    if array.dtype.kind not in "iuf" and not (array.dtype in FROM_NUMPY and FROM_NUMPY[array.dtype].is_float):
        raise ArgumentError(f"'{name}' must hold real numbers, not {array.dtype}")
    return array


@dataclass(frozen=True)
class Tensor:
    """A view as [entries, heads, tokens, size] of an array of the caller's. A packed array is one entry."""

    view: np.ndarray
    axes: str  # the caller's

    @staticmethod
    def of(name: str, array: np.ndarray, shape: Sequence[int | None], layouts: Sequence[str]) -> Tensor:
        """Reads the array by the first of `layouts` that gives it this shape, where None is any extent."""
        sizes = dict(zip(BHSD, shape, strict=True))
        for axes in layouts:
            wanted = [sizes[axis] for axis in axes]
            if array.ndim == len(axes) and all(want in (None, n) for want, n in zip(wanted, array.shape, strict=True)):
                return Tensor(np.einsum(f"{axes}->{BHSD[-len(axes) :]}", array)[(None,) * (4 - len(axes))], axes)
        expected = ", ".join("tokens" if sizes[axis] is None else str(sizes[axis]) for axis in layouts[0])
        raise ArgumentError(f"'{name}' has the shape {array.shape}, and this problem needs ({expected})")

    @property
    def is_packed(self) -> bool:
        return len(self.axes) == 3

    @property
    def packed(self) -> np.ndarray:
        """As [total, heads, size]."""
        entries, heads, tokens, size = self.view.shape
        return self.view.swapaxes(1, 2).reshape(entries * tokens, heads, size)

    def alike(self, result: np.ndarray) -> np.ndarray:
        """A result that has this tensor's tokens, packed or not, in the caller's axes."""
        entries, heads, tokens, _ = self.view.shape
        if result.ndim == 3:
            result = result.reshape(entries, tokens, heads, result.shape[-1]).swapaxes(1, 2)
        axes = BHSD[-len(self.axes) :]
        return widened(np.einsum(f"{axes}->{self.axes}", result[0] if self.is_packed else result))


def pack_rows(array: np.ndarray) -> np.ndarray:
    """[entries, heads, tokens, ...] as [heads, total, ...]."""
    entries, heads, tokens, *rest = array.shape
    return np.ascontiguousarray(array.swapaxes(0, 1)).reshape(heads, entries * tokens, *rest)


def unpack_rows(array: np.ndarray, entries: int, tokens: int) -> np.ndarray:
    return np.ascontiguousarray(array.reshape(len(array), entries, tokens, *array.shape[2:]).swapaxes(0, 1))


def to_pages(dense: np.ndarray, page: int) -> np.ndarray:
    """[B, Hk, S, D] as a linear pool, in which each sequence has the same number of pages, in order."""
    batch, heads, tokens, size = dense.shape
    pool = np.zeros((batch, cdiv(tokens, page) * page, heads, size), dense.dtype)
    pool[:, :tokens] = dense.swapaxes(1, 2)
    return pool.reshape(batch * cdiv(tokens, page), page, heads, size)


def from_pages(pool: np.ndarray, batch: int, tokens: int) -> np.ndarray:
    page, heads, size = pool.shape[1:]
    return pool.reshape(batch, cdiv(tokens, page) * page, heads, size)[:, :tokens].swapaxes(1, 2)


def page_table(batch: int, tokens: int, page: int) -> np.ndarray:
    """The vLLM table of `to_pages`."""
    return np.arange(batch * cdiv(tokens, page), dtype=np.int32).reshape(batch, cdiv(tokens, page))


def vectorized(k_pool: np.ndarray, v_pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Linear pools in the vectorized layout, if their pages and keys are whole numbers of vectors."""
    (pages, page, heads, size), x = k_pool.shape, VECTOR_BYTES // k_pool.itemsize
    if page % x or size % x:
        return k_pool, v_pool
    k = k_pool.reshape(pages, page, heads, size // x, x).transpose(0, 2, 3, 1, 4)
    v = v_pool.reshape(pages, page // x, x, heads, v_pool.shape[3]).transpose(0, 3, 1, 4, 2)
    return k.copy(), v.copy()
