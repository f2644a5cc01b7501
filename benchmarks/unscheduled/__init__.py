"""Kernels with no schedule, each beside the same algorithm in Triton. `beside_triton.py` runs them.

NAME.ckd has the kernel NAME. NAME.py has:

    kernel                  the Triton kernel. It takes the problem's inputs, outputs and sizes by their names, in that
                            order, and then its constants. Every tensor is contiguous.
    CONFIGS                 the settings to autotune over: constants, `num_warps` and `num_stages`
    problem(draw, small)    a `Problem`: at a model's sizes, or if `small` at those that the emulator runs in seconds
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Problem:
    inputs: dict[str, Any]  # tensors and numbers, for both kernels
    outputs: dict[str, torch.Tensor]
    sizes: dict[str, int]  # for Triton; ckdsl reads them from the tensors
    grid: Callable[[Mapping[str, int]], tuple[int, ...]]  # Triton's, for a config
    expected: Callable[..., dict[str, torch.Tensor]]  # the outputs, from the inputs with their floats in float64
    constants: dict[str, int] = field(default_factory=dict)  # for Triton; ckdsl has its defaults
    zeroed: tuple[str, ...] = ()  # the outputs that each launch must clear first
    is_memory_bound: bool = False  # so it is timed from a cold cache
    bound: float = 1e-2  # on each output's relative RMS error


@dataclass(frozen=True)
class Draw:
    device: str

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.randint(low, high, shape, device=self.device, dtype=dtype)

    def empty(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype)


def configs(names: str, *rows: tuple[int, ...]) -> list[dict[str, int]]:
    """Each row has those constants, and then the warps and the stages."""
    return [dict(zip([*names.split(), "num_warps", "num_stages"], row, strict=True)) for row in rows]
