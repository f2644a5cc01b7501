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
from ckdsl.ir.types import BF16, F16, Data, DType

Arrays = dict[str, Data]
# Errors are measured in units of the type's epsilon, against the root mean square of the answer or the element itself.
TOLERANCE = 8


class Problem(ABC):
    dtype: DType

    @property
    @abstractmethod
    def inputs(self) -> Arrays: ...

    @property
    @abstractmethod
    def answers(self) -> Arrays: ...

    def arrays(self, names: str) -> list[Data]:
        return [self.inputs[name] for name in names.split()]

    def check(self, implementation: str, results: Arrays) -> None:
        """Counts mean nothing if the result is wrong."""
        epsilon = float(np.spacing(self.dtype.numpy.type(1)))
        for name, answer in self.answers.items():
            scale = np.maximum(abs(answer), np.sqrt(np.mean(answer**2, -1, keepdims=True)))
            if not (abs(results[name].astype(np.float64) - answer) <= TOLERANCE * epsilon * scale).all():
                raise Error(f"{implementation} computes a wrong '{name}'")

    def _normal(self, **shapes: tuple[int, ...]) -> Arrays:
        random = np.random.default_rng(0)
        return {name: random.standard_normal(shape).astype(self.dtype.numpy) for name, shape in shapes.items()}

    def _wide(self, names: str) -> list[Data]:
        return [array.astype(np.float64) for array in self.arrays(names)]


def poisoned(shape: tuple[int, ...], dtype: Any) -> Data:
    return np.full(shape, np.nan, dtype)


@dataclass(frozen=True)
class Forward(Problem):
    dtype: DType = F16
    size: int = 128
    causal: bool = False
    heads: int = 4
    length: int = 1024

    @cached_property
    def inputs(self) -> Arrays:
        return self._normal(**dict.fromkeys("qkv", (1, self.heads, self.length, self.size)))

    @cached_property
    def answers(self) -> Arrays:
        q, k, v = self._wide("q k v")
        return {"o": cpu_attention_fwd(q, k, v, self.size**-0.5, mask_type=self.causal)}


@dataclass(frozen=True)
class Backward(Problem):
    dtype: DType = F16
    size: int = 128
    heads: int = 2
    length: int = 1024

    @cached_property
    def inputs(self) -> Arrays:
        arrays = self._normal(**dict.fromkeys(("q", "k", "v", "do"), (1, self.heads, self.length, self.size)))
        q, k, v = (arrays[name].astype(np.float64) for name in "qkv")
        o = cpu_attention_fwd(q, k, v, self.size**-0.5).astype(self.dtype.numpy)
        lse = np.log(np.exp(q @ k.mT * self.size**-0.5).sum(-1))
        delta = (o.astype(np.float32) * arrays["do"]).sum(-1)
        return arrays | {"o": o, "lse": lse.astype(np.float32), "delta": delta}

    @cached_property
    def answers(self) -> Arrays:
        q, k, v, o, do = self._wide("q k v o do")
        _, weights = cpu_attention_fwd_with_intermediates(q, k, v, self.size**-0.5)
        return dict(zip(("dq", "dk", "dv"), cpu_attention_bwd(q, k, v, o, do, weights, self.size**-0.5), strict=True))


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
        if self.page is None:
            return arrays
        pages = np.random.default_rng(1).permutation(self.batch * self.length // self.page)
        for name in "kv":
            in_order = arrays[name].swapaxes(1, 2).reshape(-1, self.page, self.kv_heads, self.size)
            arrays[f"{name}_pool"] = in_order[np.argsort(pages)]
        table = pages.astype(np.int32).reshape(self.batch, -1)
        return arrays | {"table": table, "lengths": np.full(self.batch, self.length, np.int32)}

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

    dtype: DType = F16
    side: int = 1024

    @cached_property
    def inputs(self) -> Arrays:
        return self._normal(a=(self.side, self.side), b=(self.side, self.side))

    @cached_property
    def answers(self) -> Arrays:
        a, b = self._wide("a b")
        return {"c": a @ b.T}


PROBLEMS: dict[str, Problem] = {
    f"forward-{dtype}-d{size}{'-causal' * causal}": Forward(dtype, size, causal)
    for dtype, size, causal in itertools.product((F16, BF16), (128, 64), (False, True))
}
PROBLEMS |= {"backward": Backward(), "decode": Decode(), "decode-page128": Decode(128), "decode-page16": Decode(16)}
PROBLEMS |= {"gemm": Gemm()}
