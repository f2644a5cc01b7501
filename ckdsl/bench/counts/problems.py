"""The problems that every implementation solves, on N(0, 1) data, with their answers in float64."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ckdsl.errors import Error
from ckdsl.fmha.reference import cpu_attention_bwd, cpu_attention_fwd, cpu_attention_fwd_with_intermediates
from ckdsl.ir.types import BF16, E4M3, E4M3FNUZ, F16, Data, DType
from ckdsl.targets import TARGETS

Arrays = dict[str, Data]
# Errors are measured in units of the type's epsilon, against the root mean square of the answer or the element itself.
TOLERANCE = 8
FP8_TOLERANCE = 2  # eight of its epsilons would let zeros pass
DESCALE = 1 / 16  # of every fp8 tensor
_BAND = 512


class Problem(ABC):
    dtype: DType

    @property
    @abstractmethod
    def inputs(self) -> Arrays: ...

    @property
    @abstractmethod
    def answers(self) -> Arrays: ...

    @property
    def is_fp8(self) -> bool:
        return self.dtype.is_fp8

    @property
    def descale(self) -> float:
        """A true value is the stored one times this."""
        return DESCALE if self.is_fp8 else 1.0

    def arrays(self, names: str) -> list[Data]:
        return [self.inputs[name] for name in names.split()]

    def check(self, implementation: str, results: Arrays) -> None:
        """Counts mean nothing if the result is wrong."""
        tolerance = float(np.spacing(self.dtype.numpy.type(1))) * (FP8_TOLERANCE if self.is_fp8 else TOLERANCE)
        for name, answer in self.answers.items():
            rows, whole = np.sqrt(np.mean(answer**2, -1, keepdims=True)), np.sqrt(np.mean(answer**2))
            # A row that cancels to nothing, as causal dQ's first does, has no scale of its own.
            scale = np.maximum(abs(answer), np.where(rows > 1e-12 * whole, rows, whole))
            if not (abs(results[name].astype(np.float64) - answer) <= tolerance * scale).all():
                raise Error(f"{implementation} computes a wrong '{name}'")

    def _normal(self, **shapes: tuple[int, ...]) -> Arrays:
        random = np.random.default_rng(0)
        values = ((name, random.standard_normal(shape) / self.descale) for name, shape in shapes.items())
        return {name: array.astype(self.dtype.numpy) for name, array in values}

    def _wide(self, names: str) -> list[Data]:
        return [array.astype(np.float64) for array in self.arrays(names)]


def poisoned(shape: tuple[int, ...], dtype: Any) -> Data:
    return np.full(shape, np.nan, dtype)


def native_fp8(arch: str) -> DType | None:
    """The kind of e4m3 that the target multiplies."""
    return next(filter(TARGETS[arch].multiplies, (E4M3, E4M3FNUZ)), None)


def _in_pages(arrays: Arrays, page: int) -> Arrays:
    """K and V as shuffled pools, [pages, page, KV heads, size], with their table and lengths."""
    batch, heads, length, size = arrays["k"].shape
    pages = np.random.default_rng(1).permutation(batch * length // page)
    in_order = {name: arrays[name].swapaxes(1, 2).reshape(-1, page, heads, size) for name in "kv"}
    pools = {f"{name}_pool": np.ascontiguousarray(array[np.argsort(pages)]) for name, array in in_order.items()}
    return pools | {"table": pages.astype(np.int32).reshape(batch, -1), "lengths": np.full(batch, length, np.int32)}


@dataclass(frozen=True)
class Attention(Problem):
    """One sequence that attends to itself. Tensors are [1, heads, length, size]."""

    dtype: DType = F16
    size: int = 128
    causal: bool = False
    heads: int = 4
    length: int = 1024
    kv_heads: int | None = None  # by default, as many as `heads`

    @property
    def group(self) -> int:
        return self.heads // (self.kv_heads or self.heads)

    @property
    def scale(self) -> float:
        return float(self.size**-0.5)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        heads = {"q": self.heads, **dict.fromkeys("kv", self.kv_heads or self.heads)}
        return {name: (1, count, self.length, self.size) for name, count in heads.items()}

    def _attend(self, given: Arrays) -> tuple[Data, Data]:
        """O and the log-sum-exp, a band of rows at a time: a long sequence's scores would fill the memory."""
        q, k, v = (given[name][0].astype(np.float64) * self.descale for name in "qkv")
        o, lse, places = np.empty(q.shape), np.empty(q.shape[:2]), np.arange(self.length)
        for head, first in itertools.product(range(self.heads), range(0, self.length, _BAND)):
            rows = slice(first, first + _BAND)
            scores = q[head, rows] * self.scale @ k[head // self.group].T
            if "bias" in given:
                scores += given["bias"][0, head, rows].astype(np.float64)
            if self.causal:
                scores[places > places[rows, None]] = -np.inf
            weights = np.exp(scores)  # unit-scale data cannot overflow float64
            total = weights.sum(-1)
            o[head, rows], lse[head, rows] = weights @ v[head // self.group] / total[:, None], np.log(total)
        return o[None], lse[None]


@dataclass(frozen=True)
class Forward(Attention):
    bias: bool = False  # one for each head, row and key, in the operands' type
    page: int | None = None

    @cached_property
    def inputs(self) -> Arrays:
        bias = {"bias": (1, self.heads, self.length, self.length)} if self.bias else {}
        arrays = self._normal(**self._shapes(), **bias)
        return arrays if self.page is None else arrays | _in_pages(arrays, self.page)

    def operands(self, arch: str) -> list[Data]:
        """Q, and K and V or their pools. fp8 comes in the target's own kind, which holds the same values."""
        dtype = (native_fp8(arch) if self.is_fp8 else None) or self.dtype
        arrays = self.arrays("q k v" if self.page is None else "q k_pool v_pool")
        return [x.astype(np.float32).astype(dtype.numpy) for x in arrays] if dtype is not self.dtype else arrays

    def output(self) -> Data:
        return poisoned(self._shapes()["q"], (BF16 if self.is_fp8 else self.dtype).numpy)

    @cached_property
    def answers(self) -> Arrays:
        return {"o": self._attend(self.inputs)[0]}


@dataclass(frozen=True)
class Backward(Attention):
    heads: int = 2

    @cached_property
    def inputs(self) -> Arrays:
        arrays = self._normal(**self._shapes(), do=self._shapes()["q"])
        o, lse = self._attend(arrays)
        o = o.astype(self.dtype.numpy)
        delta = (o.astype(np.float32) * arrays["do"].astype(np.float32)).sum(-1)
        return arrays | {"o": o, "lse": lse.astype(np.float32), "delta": delta}

    @cached_property
    def answers(self) -> Arrays:
        q, k, v, o, do = self._wide("q k v o do")
        _, weights = cpu_attention_fwd_with_intermediates(q, k, v, self.scale, self.causal)
        return dict(zip(("dq", "dk", "dv"), cpu_attention_bwd(q, k, v, o, do, weights, self.scale), strict=True))

    def sum_groups(self, gradient: Data) -> Data:
        """dK or dV, from kernels that give one for each query head."""
        return np.asarray(gradient.astype(np.float32).reshape(1, -1, self.group, *gradient.shape[2:]).sum(2))


@dataclass(frozen=True)
class Decode(Problem):
    """One token for each sequence. K and V are [batch, KV heads, length, size], or with a page size pools."""

    page: int | None = None
    dtype: DType = F16
    size: int = 128
    batch: int = 2
    kv_heads: int = 2
    group: int = 8
    length: int = 4096
    splits: int = 4

    @cached_property
    def inputs(self) -> Arrays:
        keys = (self.batch, self.kv_heads, self.length, self.size)
        arrays = self._normal(q=(self.batch, self.kv_heads * self.group, 1, self.size), k=keys, v=keys)
        return arrays if self.page is None else arrays | _in_pages(arrays, self.page)

    @cached_property
    def answers(self) -> Arrays:
        q, k, v = self._wide("q k v")
        return {"o": cpu_attention_fwd(q, k, v, self.size**-0.5)}

    def partials(self) -> tuple[Data, Data]:
        """Room for each split's normalized rows and their log-sum-exp."""
        rows = (self.splits, *self.inputs["q"].shape[:2], 1)
        return poisoned((*rows, self.size), np.float32), poisoned(rows, np.float32)

    @staticmethod
    def combine(rows: Data, lse: Data) -> Arrays:
        weights = np.exp(lse.astype(np.float64))[..., None]
        return {"o": (weights * rows).sum(0) / weights.sum(0)}


@dataclass(frozen=True)
class Gemm(Problem):
    """a @ b.T, with both dense along the contraction, as in a linear layer."""

    m: int = 1024
    n: int = 1024
    k: int = 1024
    dtype: DType = F16

    @cached_property
    def inputs(self) -> Arrays:
        return self._normal(a=(self.m, self.k), b=(self.n, self.k))

    @cached_property
    def answers(self) -> Arrays:
        a, b = self._wide("a b")
        return {"c": a @ b.T}


PROBLEMS: dict[str, Problem] = {
    f"forward-{dtype}-d{size}{'-causal' * causal}": Forward(dtype, size, causal)
    for dtype, size, causal in itertools.product((F16, BF16), (128, 64), (False, True))
}
PROBLEMS |= {
    "forward-bf16-d256": Forward(BF16, 256),
    "forward-fp8-d128": Forward(E4M3),
    "forward-bf16-d128-bias": Forward(BF16, bias=True),
    "forward-bf16-d128-paged": Forward(BF16, page=128),
    "backward": Backward(),
    "backward-bf16": Backward(BF16),
    "backward-bf16-causal": Backward(BF16, causal=True),
    "decode": Decode(),
    "decode-page128": Decode(128),
    "decode-page16": Decode(16),
    "gemm": Gemm(),
    "gemm-k4096": Gemm(k=4096),
}
