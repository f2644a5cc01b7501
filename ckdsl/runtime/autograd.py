"""Keeps torch's autograd right about calls that it does not see."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ckdsl.errors import ArgumentError


def is_tensor(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.Tensor)


def needs_gradient(obj: Any) -> bool:
    """Whether autograd would record an operation on it, in reverse or in forward mode."""
    if not is_tensor(obj):
        return False
    torch = sys.modules["torch"]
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


def bump_versions(tensors: Sequence[object]) -> None:
    """Autograd then refuses a backward that had saved one of them."""
    sys.modules["torch"]._C._increment_version(tensors)  # the public wrapper of this would be felt in a warm call
