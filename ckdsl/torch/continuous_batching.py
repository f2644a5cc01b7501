"""Transformers' continuous batching (`generate_batch`), on the library's paged and packed kernels."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from ckdsl.torch.functions import append_kv, attention_paged, attention_varlen

_NAMES: set[str] = set()


def admit(name: str) -> None:
    """Lets continuous batching drive this implementation as it drives flash attention: with lengths, and no mask."""
    _NAMES.add(name)
    _replace_checks()


@functools.cache
def _replace_checks() -> None:
    """It has no hook for this. A name with "flash" in it would pass, but would also change how models make masks."""
    from transformers.generation import continuous_batching

    api, setup = (getattr(continuous_batching, name, None) for name in ("continuous_api", "initialization"))
    if api is None or setup is None or not hasattr(setup, "ensure_block_table_is_available"):
        return  # in this release, continuous batching refuses our name itself
    is_flash, check_table = setup.is_flash_attention_requested, setup.ensure_block_table_is_available

    def is_like_flash(config: Any = None, requested_attention_implementation: Any = None, **others: Any) -> Any:
        name = requested_attention_implementation if config is None else config._attn_implementation
        return (name in _NAMES and not others) or is_flash(config, requested_attention_implementation, **others)

    def allow_table(config: Any, *others: Any) -> None:
        kinds = setup.group_layers_by_attn_type(config)
        has_tables = all(setup.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in kinds)
        if config._attn_implementation not in _NAMES or not has_tables:
            check_table(config, *others)

    api.is_flash_attention_requested = setup.is_flash_attention_requested = is_like_flash
    setup.ensure_block_table_is_available = allow_table


def attend(query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """[1, tokens, H, D]. In a batch of decodes, `key` and `value` are new; in any other, the cache has gathered all."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    starts_q, starts_k, window = given["cu_seq_lens_q"], given["cu_seq_lens_k"], given.get("sliding_window")
    options |= {"window": (-1 if window is None else window - 1, 0), "max_seqlen_q": given["max_length_q"]}
    if (table := given.get("block_table")) is None:
        return attention_varlen(q, k, v, starts_q, starts_k, max_seqlen_k=given["max_length_k"], **options)[0][None]
    pools, lengths = (given["k_cache"], given["v_cache"]), starts_k.diff()
    append_kv(k, v, *pools, table, (lengths - starts_q.diff()), cu_seqlens=starts_q, arch=options["arch"])
    return attention_paged(q, *pools, table, lengths, cu_seqlens_q=starts_q, **options)[0][None]
