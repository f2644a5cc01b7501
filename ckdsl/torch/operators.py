"""The library's functions as custom operators. Each is pure: dropout's seed is one of its tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError
from ckdsl.runtime.helper import Helper
from ckdsl.torch.dispatch import Given, Operator, free_name, target
from ckdsl.torch.flops import count_flops
from ckdsl.torch.kernels import refuse_bound_gradients
from ckdsl.torch.visibility import mask_functions

DESCALES = ("q_descale", "k_descale", "v_descale")
_TENSORS = ("bias", "sink_logits", "seed", "seqlens_q", "seqlens_k", "alibi", *DESCALES)
_SPARSITY = ("blocks_by_rows", "blocks_by_keys", "key_indices")
_SCORES = {
    "scale": "float",
    "mask": "str",
    "window": "SymInt[]",
    "sink_tokens": "SymInt",
    "softcap": "float",
    "block_size": "int[]",
    "dropout": "float",
    "out_scale": "float",
    "deterministic": "bool",
    "arch": "str",
    "debug": "bool",
}
# These bear on no gradient, so the backward is not told of them.
_FORWARD_ONLY = {
    "out_dtype": "ScalarType",
    "max_seqlen_q": "SymInt",
    "max_seqlen_k": "SymInt",
    "pipeline": "str",
    "tile": "int[]",
    "pack_heads": "bool",
    "num_splits": "SymInt",
    "batch_invariant": "bool",
    "work_list": "bool",
}
_DIFFERENTIABLE = ("q", "k", "v", "bias", "sink_logits")
_GRADIENTS = ("dq", "dk", "dv", "dbias", "dsink")
_RESERVED = ("return_lse", "out", "do", "o", "lse", "dlse", "dbias", "dsink")


@dataclass(frozen=True)
class Form:
    """One of the library's attention functions."""

    name: str
    required: tuple[str, ...]  # queries, keys and values first
    optional: tuple[str, ...]
    ranks: tuple[int, ...]  # of the queries
    has_backward: bool = True


BATCH = Form("attention", ("q", "k", "v"), ("visible", *_TENSORS, "cache_batch_idx", *_SPARSITY), (4,))
VARLEN = Form(
    "attention_varlen",
    ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"),
    (*_TENSORS, "block_starts_q", "block_starts_k", *_SPARSITY),
    (3,),
)
PAGED = Form(
    "attention_paged",
    ("q", "k_pool", "v_pool", "block_table"),
    (*_TENSORS, "cu_seqlens_q", "kv_indptr", "kv_last_page_lens", "block_starts_q", *_SPARSITY),
    (3, 4),
    has_backward=False,
)


