"""Dense attention cases: forward, with a bias, in fp8, and backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ckdsl
import ckdsl.torch
from ckdsl.bench.case import BF16_BOUND, Case, Goal, Tensor, Trial, Work, checked_error, native_fp8, normal, sample
from ckdsl.bench.models import Model

FORWARD, BACKWARD, BIAS = Goal("forward", 1.08, 0.95), Goal("backward", 0.95, 0.8), Goal("additive bias", 1.0, 0.9)
FP8, FP8_BY_COLUMNS = Goal("fp8 forward", 1.4, 1.3), Goal("fp8 forward, V by columns", 1.4, 1.3)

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
    kept: Callable[[int, int], Tensor] | None = None  # dropout's factors for a head's weights

    def check(self, o: Tensor, bound: float = BF16_BOUND) -> float:
        batch, heads, length, _ = self.q.shape
        rows, got, expected = sample(length, SAMPLED_ROWS, o.device), [], []
        for index in sample(batch * heads, SAMPLED_HEADS, "cpu").tolist():
            b, h = divmod(index, heads)
            got.append(o[b, h, rows])
            expected.append(self._rows(b, h, rows, *self._head(b, h))[0])
        # Each row counts by its own size, or under a causal mask the first few would drown out the rest.
        sizes = torch.cat(expected).square().mean(-1, keepdim=True).sqrt()
        return checked_error("o", torch.cat(got) / sizes, torch.cat(expected) / sizes, bound)

    def gradient_check(self, do: Tensor, forward: Work) -> Callable[..., float]:
        """Of the whole of the last group of heads, in the last entry. The backward takes the forward's rounded result
        as an input, and so does this reference."""
        b, g, group = len(do) - 1, self.k.shape[1] - 1, do.shape[1] // self.k.shape[1]
        heads = range(g * group, (g + 1) * group)

        @cache
        def expected() -> list[Tensor]:
            q, k, v = (x.detach().double().requires_grad_() for x in (self.q[b, heads], self.k[b, g], self.v[b, g]))
            rounded = forward()[b].detach()
            for h in heads:
                for rows in torch.arange(do.shape[2], device=do.device).split(_ROWS_AT_ONCE):
                    with torch.autograd.set_multithreading_enabled(False):  # its own threads have no GPU context yet
                        (o, lse), grad = self._rows(b, h, rows, q[h - heads.start], k, v), do[b, h, rows].double()
                        rounding = ((o.detach() - rounded[h, rows]) * grad).sum(-1)
                        torch.autograd.backward((o, lse), (grad, rounding))
            return [q.grad, k.grad, v.grad]

        def check(dq: Tensor, dk: Tensor, dv: Tensor) -> float:
            got = {"dq": dq[b, heads], "dk": dk[b, g], "dv": dv[b, g]}
            return max(checked_error(name, got[name], x, BF16_BOUND) for name, x in zip(got, expected(), strict=True))

        return check

    def _head(self, b: int, h: int) -> list[Tensor]:
        kv_head = h // (self.q.shape[1] // self.k.shape[1])
        return [self.q[b, h].double(), self.k[b, kv_head].double(), self.v[b, kv_head].double()]

    def _rows(self, b: int, h: int, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        place = (b, h, rows[:, None], torch.arange(len(k), device=k.device)[None])
        scores = q[rows] @ k.T / math.sqrt(q.shape[-1])
        if self.score:
            scores = self.score(scores, *place)
        if self.mask:
            scores = scores.masked_fill(~self.mask(*place), -math.inf)
        return (scores.softmax(-1) * (self.kept(b, h)[rows] if self.kept else 1)) @ v, scores.logsumexp(-1)


@dataclass(frozen=True)
class Shape:
    """A batch, laid out BSHD as a model's projections leave it."""

    model: Model
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.model.name}-b{self.batch}-s{self.length}"

    @property
    def options(self) -> dict[str, Any]:
        return {"mask": "top_left"} if self.model.is_causal else {}

    @property
    def mask(self) -> MaskMod | None:
        return causal if self.model.is_causal else None

    def operations(self, pairs: float | None = None, is_backward: bool = False) -> float:
        """`pairs` is how many of a head's scores the mask leaves, in the whole batch."""
        model = self.model
        pairs = self.batch * self.length**2 / (1 + model.is_causal) if pairs is None else pairs
        channels = 3 * model.size + 2 * model.value_size if is_backward else model.size + model.value_size
        return 2 * model.heads * pairs * channels

    def tensors(self, names: str, device: str) -> list[Tensor]:
        """One for each letter, out of q, k, v and o."""
        _, heads, kv_heads, size, value_size, *_ = self.model
        ends = {"q": (heads, size), "k": (kv_heads, size), "v": (kv_heads, value_size), "o": (heads, value_size)}
        return [normal((self.batch, self.length, *ends[name]), device).transpose(1, 2) for name in names]


