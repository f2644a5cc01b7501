"""The custom operators under `flex_attention`. The mods reach them as .ckd source, so a saved graph holds them too."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError
from ckdsl.ir.types import cdiv
from ckdsl.runtime.helper import Helper
from ckdsl.torch.dispatch import NAMESPACE, target
from ckdsl.torch.operators import dense_gradient, laid_out_like

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor[] tensors, Tensor[] lists, SymInt[] integers, int[] block, str source, "
    "float? scale, str? arch"
)


def _operator(name: str, schema: str) -> Any:
    return torch.library.custom_op(f"{NAMESPACE}::{name}", mutates_args=(), schema=schema)


@functools.cache
def _functions(source: str) -> dict[str, Helper]:
    names = [name for name in ("score", "mask", "slope", "gradient") if f"fn {name}(" in source]
    module = ckdsl.loads(source)
    return {f"{name}_fn": module[name] for name in names}


def _options(call: Sequence[Any], gradients: dict[str, Tensor] | None = None) -> dict[str, Any]:
    q, k, v, tensors, lists, integers, block, source, scale, arch = call
    known = (
        {f"x{n}": x for n, x in enumerate(tensors)} | {f"n{n}": x for n, x in enumerate(integers)} | (gradients or {})
    )
    options = {"q": q, "k": k, "v": v, "scale": scale, "arch": target(arch, [q])}
    for option, function in _functions(source).items():
        if gradients is not None or option in ("score_fn", "mask_fn"):
            options[option] = function.bind(**{name: known[name] for name in function.hidden})
    if lists:
        options |= {"blocks_by_rows": lists[0], "blocks_by_keys": lists[1], "block_size": tuple(block)}
    return options


def results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return laid_out_like(q, v.shape[-1], q.dtype), q.new_empty(q.shape[:-1], dtype=torch.float32)


@_operator("flex_attention", f"({_CALL}) -> (Tensor, Tensor)")  # type: ignore[untyped-decorator]
def forward(*call: Any) -> tuple[Tensor, Tensor]:
    o, lse = results(*call)
    ckdsl.attention(**_options(call), out=o, lse=lse)
    return o, lse


def _gradients(q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor], learned: Sequence[int]) -> list[Tensor]:
    sums = [tensors[n].new_zeros(tensors[n].shape, dtype=torch.float32) for n in learned]
    return [laid_out_like(x, x.shape[-1], x.dtype) for x in (q, k, v)] + sums


@_operator(  # type: ignore[untyped-decorator]
    "flex_attention_backward", f"(Tensor do, Tensor? dlse, Tensor o, Tensor lse, int[] learned, {_CALL}) -> Tensor[]"
)
def backward(do: Tensor, dlse: Tensor | None, o: Tensor, lse: Tensor, learned: list[int], *call: Any) -> list[Tensor]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    if learned and deterministic and not torch.is_deterministic_algorithms_warn_only_enabled():
        raise ArgumentError("the gradient of a tensor in 'score_mod' is summed by atomics, so it is not deterministic")
    dq, dk, dv, *sums = found = _gradients(call[0], call[1], call[2], call[3], learned)
    options = _options(call, {f"dx{n}": x for n, x in zip(learned, sums, strict=True)})
    options |= {"dq": dq, "dk": dk, "dv": dv, "dlse": dlse, "deterministic": deterministic}
    ckdsl.attention_backward(do=dense_gradient(do), o=o, lse=lse, **options)
    return found


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    q, k, v, tensors, lists, *ctx.others = inputs
    ctx.learned, ctx.count = [n for n, x in enumerate(tensors) if x.requires_grad], len(tensors)
    ctx.save_for_backward(*output, q, k, v, *tensors, *lists)
    ctx.set_materialize_grads(False)


def _derivative(ctx: Any, do: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    o, lse, q, k, v, *rest = ctx.saved_tensors
    tensors, lists, do = rest[: ctx.count], rest[ctx.count :], torch.zeros_like(o) if do is None else do
    dq, dk, dv, *sums = backward(do, dlse, o, lse, ctx.learned, q, k, v, tensors, lists, *ctx.others)
    by_position = {n: x.to(tensors[n].dtype) for n, x in zip(ctx.learned, sums, strict=True)}
    # To torch, an empty list of integers is one of tensors.
    others: list[Any] = [[] if x == [] else None for x in ctx.others]
    return dq, dk, dv, [by_position.get(n) for n in range(ctx.count)], [None] * len(lists), *others


@_operator("list_blocks", "(Tensor[] given, SymInt queries, SymInt keys, int[] block, str? arch) -> Tensor[]")  # type: ignore[untyped-decorator]
def list_blocks(given: list[Tensor], queries: int, keys: int, block: list[int], arch: str | None) -> list[Tensor]:
    """The library's lists, from the counts and the indices of a BlockMask's partial blocks, and then its full ones."""
    listed = dict(zip(("counts", "indices", "full_counts", "full_indices"), given, strict=False))
    mask = ckdsl.block_mask(Sq=queries, Sk=keys, block=(block[0], block[1]), arch=target(arch, given), **listed)
    return [mask.by_rows, mask.by_keys]


def _empty_lists(given: list[Tensor], queries: int, keys: int, block: list[int], arch: str | None) -> list[Tensor]:
    (*leading, rows), columns = given[0].shape, cdiv(keys, block[1])
    return [given[0].new_empty((*leading, a, b + 1), dtype=torch.int32) for a, b in ((rows, columns), (columns, rows))]


forward.register_fake(results)
forward.register_autograd(_derivative, setup_context=_save)
backward.register_fake(lambda do, dlse, o, lse, learned, q, k, v, tensors, *_: _gradients(q, k, v, tensors, learned))
list_blocks.register_fake(_empty_lists)
