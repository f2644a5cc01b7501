"""The options that every form of attention takes. docs/attention.md describes them."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, fields
from typing import Any, Self

from ckdsl.errors import ArgumentError, did_you_mean


@dataclass
class Options:
    scale: float | None = None
    # Masks.
    mask: str | int | None = None
    window: tuple[int | None, int | None] | None = None
    sink_tokens: int = 0
    # Scores.
    softcap: float | None = None
    bias: Any = None
    alibi: Any = None
    sink_logits: Any = None
    # Functions written in .ckd.
    score_fn: Any = None
    mask_fn: Any = None
    keys_fn: Any = None
    # Sparsity. A `block_mask` comes apart into the first three.
    blocks_by_rows: Any = None
    blocks_by_keys: Any = None
    block_size: tuple[int, int] | None = None
    key_indices: Any = None
    # Dropout.
    dropout: float = 0.0
    seed: Any = None
    offset: Any = 0
    store_randval: Any = False
    # Quantisation.
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    block_starts_q: Any = None
    block_starts_k: Any = None
    out_scale: float | None = None
    # Lengths.
    seqlens_q: Any = None
    skip_min_seqlen_q: int | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    # Results.
    out: Any = None
    out_dtype: Any = None
    return_lse: bool = False
    lse: Any = None
    # How it runs.
    batch_invariant: bool = False
    work_list: bool | None = None
    pipeline: str | None = None
    tile: tuple[int, int] | None = None
    pack_heads: bool | None = None
    num_splits: int | None = None
    workspace: Any = None
    arch: str | None = None
    device: str = "auto"
    debug: bool = False

    @classmethod
    def of(cls, function: str, given: Mapping[str, Any], known: Set[str] | None = None) -> Self:
        """`known` names the options that the function takes, if those are not the forward's."""
        if unknown := given.keys() - (known or _NAMES):
            name = min(unknown)
            hint = (
                "; it is for the forward alone"
                if name in _NAMES
                else did_you_mean(name, [*(known or _NAMES), "block_mask"])
            )
            raise ArgumentError(f"{function} has no option '{name}'{hint}")
        return cls(**{name: value for name, value in given.items() if value is not None})


_NAMES = frozenset(field.name for field in fields(Options))
