"""Transformers' masks in memory that is linear in the length.

Transformers builds a mask by composing a few small functions. If we know them all, they give a band round the
diagonal, a run of keys for each row, and the keys that are padding. Any other function gets its square mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_MAKERS = (
    *("and_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay", "chunked_overlay"),
    *("remap_positions_for_packed_sequence", "packed_sequence_mask_function"),
)
_TENSORS = ("diagonal", "padding", "runs", "starts")


class CompactMask(Tensor):  # type: ignore[misc]
    """A bool [B, 1, Sq, Sk] that holds only its description. A model that computes with it gets the whole square."""

    left: int | None  # how far a row sees on either side of its diagonal
    right: int | None
    diagonal: Tensor  # the key that is level with the first row
    is_aligned: bool  # the last row is level with the last key
    padding: Tensor | None  # [B, Sk], false at padding
    runs: Tensor | None  # [B, Sq, 2]: the first key that each row may see, and the end of those
    starts: Tensor | None  # of the documents, with the batch's tokens end to end, if the runs are just those

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type[CompactMask], shape: Sequence[int], band: Any, *tensors: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=tensors[0].device)

    def __init__(self, shape: Sequence[int], band: Any, *tensors: Any) -> None:
        self.left, self.right, self.is_aligned = band
        self.diagonal, self.padding, self.runs, self.starts = tensors

    def __repr__(self) -> str:
        return f"CompactMask(shape={tuple(self.shape)}, left={self.left}, right={self.right})"

    def square(self) -> Tensor:
        keys = torch.arange(self.shape[3], device=self.device)
        level = torch.arange(self.shape[2], device=self.device)[:, None] + self.diagonal
        seen = torch.ones((), dtype=torch.bool, device=self.device)
        if self.left is not None:
            seen = seen & (keys >= level - self.left)
        if self.right is not None:
            seen = seen & (keys <= level + self.right)
        if self.padding is not None:
            seen = seen & self.padding[:, None, None]
        if self.runs is not None:
            seen = seen & (self.runs[:, None, :, :1] <= keys) & (keys < self.runs[:, None, :, 1:])
        return seen.expand(self.shape).contiguous()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.clone.default):
            x = args[0]
            return CompactMask(x.shape, (x.left, x.right, x.is_aligned), *(getattr(x, name) for name in _TENSORS))
        if op._schema.is_mutable and isinstance(args[0], CompactMask):
            raise NotImplementedError("this model writes to its attention mask; use attn_implementation='sdpa'")
        args, kwargs = tree_map_only(CompactMask, CompactMask.square, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These two let torch.compile see through it.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [name for name in _TENSORS if getattr(self, name) is not None], (self.left, self.right, self.is_aligned)

    @staticmethod
    def __tensor_unflatten__(tensors: Mapping[str, Tensor], band: Any, shape: Sequence[int], _: Any) -> CompactMask:
        return CompactMask(shape, band, *map(tensors.get, _TENSORS))


def compact_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: Any = "cpu",
    **_: Any,
) -> CompactMask | None:
    """Takes the arguments of Transformers' `sdpa_mask`. None if the function is not one that we know."""
    from transformers.masking_utils import prepare_padding_mask

    rows = torch.arange(q_length, device=device)
    found = _Reading(rows + (q_offset - kv_offset), (rows + q_offset).expand(batch_size, -1))
    aligned = is_aligned(q_length, kv_length, q_offset, kv_offset)
    if not (q_length and kv_length and found.read(mask_function)):
        return None
    # The library's diagonal ends at the last key. A causal row sees none after its own, so those can be cut off.
    if not aligned and found.right != 0 and (found.left is not None or found.right is not None):
        return None
    padding, runs, starts = prepare_padding_mask(attention_mask, kv_length, kv_offset), None, None
    if padding is not None:
        padding = padding[:batch_size, kv_offset : kv_offset + kv_length].expand(batch_size, -1).bool().contiguous()
    if found.runs:
        firsts, ends = (torch.stack(side) for side in zip(*found.runs, strict=True))
        runs = torch.stack([firsts.amax(0), ends.amin(0)], -1).clamp(0, kv_length).int()
        # Counting the documents waits for the GPU, as Transformers has just done to find them.
        if q_length == kv_length and aligned and padding is None and not torch.compiler.is_compiling():
            is_first = torch.nn.functional.pad((runs[..., 0] == rows).flatten(), (0, 1), value=True)
            starts = is_first.nonzero()[:, 0].int()
    shape, band = (batch_size, 1, q_length, kv_length), (found.left, found.right, aligned)
    return CompactMask(shape, band, found.level[0].clone(), padding, runs, starts)


def is_aligned(q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **_: Any) -> bool:
    """Whether the last query is the last key. In a static cache it may not be."""
    return not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length


class _Reading:
    """What a mask function says, as far as it has been read."""

    def __init__(self, level: Tensor, positions: Tensor) -> None:
        self.level, self.positions = level, positions  # each row's diagonal key, and what the function takes for it
        self.left: int | None = None
        self.right: int | None = None
        self.runs: list[tuple[Tensor, Tensor]] = []

    def read(self, function: Any) -> bool:
        """Whether we know it."""
        from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

        if function is causal_mask_function:
            self.right = 0
            return True
        held: Any
        maker, held = getattr(function, "made_by", ("", []))
        if maker == "and_masks":
            return all([self.read(part) for part in held])  # noqa: C419  (Dynamo wants a list)
        if maker == "remap_positions_for_packed_sequence":
            # Positions count up within a document, so a band is the same in either terms.
            outer, self.positions = self.positions, held[1]
            is_known, self.positions = self.read(held[0]), outer
            return is_known
        if maker == "sliding_window_overlay" and held[0] > 0:
            self.left = _nearer(self.left, held[0] - 1)
        elif maker == "sliding_window_bidirectional_overlay" and held[0] >= 0:
            self.left, self.right = _nearer(self.left, held[0]), _nearer(self.right, held[0])
        elif maker == "chunked_overlay":
            size, left_padding = held
            first = self.level - (self.positions - left_padding[:, None]) % size
            self.runs.append((first, first + size))
        elif maker == "packed_sequence_mask_function" and held[0].shape == self.positions.shape:
            ids = held[0].contiguous()  # they never fall
            self.runs.append((torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True)))
        else:
            return function is bidirectional_mask_function
        return True


@functools.cache
def label_mask_functions() -> None:
    """Has Transformers' makers of mask functions note their arguments. Dynamo cannot look into a closure for them."""
    from transformers import masking_utils as masks

    def labelling(name: str, maker: Callable[..., Any]) -> Callable[..., Any]:
        def make(*arguments: Any, **keywords: Any) -> Any:
            function = maker(*arguments, **keywords)
            function.made_by = "" if keywords else name, arguments
            return function

        return make

    for name in filter(functools.partial(hasattr, masks), _MAKERS):
        setattr(masks, name, labelling(name, getattr(masks, name)))


def _nearer(bound: int | None, other: int) -> int:
    return other if bound is None else min(bound, other)
