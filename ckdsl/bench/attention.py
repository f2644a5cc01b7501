"""Attention cases: forward, fp8, decode and backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ckdsl
from ckdsl.bench.case import BF16_BOUND, Case, Goal, Tensor, Trial, Work, checked_error, native_fp8, normal, sample

FORWARD, FORWARD_128 = Goal("forward", 1.0, 0.85), Goal("forward, D=128", 1.05)
FP8, FP8_BY_COLUMNS = Goal("fp8 forward", 1.4), Goal("fp8 forward, V by columns", 1.4)
DENSE, PAGED = Goal("decode, dense", 1.0), Goal("decode, paged", 0.9)
BACKWARD = Goal("backward", 0.85)

FP8_BOUND = 6e-2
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

    def tensors(self, count: int, device: str) -> list[Tensor]:
        b, h, s, d = self.batch, self.heads, self.length, self.size
        if self.is_bshd:
            return [normal((b, s, h, d), device).transpose(1, 2) for _ in range(count)]
        return [normal((b, h, s, d), device) for _ in range(count)]


def _torch_attention(device: str) -> tuple[str, Callable[..., Tensor]]:
    """The fastest attention that torch has for this vendor."""
    has_cudnn = device != "cpu" and not torch.version.hip
    backend = SDPBackend.CUDNN_ATTENTION if has_cudnn else SDPBackend.FLASH_ATTENTION

    def attend(*tensors: Tensor, **options: bool) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*tensors, **options)

    return "cuDNN" if has_cudnn else "torch flash", attend


def forward(shape: Shape) -> Case:
    def trial(device: str) -> Trial:
        baseline, attend = _torch_attention(device)
        q, k, v, o = shape.tensors(4, device)
        call = partial(ckdsl.attention, q, k, v, out=o, **shape.options)
        work = partial(attend, q, k, v, is_causal=shape.is_causal)
        return Trial(call, [o], Reference(q, k, v, shape.mask).check, shape.operations, baseline, lambda: work)

    return Case(str(shape), (FORWARD, FORWARD_128) if shape.size == 128 else (FORWARD,), trial)


def fp8_forward(shape: Shape, by_columns: bool = False) -> Case:
    def trial(device: str) -> Trial:
        # The baseline has the numbers unrounded: with their low bits zero it would draw less power, and run faster.
        bf16 = forward(shape).trial(device)
        q, k, v = (x.to(native_fp8(device)) for x in bf16.call.args)
        check = partial(Reference(q.bfloat16(), k.bfloat16(), v.bfloat16(), shape.mask).check, bound=FP8_BOUND)
        descales = {f"{name}_descale": torch.ones(1, device=device) for name in "qkv"}
        v, o = v.mT.contiguous().mT if by_columns else v, torch.empty_like(bf16.outputs[0])
        call = partial(ckdsl.attention, q, k, v, out=o, **descales, **shape.options)
        return Trial(call, [o], check, shape.operations, "ckdsl bf16", lambda: bf16.call, [bf16.call], bf16.check)

    return Case(f"{shape}{'-vcol' * by_columns}", (FP8_BY_COLUMNS if by_columns else FP8,), trial)


def decode(cache: Shape, heads: int, page: int | None = None) -> Case:
    """One token of each sequence, with so many query heads, against keys and values of this shape."""

    def trial(device: str) -> Trial:
        q, o = Shape(cache.batch, heads, 1, cache.size).tensors(2, device)
        k, v = cache.tensors(2, device)
        call = partial(ckdsl.attention, q, k, v, out=o)
        if page:
            call = partial(ckdsl.attention_paged, q, *_paged(k, v, page), out=o)
        baseline, attend = _torch_attention(device)
        work, moved = partial(attend, q, k, v, enable_gqa=True), sum(x.nbytes for x in (q, k, v, o))
        return Trial(call, [o], Reference(q, k, v).check, moved, baseline, lambda: work)

    name = f"b{cache.batch}-s{cache.length}-{f'page{page}' if page else 'dense'}{'-bshd' * cache.is_bshd}"
    return Case(name, (PAGED if page else DENSE,), trial, "memory")


def _paged(k: Tensor, v: Tensor, page: int) -> list[Tensor]:
    """The pools, with their pages shuffled, then the table and the lengths."""
    batch, heads, length, size = k.shape
    pages = -(-length // page)
    table = torch.randperm(batch * pages, device=k.device)
    pools = []
    for x in (k, v):
        padded = torch.nn.functional.pad(x, (0, 0, 0, pages * page - length), value=math.nan)
        pools.append(padded.transpose(1, 2).reshape(-1, page, heads, size)[table.argsort()].contiguous())
    return [*pools, table.int().view(batch, pages), torch.full((batch,), length, dtype=torch.int32, device=k.device)]


def backward(shape: Shape) -> Case:
    def trial(device: str) -> Trial:
        baseline, attend = _torch_attention(device)
        do, q, k, v, o, dq, dk, dv = shape.tensors(8, device)
        lse = torch.empty(q.shape[:3], device=device)
        before = partial(ckdsl.attention, q, k, v, out=o, lse=lse, **shape.options)
        call = partial(ckdsl.attention_backward, do, q, k, v, o, lse, dq=dq, dk=dk, dv=dv, **shape.options)

        def make_baseline() -> Work:
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            result = attend(*inputs, is_causal=shape.is_causal)
            return partial(torch.autograd.grad, result, inputs, do, retain_graph=True)

        check = partial(Reference(q, k, v, shape.mask).check_gradients, do)
        return Trial(call, [dq, dk, dv], check, 2.5 * shape.operations, baseline, make_baseline, [before])

    return Case(str(shape), (BACKWARD,), trial)
