"""Every score and mask function of the attention-gym package, set up for a length that is a square's and a cube's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from attn_gym import masks, mods
from attn_gym.masks.document_mask import length_to_offsets
from attn_gym.masks.vsa import generate_vsa_padding_mask_mod


class Variant(NamedTuple):
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    learned: tuple[torch.Tensor, ...] = ()
    is_per_head: bool = False  # the mask differs between heads and sequences


def variants(
    batch: int, heads: int, length: int, device: str, dtype: Any = torch.float32, learns: bool = True
) -> dict[str, Callable[[], Variant]]:
    """`length` is a power of 4, from 64 up. Windows and documents are fixed shares of it. `dtype` is the tables'."""
    side, eighth = math.isqrt(length), length // 8
    offsets = length_to_offsets([3 * eighth - 5, eighth + 5, eighth // 2, 7 * eighth // 2], device)

    def integers(below: int, *shape: int) -> torch.Tensor:
        return torch.randint(
            below, shape, generator=torch.Generator(device).manual_seed(0), dtype=torch.int32, device=device
        )

    def table(*shape: int) -> torch.Tensor:
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return drawn.bfloat16().to(device, dtype).requires_grad_(learns)

    def tree() -> Any:
        parents = [-1, *((node - 1) // 2 for node in range(1, length))]
        return masks.generate_jetspec_tree_causal_mask_mod(eighth, masks.build_tree_ancestor_matrix(parents, device))

    def spatial_bias() -> Variant:
        bias = table(heads, 7)
        return Variant(mods.generate_graphormer_spatial_bias(bias, integers(7, batch, length, length)), None, (bias,))

    def edge_bias() -> Variant:
        bias, paths, hops = (
            table(heads, 2, 5),
            integers(5, batch, length, length, 2),
            integers(3, batch, length, length),
        )
        return Variant(mods.generate_graphormer_edge_bias(bias, paths, hops), None, (bias,))

    def rope() -> Variant:
        queries, keys = table(batch, heads, length, 4), table(batch, 1, length, 4)
        return Variant(mods.generate_mla_rope_score_mod(queries, keys, heads, 0.25), None, (queries, keys))

    def vsa() -> Variant:
        tiles = integers(16, batch, heads, 16, 3)
        return Variant(None, masks.generate_vsa_mask_mod(tiles, length // 16, sizes), is_per_head=True)

    sizes = length // 16 - integers(3, 16)
    window, canvas, cube = side // 4 + 1, (side, side), (4, side // 2, side // 2)
    intervals = torch.tensor([[0, 3], [3, 5], [5, 6], [6, 8]], device=device) * eighth
    frames = {"prompt_length": length // 16, "num_frames": 15, "token_per_frame": length // 16}
    mask_mods: dict[str, Callable[[], Any]] = {
        "causal": lambda: masks.causal_mask,
        "sliding_window": lambda: masks.generate_sliding_window(eighth),
        "dilated_sliding_window": lambda: masks.generate_dilated_sliding_window(eighth, 2),
        "global_sliding_window": lambda: masks.generate_global_sliding_window(
            eighth, torch.arange(length, device=device) < length // 64
        ),
        "prefix_lm": lambda: masks.generate_prefix_lm_mask(2 * eighth + 3),
        "batchify": lambda: masks.batchify_mask_mod(masks.causal_mask, 2 * eighth),
        "block_diffusion": lambda: masks.generate_block_diffusion_mask(length // 2, 4),
        "doc": lambda: masks.generate_doc_mask_mod(masks.causal_mask, offsets),
        "packed_causal_doc": lambda: masks.generate_packed_causal_doc_mask_mod(offsets),
        "shared_prefix": lambda: masks.generate_shared_prefix_mask_mod(offsets, offsets.new_tensor([0, 0, 0, 3])),
        "vision_cross_attention": lambda: masks.generate_vision_cross_attention_mask_mod(intervals, length // 4),
        "jetspec_tree_causal": tree,
        "jetspec_training": lambda: masks.generate_jetspec_training_mask_mod(eighth, 8),
        "natten": lambda: masks.generate_natten(side, side, window, window),
        "tiled_natten": lambda: masks.generate_tiled_natten(side, side, window, window, side // 8, side // 8),
        "morton_natten": lambda: masks.generate_morton_natten(side, side, window, window),
        "sta_2d": lambda: masks.generate_sta_mask_mod_2d(canvas, (3 * side // 8,) * 2, (side // 8,) * 2),
        "sta_3d": lambda: masks.generate_sta_mask_mod_3d(
            cube, (3, 3 * side // 8, 3 * side // 8), (1, side // 8, side // 8)
        ),
        "spatial_head": lambda: masks.generate_spatial_head_mask_mod(**frames, round_width=4),
        "temporal_head": lambda: masks.generate_temporal_head_mask_mod(**frames, width=4),
        "vsa_padding": lambda: generate_vsa_padding_mask_mod(sizes, length // 16),
    }
    return {
        **{name: lambda make=make: Variant(None, make()) for name, make in mask_mods.items()},  # type: ignore[misc]
        "vsa": vsa,
        "alibi": lambda: Variant(mods.generate_alibi_bias(heads), masks.causal_mask),
        "tanh_softcap": lambda: Variant(mods.generate_tanh_softcap(3)),
        "tanh_softcap_approx": lambda: Variant(mods.generate_tanh_softcap(3, approx=True)),
        "activation": lambda: Variant(mods.generate_activation_score_mod()),
        "sandwich": lambda: Variant(mods.generate_sandwich_bias(heads, length, 16, device), masks.causal_mask),
        "graphormer_spatial": spatial_bias,
        "graphormer_edge": edge_bias,
        "mla_rope": rope,
    }
