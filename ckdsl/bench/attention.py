"""Attention cases: forward, fp8, decode and backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ckdsl
from ckdsl.bench.case import (
    BF16_BOUND,
    FP8_BOUND,
    Goal,
    Limit,
    Tensor,
    Trial,
    Work,
    checked_error,
    native_fp8,
    normal,
    sample,
)

FORWARD, FORWARD_128 = Goal("forward", 1.0, 0.85), Goal("forward, D=128", 1.05)
FP8, FP8_BY_COLUMNS = Goal("fp8 forward", 1.4), Goal("fp8 forward, V by columns", 1.4)
DENSE, PAGED = Goal("decode, dense", 1.0), Goal("decode, paged", 0.9)
BACKWARD = Goal("backward", 0.85)

SAMPLED_HEADS, SAMPLED_ROWS = 4, 64
_ROWS_AT_ONCE = 2048

# These have FlexAttention's forms, so one definition serves the reference and that baseline.
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


@dataclass(frozen=True)
class Reference:
    """Attention in float64, a head at a time."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: MaskMod | None = None
    score: ScoreMod | None = None

    def check(self, o: Tensor, bound: float = BF16_BOUND) -> float:
        batch, heads, length, _ = self.q.shape
        rows, got, expected = sample(length, SAMPLED_ROWS, o.device), [], []
        for index in sample(batch * heads, SAMPLED_HEADS, "cpu").tolist():
            b, h = divmod(index, heads)
            got.append(o[b, h, rows])
            expected.append(self._rows(b, h, rows, *self._head(b, h)))
        # Each row counts by its own size, or under a causal mask the first few would drown out the rest.
        sizes = torch.cat(expected).square().mean(-1, keepdim=True).sqrt()
        return checked_error("o", torch.cat(got) / sizes, torch.cat(expected) / sizes, bound)

    def check_gradients(self, do: Tensor, *gradients: Tensor) -> float:
        """Checks the whole of the first head and of the last."""
        errors = []
        for b, h in [(0, 0), (len(do) - 1, do.shape[1] - 1)]:
            inputs = [x.requires_grad_() for x in self._head(b, h)]
            for rows in torch.arange(do.shape[2], device=do.device).split(_ROWS_AT_ONCE):
                with torch.autograd.set_multithreading_enabled(False):  # its own threads have no GPU context yet
                    self._rows(b, h, rows, *inputs).backward(do[b, h, rows].double())
            for name, got, x in zip(("dq", "dk", "dv"), gradients, inputs, strict=True):
                errors.append(checked_error(name, got[b, h], x.grad, BF16_BOUND))
        return max(errors)

    def _head(self, b: int, h: int) -> list[Tensor]:
        kv_head = h // (self.q.shape[1] // self.k.shape[1])
        return [self.q[b, h].double(), self.k[b, kv_head].double(), self.v[b, kv_head].double()]

    def _rows(self, b: int, h: int, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        place = (b, h, rows[:, None], torch.arange(len(k), device=k.device)[None])
        scores = q[rows] @ k.T / math.sqrt(q.shape[-1])
        if self.score:
            scores = self.score(scores, *place)
        if self.mask:
            scores = scores.masked_fill(~self.mask(*place), -math.inf)
        return scores.softmax(-1) @ v


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    length: int
    size: int
    is_causal: bool = False
    is_bshd: bool = False

    def __str__(self) -> str:
        return f"d{self.size}-s{self.length}-{'causal' if self.is_causal else 'full'}{'-bshd' * self.is_bshd}"

    @property
    def options(self) -> dict[str, Any]:
        return {"mask": "top_left"} if self.is_causal else {}

    @property
    def mask(self) -> MaskMod | None:
        return causal if self.is_causal else None

    @property
    def operations(self) -> float:
        return 4 * self.batch * self.heads * self.length**2 * self.size / (2 if self.is_causal else 1)

    def tensors(self, count: int, device: str, dtype: Any = torch.bfloat16) -> list[Tensor]:
        b, h, s, d = self.batch, self.heads, self.length, self.size
        if self.is_bshd:
            return [normal((b, s, h, d), device, dtype).transpose(1, 2) for _ in range(count)]
        return [normal((b, h, s, d), device, dtype) for _ in range(count)]


def _torch_attention(device: str) -> tuple[str, Callable[..., Tensor]]:
    """The fastest attention that torch has for this vendor."""
    has_cudnn = device != "cpu" and not torch.version.hip
    backend = SDPBackend.CUDNN_ATTENTION if has_cudnn else SDPBackend.FLASH_ATTENTION

    def attend(*tensors: Tensor, **options: bool) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*tensors, **options)

    return "cuDNN" if has_cudnn else "torch flash", attend


