"""Keeps torch's autograd right about calls that it does not see."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ckdsl.errors import ArgumentError


def needs_gradient(obj: Any) -> bool:
    """Whether autograd would record an operation on it, in reverse or in forward mode."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(obj, torch.Tensor):
        return False
    if obj.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(obj).tangent is not None


def refuse_gradients(arguments: Mapping[str, object]) -> None:
    for name, obj in arguments.items():
        if needs_gradient(obj):
            raise ArgumentError(
                f"'{name}' needs a gradient, which this call would lose; use ckdsl.torch, which records its calls, "
                "or call this under torch.no_grad() or with detached tensors"
            )


def mark_written(objects: Iterable[object]) -> None:
    """Autograd then refuses a backward that had saved one of them."""
    torch = sys.modules.get("torch")
    if torch is not None and (tensors := [obj for obj in objects if isinstance(obj, torch.Tensor)]):
        torch.autograd.graph.increment_version(tensors)
