"""torch's `flex_attention`, on the library's kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, noop_mask
from torch.utils.weak import WeakTensorKeyDictionary

from ckdsl.errors import ArgumentError
from ckdsl.torch import flex_operators
from ckdsl.torch.functions import autocast
from ckdsl.torch.mods.capture import Mod, capture, captured_by
from ckdsl.torch.mods.translation import LONGEST, Program

# These permit shortcuts, which we are free not to take.
_PROMISES = ("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS")
_ONE_BLOCK = 1 << 30  # the size of torch's block that stands for none
_LISTS = WeakTensorKeyDictionary()  # by a BlockMask's indices: what they were made from, and the library's lists


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    arch: str | None = None,
) -> Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, with or without `torch.compile`."""
    q, k, v = autocast(query), autocast(key), autocast(value)
    _check_tensors(q, k, v, enable_gqa)
    _check_options(return_lse, kernel_options or {}, return_aux)
    if k.shape[0] != q.shape[0]:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    score = None if score_mod is None else capture(score_mod, True, (q, k, v))
    lists, block = ([], []) if block_mask is None else _lists(block_mask, q, k, arch)
    mask_mod = noop_mask if block_mask is None else block_mask.mask_mod
    mask = None if mask_mod is noop_mask else capture(mask_mod, False, (q, k, v))
    o, lse = _attend(q, k, v, score, mask, lists, block, scale, arch)
    if return_aux is not None:
        return o, AuxOutput(lse=lse if return_aux.lse else None)
    return (o, lse) if return_lse else o


def flex_source(
    score_mod: Mod | None = None, mask_mod: Mod | None = None, *, backward: bool = False, device: Any = "cpu"
) -> str:
    """The .ckd functions that `flex_attention` makes of these mods. `backward` adds the derivatives."""
    score = None if score_mod is None else capture(score_mod, True, [torch.empty(0, device=device)])
    mask = None if mask_mod is None else capture(mask_mod, False, [torch.empty(0, device=device)])
    return _program(score, mask, backward).source.rstrip() + "\n"


def _program(score: Tensor | None, mask: Tensor | None, has_backward: bool) -> Program:
    program = Program()
    for token, functions in ((score, ("score", "slope") if has_backward else ("score",)), (mask, ("mask",))):
        if token is not None and (captured := captured_by(token)):
            program.add(captured, functions)
    return program


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score: Tensor | None,
    mask: Tensor | None,
    lists: list[Tensor],
    block: list[int],
    scale: float | None,
    arch: str | None,
) -> Any:
    """Dynamo puts this call in its graph whole. It runs when the graph does, or when a backend traces that."""
    tokens = [token for token in (score, mask) if token is not None]
    if not all(map(captured_by, tokens)):
        if not torch._subclasses.fake_tensor.is_fake(q):
            raise ArgumentError(
                "a graph break lies within flex_attention; compile with fullgraph=True to see its cause"
            )
        return flex_operators.forward(q, k, v, tokens, lists, [], block, "", scale, arch)
    read = [] if score is None else captured_by(score).values  # type: ignore[union-attr]
    has_backward = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (q, k, v, *read))
    program = _program(score, mask, has_backward)
    tensors = [x.to(q.device) for x in program.tensors]
    return flex_operators.forward(q, k, v, tensors, lists, program.integers, block, program.source, scale, arch)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> None:
    for name, x in (("query", q), ("key", k), ("value", v)):
        if not isinstance(x, Tensor) or x.is_nested or x.ndim != 4:
            raise ArgumentError(f"'{name}' must be a dense tensor with the axes [B, H, S, D]")
        if x.device != q.device:
            raise ArgumentError(f"'query' is on {q.device}, and '{name}' is on {x.device}")
        if any([size > LONGEST for size in x.shape[:3]]):  # noqa: C419  (Dynamo wants a list)
            raise ArgumentError(f"flex_attention takes axes of up to {LONGEST}, and '{name}' has {tuple(x.shape)}")
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ArgumentError(f"'query' has {q.shape[1]} heads and 'key' has {k.shape[1]}; pass enable_gqa=True")
    if k.shape[0] != q.shape[0] and (k.shape[0] != 1 or v.shape[0] != 1):
        raise ArgumentError(f"'query' has a batch of {q.shape[0]}, and 'key' of {k.shape[0]}")


def _check_options(return_lse: bool, kernel_options: Mapping[str, Any], return_aux: AuxRequest | None) -> None:
    for name in kernel_options:
        if name not in _PROMISES:
            raise ArgumentError(f"kernel_options['{name}'] is a setting of torch's own kernels; leave it out")
    if return_aux is not None and return_lse:
        raise ArgumentError("pass either 'return_lse' or 'return_aux'")
    if return_aux is not None and return_aux.max_scores:
        raise ArgumentError("the kernels do not keep 'max_scores'")


def _lists(mask: BlockMask, q: Tensor, k: Tensor, arch: str | None) -> tuple[list[Tensor], list[int]]:
    if not isinstance(mask, BlockMask):
        raise ArgumentError(f"'block_mask' must be torch's BlockMask, not a {type(mask).__name__}")
    block, lengths = list(mask.BLOCK_SIZE), (q.shape[2], k.shape[2])
    if block[0] == block[1] == _ONE_BLOCK:
        return [], []
    if mask.seq_lengths[0] != lengths[0] or mask.seq_lengths[1] != lengths[1]:
        raise ArgumentError(f"'block_mask' is for {mask.seq_lengths} queries and keys, and the call has {lengths}")
    if mask.kv_indices.ndim != 4 or not (mask.kv_indices.shape[1] == 1 or mask.kv_indices.shape[1] == q.shape[1]):
        raise ArgumentError(f"'block_mask' has the shape {mask.shape}, and needs one head or the query's {q.shape[1]}")
    if mask.kv_indices.device != q.device:
        raise ArgumentError(f"'block_mask' is on {mask.kv_indices.device}, and 'query' is on {q.device}")
    given = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is not None:
        given += [mask.full_kv_num_blocks, mask.full_kv_indices]
    if torch.compiler.is_compiling() or not _shows_changes(given):
        return flex_operators.list_blocks(given, *lengths, block, arch), block
    state = lengths, block, [(x.data_ptr(), x._version) for x in given]
    if (kept := _LISTS.get(mask.kv_indices)) is None or kept[0] != state:
        with torch.inference_mode(False):
            # Held, the other tensors cannot be replaced by new ones at their addresses.
            kept = state, flex_operators.list_blocks(given, *lengths, block, arch), given[::2] + given[3:]
        _LISTS[mask.kv_indices] = kept
    return kept[1], block


def _shows_changes(tensors: Sequence[Tensor]) -> bool:
    """Whether we will learn of writes to them. A CUDA graph replays without us, and inference tensors count none."""
    is_captured = tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_captured and all(type(x) is Tensor and not x.is_inference() for x in tensors)
