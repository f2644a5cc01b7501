"""Ring attention (Liu, Zaharia and Abbeel, 2023), for a sequence that is divided among the ranks of a process group.

Each rank keeps its queries. Keys and values go round the ring, and the next block is in transit while the kernels work
on this one. In the backward, a block's gradients follow it round, one step behind, and so come home summed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ckdsl.errors import ArgumentError, one_of
from ckdsl.torch.functions import attention, autocast, merge_attention

_ALL = slice(None)
_BLOCKS, _GRADIENTS = 0, 2  # the first of each transfer's two tags


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    layout: str = "contiguous",
    *,
    scale: float | None = None,
    softcap: float | None = None,
    arch: str | None = None,
) -> Tensor:
    """Attention over the whole sequence, for this rank's [B, H, S / ranks, D]. Every rank passes the same shapes.

    Rank r of n holds part r of n if `layout` is "contiguous", and parts r and 2n - 1 - r of 2n if it is "zigzag".
    """
    one_of("layout", layout, ("contiguous", "zigzag"))
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError("ring_attention needs a process group; call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise ArgumentError("this process is not in 'group'")
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)):
        raise ArgumentError("'q', 'k' and 'v' must be tensors with the axes [B, H, S / ranks, D]")
    if causal and (q.shape[2] != k.shape[2] or (layout == "zigzag" and q.shape[2] % 2)):
        raise ArgumentError(
            f"a causal ring needs as many queries as keys, and zigzag an even number, not {q.shape[2]} and {k.shape[2]}"
        )
    ring = _Ring(group, rank, dist.get_world_size(group), causal, layout)
    return RingAttention.apply(*map(autocast, (q, k, v)), ring, {"scale": scale, "softcap": softcap, "arch": arch})


class _Work(NamedTuple):
    """Which of our rows see which of a block's keys."""

    rows: slice
    keys: slice
    mask: str | None = None


class _Transfer:
    """Sends tensors to the next rank, and receives their like from the one before."""

    def __init__(self, ring: _Ring, tensors: Sequence[Tensor], first_tag: int) -> None:
        self._sent = [x.contiguous() for x in tensors]
        self._received = [torch.empty_like(x) for x in self._sent]
        sides = (dist.isend, self._sent, ring.rank + 1), (dist.irecv, self._received, ring.rank - 1)
        self._requests = dist.batch_isend_irecv(
            [
                dist.P2POp(operation, x, group=ring.group, group_peer=peer % ring.size, tag=tag)
                for operation, side, peer in sides
                for tag, x in enumerate(side, first_tag)
            ]
        )

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


@dataclass(frozen=True)
class _Ring:
    group: dist.ProcessGroup | None
    rank: int
    size: int
    causal: bool
    layout: str

    def blocks(self, k: Tensor, v: Tensor) -> Iterator[tuple[_Work | None, Tensor, Tensor]]:
        """Every rank's keys and values, our own first. Each is sent on before it is given."""
        for step in range(self.size):
            transfer = _Transfer(self, (k, v), _BLOCKS) if step + 1 < self.size else None
            yield self._work((self.rank - step) % self.size, k.shape[2]), k, v
            if transfer:
                k, v = transfer.wait()

    def _work(self, owner: int, length: int) -> _Work | None:
        if not self.causal or owner == self.rank:
            return _Work(_ALL, _ALL, "top_left" if self.causal else None)
        if self.layout == "contiguous":
            return _Work(_ALL, _ALL) if owner < self.rank else None
        # An earlier rank's parts lie on both sides of ours, and a later rank's between them. Either way half is seen.
        return _Work(_ALL, slice(length // 2)) if owner < self.rank else _Work(slice(length // 2, None), _ALL)


class RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring, options: dict[str, Any]) -> Tensor:
        o = lse = None
        for work, k_block, v_block in ring.blocks(k, v):
            if work is None:
                continue
            rows, keys, mask = work
            operands = q[:, :, rows], k_block[:, :, keys], v_block[:, :, keys]
            part = attention(*operands, mask=mask, out_dtype=torch.float32, return_lse=True, **options)
            if o is None or lse is None:
                o, lse = part
            elif rows == _ALL:
                o, lse = merge_attention(o, lse, *part, arch=options["arch"])
            else:
                o[:, :, rows], lse[:, :, rows] = merge_attention(
                    o[:, :, rows], lse[:, :, rows], *part, arch=options["arch"]
                )
        assert o is not None
        o, ctx.ring, ctx.options = o.to(q.dtype), ring, options
        ctx.save_for_backward(q, k, v, o, lse)
        return o

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, lse = ctx.saved_tensors
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        transfer = None
        for work, k_block, v_block in ctx.ring.blocks(k, v):
            if work is not None:
                rows, keys, mask = work
                operands = do[:, :, rows], q[:, :, rows], k_block[:, :, keys], v_block[:, :, keys], o[:, :, rows]
                found = torch.ops.ckdsl.attention_backward(*operands, lse[:, :, rows], mask=mask, **ctx.options)
            if transfer:
                dk, dv = transfer.wait()
            if work is not None:
                for total, gradient in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), found, strict=False):
                    total += gradient
            transfer = _Transfer(ctx.ring, (dk, dv), _GRADIENTS) if ctx.ring.size > 1 else None
        if transfer:
            dk, dv = transfer.wait()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