@dataclass(frozen=True)
class Forward:
    shape: Shape
    limit: ClassVar[Limit] = "compute"

    @property
    def name(self) -> str:
        return str(self.shape)

    @property
    def goals(self) -> tuple[Goal, ...]:
        return (FORWARD, FORWARD_128) if self.shape.size == 128 else (FORWARD,)

    def trial(self, device: str) -> Trial:
        shape, (baseline, attend) = self.shape, _torch_attention(device)
        q, k, v, o = shape.tensors(4, device)
        call = partial(ckdsl.attention, q, k, v, out=o, **shape.options)
        work = partial(attend, q, k, v, is_causal=shape.is_causal)
        return Trial(call, [o], Reference(q, k, v, shape.mask).check, shape.operations, baseline, lambda: work)


@dataclass(frozen=True)
class Fp8Forward:
    shape: Shape
    by_columns: bool = False
    limit: ClassVar[Limit] = "compute"

    @property
    def name(self) -> str:
        return f"{self.shape}{'-vcol' * self.by_columns}"

    @property
    def goals(self) -> tuple[Goal, ...]:
        return (FP8_BY_COLUMNS if self.by_columns else FP8,)

    def trial(self, device: str) -> Trial:
        shape = self.shape
        # The baseline has the numbers unrounded: with their low bits zero it would draw less power, and run faster.
        baseline = Forward(shape).trial(device)
        q, k, v = (x.to(native_fp8(device)) for x in baseline.call.args)
        check = partial(Reference(q.bfloat16(), k.bfloat16(), v.bfloat16(), shape.mask).check, bound=FP8_BOUND)
        descales = {f"{name}_descale": torch.ones(1, device=device) for name in "qkv"}
        v, o = v.mT.contiguous().mT if self.by_columns else v, torch.empty_like(baseline.outputs[0])
        call = partial(ckdsl.attention, q, k, v, out=o, **descales, **shape.options)
        return Trial(
            call, [o], check, shape.operations, "ckdsl bf16", lambda: baseline.call, [baseline.call], baseline.check
        )


@dataclass(frozen=True)
class Decode:
    batch: int
    length: int
    page: int | None = None
    is_bshd: bool = False
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    limit: ClassVar[Limit] = "memory"

    @property
    def name(self) -> str:
        return f"b{self.batch}-s{self.length}-{f'page{self.page}' if self.page else 'dense'}{'-bshd' * self.is_bshd}"

    @property
    def goals(self) -> tuple[Goal, ...]:
        return (PAGED if self.page else DENSE,)

    def trial(self, device: str) -> Trial:
        q, o = Shape(self.batch, self.heads, 1, self.size).tensors(2, device)
        k, v = Shape(self.batch, self.kv_heads, self.length, self.size, is_bshd=self.is_bshd).tensors(2, device)
        call = partial(ckdsl.attention, q, k, v, out=o)
        if self.page:
            call = partial(ckdsl.attention_paged, q, *self._paged(k, v, self.page), out=o)
        baseline, attend = _torch_attention(device)
        work, moved = partial(attend, q, k, v, enable_gqa=True), sum(x.nbytes for x in (q, k, v, o))
        return Trial(call, [o], Reference(q, k, v).check, moved, baseline, lambda: work)

    def _paged(self, k: Tensor, v: Tensor, page: int) -> list[Tensor]:
        """The pools, with their pages shuffled, then the table and the lengths."""
        pages = -(-self.length // page)
        table = torch.randperm(self.batch * pages, device=k.device)
        pools = []
        for x in (k, v):
            padded = torch.nn.functional.pad(x, (0, 0, 0, pages * page - self.length), value=math.nan)
            pools.append(padded.transpose(1, 2).reshape(-1, page, self.kv_heads, self.size)[table.argsort()])
        lengths = torch.full((self.batch,), self.length, dtype=torch.int32, device=k.device)
        return [*(pool.contiguous() for pool in pools), table.int().view(self.batch, pages), lengths]


@dataclass(frozen=True)
class Backward:
    shape: Shape
    goals: ClassVar[tuple[Goal, ...]] = (BACKWARD,)
    limit: ClassVar[Limit] = "compute"

    @property
    def name(self) -> str:
        return str(self.shape)

    def trial(self, device: str) -> Trial:
        shape, (baseline, attend) = self.shape, _torch_attention(device)
        do, q, k, v, o, dq, dk, dv = shape.tensors(8, device)
        lse = torch.empty(q.shape[:3], device=device)
        forward = partial(ckdsl.attention, q, k, v, out=o, lse=lse, **shape.options)
        call = partial(ckdsl.attention_backward, do, q, k, v, o, lse, dq=dq, dk=dk, dv=dv, **shape.options)

        def make_baseline() -> Work:
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            result = attend(*inputs, is_causal=shape.is_causal)
            return partial(torch.autograd.grad, result, inputs, do, retain_graph=True)

        check = partial(Reference(q, k, v, shape.mask).check_gradients, do)
        return Trial(call, [dq, dk, dv], check, 2.5 * shape.operations, baseline, make_baseline, before=[forward])