def _torch_attention(device: str) -> tuple[str, Callable[..., Tensor]]:
    """The fastest attention that torch has for this vendor."""
    has_cudnn = device != "cpu" and not torch.version.hip
    backend = SDPBackend.CUDNN_ATTENTION if has_cudnn else SDPBackend.FLASH_ATTENTION

    def attend(*tensors: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*tensors, **options)

    return "cuDNN" if has_cudnn else "torch flash", attend


def forward(shape: Shape, has_bias: bool = False) -> Case:
    """A bias is the same for every entry."""

    def trial(device: str) -> Trial:
        baseline, attend = _torch_attention(device)
        q, k, v, o = shape.tensors("qkvo", device)
        bias = normal((1, shape.model.heads, shape.length, shape.length), device) if has_bias else None
        score = None if bias is None else lambda s, b, h, i, j: s + bias[0, h, i, j]
        options = {"attn_mask": bias, "is_causal": shape.model.is_causal, "enable_gqa": q.shape[1] > k.shape[1]}
        lse = torch.empty(q.shape[:3], device=device)
        return Trial(
            partial(ckdsl.attention, q, k, v, bias=bias, out=o, lse=lse, **shape.options),
            [o],
            Reference(q, k, v, shape.mask, score).check,
            shape.operations(),
            baseline,
            lambda: partial(attend, q, k, v, **options),
            make_operator=lambda: partial(ckdsl.torch.scaled_dot_product_attention, q, k, v, **options),
        )

    return Case(str(shape), (BIAS if has_bias else FORWARD,), trial)


def fp8_forward(shape: Shape, by_columns: bool = False) -> Case:
    def trial(device: str) -> Trial:
        # The baseline has the numbers unrounded: with their low bits zero it would draw less power, and run faster.
        *wide, o, wide_o = shape.tensors("qkvoo", device)
        bf16 = partial(ckdsl.attention, *wide, out=wide_o, **shape.options)
        q, k, v = (x.to(native_fp8(device)) for x in wide)
        check = partial(Reference(q.bfloat16(), k.bfloat16(), v.bfloat16(), shape.mask).check, bound=FP8_BOUND)
        descales = {f"{name}_descale": torch.ones(1, device=device) for name in "qkv"}
        v = v.mT.contiguous().mT if by_columns else v
        call = partial(ckdsl.attention, q, k, v, out=o, **descales, **shape.options)
        check_bf16 = Reference(wide[0], wide[1], wide[2], shape.mask).check
        return Trial(call, [o], check, shape.operations(), "ckdsl bf16", lambda: bf16, [bf16], check_bf16)

    return Case(f"{shape}{'-vcol' * by_columns}", (FP8_BY_COLUMNS if by_columns else FP8,), trial)


def through_autograd(attend: Callable[..., Tensor], do: Tensor, *tensors: Tensor, **options: Any) -> Work:
    inputs = [x.detach().requires_grad_() for x in tensors]
    return partial(torch.autograd.grad, attend(*inputs, **options), inputs, do, retain_graph=True)


def backward(shape: Shape) -> Case:
    def trial(device: str) -> Trial:
        baseline, attend = _torch_attention(device)
        do, q, k, v, o, dq, dk, dv = shape.tensors("oqkvoqkv", device)
        lse, rate = torch.empty(q.shape[:3], device=device), shape.model.dropout
        options, reference = shape.options, Reference(q, k, v, shape.mask)
        if rate:
            options |= {"dropout": rate, "seed": torch.ones((), dtype=torch.int64, device=device)}
            reference = replace(reference, kept=_dropout_factors(q, k, v, options))
        theirs = {"dropout_p": rate, "is_causal": shape.model.is_causal, "enable_gqa": q.shape[1] > k.shape[1]}
        return Trial(
            partial(ckdsl.attention_backward, do, q, k, v, o, lse, dq=dq, dk=dk, dv=dv, **options),
            [dq, dk, dv],
            reference.gradient_check(do, lambda: o),
            shape.operations(is_backward=True),
            baseline,
            partial(through_autograd, attend, do, q, k, v, **theirs),
            [partial(ckdsl.attention, q, k, v, out=o, lse=lse, **options)],
            reference.gradient_check(do, partial(attend, q, k, v, **theirs)),
            checks_baseline=not rate,
            make_operator=partial(through_autograd, ckdsl.torch.attention, do, q, k, v, **options),
        )

    return Case(str(shape), (BACKWARD,), trial)


def _dropout_factors(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Callable[[int, int], Tensor]:
    """From the random bytes that the forward reports."""
    drawn = cache(lambda: ckdsl.attention(q, k, v, store_randval=True, **options)[1])
    highest = int(255 * (1 - options["dropout"]))
    return lambda b, h: (drawn()[b, h] <= highest) * (256 / (highest + 1))
