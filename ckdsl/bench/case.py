"""What every benchmark case provides."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from ckdsl.errors import KernelError

Tensor: TypeAlias = Any
Work: TypeAlias = Callable[[], Any]
# What bounds a case, and so how it is timed: back to back, from a cold cache, or on the host.
Limit: TypeAlias = Literal["compute", "memory", "host"]

BF16_BOUND = 1e-2


@dataclass(frozen=True)
class Goal:
    """A group of cases, with the targets for the geometric mean of their ratios and for the lowest."""

    name: str
    mean: float
    lowest: float = 0.0


@dataclass(frozen=True)
class Trial:
    """A case with its data."""

    call: functools.partial[Any]  # of a library function or a kernel
    outputs: Sequence[Tensor]  # which the call writes
    check: Callable[..., float]  # gives the error of such outputs, or raises
    amount: float  # operations or bytes
    baseline_name: str
    make_baseline: Callable[[], Work] | None  # the work returns what `check` takes, or None if it is only launched
    before: Sequence[functools.partial[Any]] = ()  # other calls of ours, which are built and run first
    check_baseline: Callable[..., float] | None = None  # if its inputs are not ours
    checks_baseline: bool = True  # not if it draws random numbers of its own
    make_operator: Callable[[], Work] | None = None  # the same call, as a user of torch makes it


@dataclass(frozen=True)
class Case:
    name: str
    goals: tuple[Goal, ...]
    trial: Callable[[str], Trial]  # makes the data, on a device
    limit: Limit = "compute"
    compiles_baseline: bool = False  # which takes so long that it is done in parallel


def normal(shape: Sequence[int], device: str, dtype: Any = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16).to(dtype)


def native_fp8(device: str) -> Any:
    is_cdna3 = device != "cpu" and torch.version.hip and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName
    return torch.float8_e4m3fnuz if is_cdna3 else torch.float8_e4m3fn


def sample(extent: int, count: int, device: Any) -> Tensor:
    """Up to `count` indices, with the first and the last among them."""
    inner = torch.randperm(extent, generator=torch.Generator().manual_seed(extent))[: count - 2]
    return torch.cat([inner, torch.tensor([0, extent - 1])]).unique().to(device)


def checked_error(name: str, got: Tensor, expected: Tensor, bound: float, unit: float | None = None) -> float:
    """The RMS error over `unit`, by default the RMS of `expected`. Each element is bounded too, so none can hide."""
    unit = unit or float(expected.square().mean().sqrt())
    error = (got.double() - expected).abs()
    rms = float(error.square().mean().sqrt()) / unit
    if not rms <= bound:
        raise KernelError(f"the relative RMS error of {name} is {rms:.2e}, over the bound of {bound:g}")
    # A row that is far larger than the rest has errors to match.
    allowed = 6 * bound * (expected.abs() + expected.square().mean(-1, keepdim=True).sqrt().clamp(min=unit))
    if wrong := int((error > allowed).sum()):
        raise KernelError(f"{wrong} sampled elements of {name} are wrong, by up to {float(error.max()):.3g}")
    return rms
