"""The keywords that every function takes beyond flash-attn 2's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ckdsl.errors import ArgumentError
from ckdsl.torch.operators import DESCALES


def extra_options(extras: dict[str, Any], is_paged: bool) -> dict[str, Any]:
    """A descale is [B, Hk], as in FlashAttention-3. For a pool the library would take that for [pages, Hk]."""
    options = {}
    for name, value in extras.items():
        if name != "arch" and name not in DESCALES:
            raise ArgumentError(
                f"'{name}' is not an argument of this function in flash-attn 2, nor one that ckdsl adds"
            )
        is_ambiguous = is_paged and name != "q_descale" and isinstance(value, Tensor) and value.ndim == 2
        options[name] = value[..., None] if is_ambiguous else value
    return options
