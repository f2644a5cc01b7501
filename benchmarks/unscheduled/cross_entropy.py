"""Cross-entropy with its gradient, as in Liger, over Llama 3's vocabulary."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs("BN", (2048, 4, 1), (4096, 4, 1), (4096, 8, 1), (8192, 8, 1), (8192, 16, 1), (32768, 16, 1))


@triton.jit
def kernel(logits, labels, loss, dlogits, V, BN: tl.constexpr):
    i, js = tl.program_id(0), tl.arange(0, BN)
    peak, total, label = float("-inf"), 0.0, tl.load(labels + i)
    for j in range(0, V, BN):
        x = tl.load(logits + i * V + j + js, j + js < V, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    lse = peak + tl.log(total)
    for j in range(0, V, BN):
        p = tl.exp(tl.load(logits + i * V + j + js, j + js < V).to(tl.float32) - lse)
        tl.store(dlogits + i * V + j + js, (p - (j + js == label)).to(tl.bfloat16), j + js < V)
    tl.store(loss + i, lse - tl.load(logits + i * V + label))


def expected(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    loss = torch.nn.functional.cross_entropy(logits.requires_grad_(), labels.long(), reduction="none")
    return {"loss": loss.detach(), "dlogits": torch.autograd.grad(loss.sum(), logits)[0]}


def problem(draw: Draw, small: bool) -> Problem:
    m, vocabulary = (32, 32768) if small else (4096, 128256)
    return Problem(
        {"logits": draw.normal(m, vocabulary), "labels": draw.integers(0, vocabulary, m)},
        {"loss": draw.empty(m, dtype=torch.float32), "dlogits": draw.empty(m, vocabulary)},
        {"V": vocabulary},
        lambda _: (m,),
        expected,
        is_memory_bound=True,
    )
