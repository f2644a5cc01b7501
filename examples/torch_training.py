"""Trains a small transformer twice from one start, with torch's attention and with ckdsl's, and compares the losses."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import ckdsl.torch

Attention = Callable[..., Tensor]
BYTES, HEAD_SIZE, LAYERS = 256, 64, 2
# How far apart two losses may be, as a share of torch's.
BOUNDS = {"float32": 1e-4, "bfloat16": 1e-2}


class Block(nn.Module):
    def __init__(self, heads: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.heads, self.attention = heads, attention
        self.project = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(x).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)
        q, k, v = projected.split([self.heads, self.heads // 2, self.heads // 2], 1)
        x = x + self.merge(self.attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, heads: int, length: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.embed, self.positions = nn.Embedding(BYTES, width), nn.Parameter(torch.randn(length, width))
        blocks = [Block(heads, attention) for _ in range(LAYERS)]
        self.layers = nn.Sequential(*blocks, nn.RMSNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.embed(tokens) + self.positions)


def train(attention: Attention, options: argparse.Namespace) -> list[float]:
    """Learns to predict the next byte of this file."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    heads, batch, length = (4, 16, 256) if device == "cuda" else (2, 2, 48)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, length + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, batch))].to(device)
    model = Transformer(heads, length, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    forward = torch.compile(model, fullgraph=True, mode=options.compile) if options.compile else model
    losses = []
    for tokens in batches:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            loss = functional.cross_entropy(forward(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ckdsl.ARCHS, help="by default the GPU's, or with none the interpreter")
    parser.add_argument("--dtype", choices=BOUNDS, default="bfloat16")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--compile", choices=["default", "reduce-overhead"], help="a mode of torch.compile")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    ours = train(partial(ckdsl.torch.scaled_dot_product_attention, arch=options.arch), options)
    options.compile = None
    theirs = train(functional.scaled_dot_product_attention, options)
    print(f"{options.dtype} on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}")
    print("step   torch   ckdsl")
    for step in sorted({0, *range(9, options.steps, 10), options.steps - 1}):
        print(f"{step + 1:4}  {theirs[step]:.4f}  {ours[step]:.4f}")
    gap = (torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max().item()
    print(f"largest relative difference: {gap:.1e}")
    return 0 if gap <= BOUNDS[options.dtype] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ckdsl.Error as problem:
        sys.exit(f"error: {problem}")