class AttentionOperators:
    """An operator that gives `(o, lse)`, and if the form has one, another for its backward."""

    def __init__(self, form: Form, functions: Mapping[str, Helper]) -> None:
        self.form, self._functions = form, functions
        refuse_bound_gradients(functions.values())
        self._unbound = {name: x for function in functions.values() for name, x in function.unbound().items()}
        optional, options = list(form.optional), dict(_SCORES)
        for name, parameter in self._unbound.items():
            if name in {*form.required, *form.optional, *_SCORES, *_FORWARD_ONLY, *_RESERVED}:
                raise ArgumentError(f"attention has an argument '{name}' of its own; rename this one", parameter.span)
            if parameter.dimensions is None:
                options[name] = "Scalar"
            else:
                optional.append(name)
        self.forward = Operator(
            *(free_name(form.name), form.required, optional, options | _FORWARD_ONLY, "(Tensor, Tensor)"),
            run=self._forward,
            trace=self._results,
            derivative=self._derivative if form.has_backward else None,
            takes_out=True,
        )
        for operator in (self.forward, self.forward.into):
            count_flops(cast(Operator, operator), products=(1, 1))
        if form.has_backward:
            self.backward = Operator(
                *(f"{self.forward.name}_backward", ("do", *form.required, "o", "lse"), ("dlse", *optional)),
                # Not a list, which autograd's own vmap cannot take apart. A gradient that is not asked for is empty.
                *(options | {"dbias": "bool", "dsink": "bool"}, f"({', '.join(['Tensor'] * len(_GRADIENTS))})"),
                run=self._backward,
                trace=lambda given: _in_order(_gradients(given)),
            )
            count_flops(self.backward, products=(3, 2))

    def _forward(self, given: Given) -> tuple[Tensor, Tensor]:
        o, lse = self._results(given)
        given.pop("deterministic", None)  # the forward always is
        getattr(ckdsl, self.form.name)(**self._for_library(given) | {"out": o, "lse": lse})
        return o, lse

    def _backward(self, given: Given) -> tuple[Tensor, ...]:
        if given.get("mask") == "causal":
            # The forward found the two diagonals to be one, perhaps by tensors that a hook has since copied apart.
            given |= {"mask": "top_left", "window": (given.get("window", (-1, -1))[0], 0)}
        given["do"] = dense_gradient(given["do"])
        gradients = _gradients(given)
        given["deterministic"] = given.get("deterministic") or torch.are_deterministic_algorithms_enabled()
        getattr(ckdsl, f"{self.form.name}_backward")(**self._for_library(given) | gradients)
        return _in_order(gradients)

    def _for_library(self, given: Given) -> Given:
        q = given["q"]
        given["arch"] = target(given.get("arch"), [q])
        arguments = {name: given.pop(name) for name in self._unbound if name in given}
        for option, function in self._functions.items():
            given[option] = function.bind(**{name: x for name, x in arguments.items() if name in function.hidden})
        if (visible := given.pop("visible", None)) is not None:
            if "mask_fn" in given or "keys_fn" in given:
                raise ArgumentError("'visible' takes the place of 'mask_fn' and 'keys_fn', so it cannot go with them")
            given |= mask_functions(visible, (*q.shape[:3], given["k"].shape[-2]), given["arch"])
        return given

    def _results(self, given: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        q, v = given["q"], given[self.form.required[2]]
        if q.ndim not in self.form.ranks or v.ndim < 3:
            ranks = " or ".join(map(str, self.form.ranks))
            raise ArgumentError(f"{self.form.name} takes {ranks} axes, but 'q' has {q.ndim} and the values {v.ndim}")
        is_packed = "cu_seqlens_q" in given
        dtype = given.get("out_dtype", torch.bfloat16 if q.itemsize == 1 else q.dtype)
        o = given["out"] if "out" in given else laid_out_like(q, v.shape[-2 if v.ndim == 5 else -1], dtype)
        lse = q.new_empty((q.shape[1], q.shape[0]) if is_packed else q.shape[:-1], dtype=torch.float32)
        if is_packed or "seqlens_q" in given:
            # The kernels leave rows outside every sequence alone, and junk there would reach the weights' gradients.
            if "out" not in given:
                o.zero_()
            lse.fill_(-math.inf)
        return o, lse

    def _derivative(
        self, given: Given, results: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Collection[str]
    ) -> dict[str, Tensor]:
        if others := [name for name in wanted if name not in _DIFFERENTIABLE]:
            raise ArgumentError(f"'{others[0]}' gets no gradient; detach it, or pass a term that is learned as 'bias'")
        (o, lse), (do, dlse) = results, gradients
        do = (torch.zeros_like(o) if do is None else do).to(given["q"].dtype)
        found = self.backward.call(
            {name: value for name, value in given.items() if name not in _FORWARD_ONLY}
            | {"do": do, "o": o, "lse": lse, "dlse": dlse, "dbias": "bias" in wanted, "dsink": "sink_logits" in wanted}
        )
        return dict(zip(_DIFFERENTIABLE, found, strict=True))


def dense_gradient(do: Tensor) -> Tensor:
    """The gradient of a sum repeats one element, and a copy costs less than the kernels for any strides."""
    return do.contiguous() if do.stride(-1) != 1 or 0 in do.stride() else do


def laid_out_like(x: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """Keeps the order of heads and tokens, so that undoing a transposed view copies nothing."""
    shape = (*x.shape[:-1], channels)
    if x.ndim == 4 and 0 < x.stride(1) < x.stride(2):
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=x.device)
    return x.new_empty(shape, dtype=dtype)


def _gradients(given: Mapping[str, Any]) -> dict[str, Tensor]:
    gradients = {f"d{name}": laid_out_like(given[name], given[name].shape[-1], given[name].dtype) for name in "qkv"}
    for name, source in (("dbias", "bias"), ("dsink", "sink_logits")):
        if given.get(name):
            gradients[name] = given[source].new_empty(given[source].shape)
    if any(name in given for name in ("cu_seqlens_q", "seqlens_q", "seqlens_k")):
        for gradient in gradients.values():
            gradient.zero_()
    return gradients


def _in_order(gradients: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    return tuple(gradients[name] if name in gradients else gradients["dq"].new_empty(0) for name in _GRADIENTS)


def _append(given: Given) -> None:
    given = {"v_new": None, "v_pool": None, **given, "arch": target(given.get("arch"), [given["k_pool"]])}
    if given["v_pool"] is not None and _share_pages(given["k_pool"], given["v_pool"]):
        # The library writes no array that overlaps another, so the values go in as a cache of keys would.
        values = {"k_new": given["v_new"], "k_pool": given["v_pool"], "k_descale": given.pop("v_descale", None)}
        given |= {"v_new": None, "v_pool": None}
        ckdsl.append_kv(**given | values | dict.fromkeys(("rope", "cos", "sin", "positions", "q")))
    ckdsl.append_kv(**given)


def _share_pages(k_pool: Tensor, v_pool: Tensor) -> bool:
    """Whether they are one array of pages from two starts, as in Transformers. Only the table keeps them apart."""
    is_dense = k_pool.ndim == v_pool.ndim == 4 and k_pool.is_contiguous() and v_pool.is_contiguous()
    return bool(is_dense and 0 < abs(k_pool.data_ptr() - v_pool.data_ptr()) < min(k_pool.nbytes, v_pool.nbytes))


APPEND = Operator(
    "append_kv",
    ("k_new", "k_pool"),
    (
        *("v_new", "v_pool", "block_table", "seqlens_k", "slot_mapping", "cu_seqlens", "kv_indptr", "cache_batch_idx"),
        *("cos", "sin", "positions", "q", "k_descale", "v_descale"),
    ),
    {"rope": "str", "mask": "str", "arch": "str", "debug": "bool"},
    "()",
    run=_append,
    trace=lambda given: None,
    written=("k_pool", "v_pool", "q"),
)


def _merged(given: Given) -> tuple[Tensor, Tensor]:
    return given["out"] if "out" in given else torch.empty_like(given["o1"]), torch.empty_like(given["lse1"])


def _merge(given: Given) -> tuple[Tensor, Tensor]:
    o, lse = _merged(given)
    ckdsl.merge_attention(**{**given, "arch": target(given.get("arch"), [o]), "out": o, "lse": lse})
    return o, lse


def _merge_derivative(
    given: Given, results: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Collection[str]
) -> dict[str, Tensor]:
    """Each side has the share exp(its lse - lse) of the result."""
    o, lse = results
    do, dlse = (torch.zeros_like(x) if grad is None else grad for x, grad in zip(results, gradients, strict=True))
    is_packed = given.get("packed", o.shape[:-1] != lse.shape) and o.ndim == 3
    found = {}
    for side in "12":
        own, own_lse = given[f"o{side}"], given[f"lse{side}"]
        share = torch.where(own_lse.isinf(), 0, (own_lse - lse).exp())
        by_rows = (share.T if is_packed else share)[..., None]
        pull = torch.where(by_rows == 0, 0, do.float() * (own.float() - o.float())).sum(-1)
        found[f"o{side}"] = (by_rows * do).to(own.dtype)
        found[f"lse{side}"] = share * ((pull.T if is_packed else pull) + dlse)
    return found


MERGE = Operator(
    *("merge_attention", ("o1", "lse1", "o2", "lse2"), (), {"packed": "bool", "arch": "str"}, "(Tensor, Tensor)"),
    run=_merge,
    trace=_merged,
    derivative=_merge_derivative,
    takes_out=True,
)
