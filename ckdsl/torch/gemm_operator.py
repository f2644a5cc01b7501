"""`ckdsl.gemm` as a custom operator."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import ckdsl
from ckdsl.errors import ArgumentError
from ckdsl.torch.dispatch import Given, Operator, target

_FACTORS = ("a_scale", "b_scale", "b_zero")


def _result(given: Given) -> Tensor:
    a, b = given["a"], given["b"]
    if "out" in given:
        return given["out"]
    if min(a.ndim, b.ndim) < 2:
        raise ArgumentError(f"'a' and 'b' must have at least 2 axes, not {a.ndim} and {b.ndim}")
    try:
        batch = () if "cu_rows" in given else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        raise ArgumentError(f"the batch axes of 'a' {a.shape} and 'b' {b.shape} do not broadcast") from None
    is_exact = a.dtype is torch.int8 and not any(name in given for name in (*_FACTORS, "bias"))
    usual = torch.int32 if is_exact else torch.float16 if a.itemsize == 1 else a.dtype
    make = a.new_zeros if "cu_rows" in given else a.new_empty  # rows outside every group are not written
    return make((*batch, a.shape[-2], b.shape[-1]), dtype=given.get("out_dtype", usual))


def _multiply(given: Given) -> Tensor:
    c = _result(given)
    ckdsl.gemm(**{**given, "arch": target(given.get("arch"), [c]), "out": c})
    return c


def _derivative(
    given: Given, results: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Collection[str]
) -> dict[str, Tensor]:
    a, b, arch, dc = given["a"], given["b"], given.get("arch"), gradients[0]
    if a.itemsize == 1 or b.itemsize == 1 or any(name in given for name in _FACTORS):
        raise ArgumentError("gemm has a derivative only for f32, f16 or bf16 operands with no scales")
    if "cu_rows" in given and set(wanted) != {"a"}:
        raise ArgumentError("with 'cu_rows', only 'a' gets a gradient")
    dc, found = torch.zeros_like(results[0]) if dc is None else dc, {}
    if "a" in wanted:
        found["a"] = GEMM.call({"a": dc.to(b.dtype), "b": b.mT, "cu_rows": given.get("cu_rows"), "arch": arch})
    if "b" in wanted:
        # One product over all the rows, where they share `b`.
        left, right = (a.flatten(0, -2), dc.flatten(0, -2)) if b.ndim == 2 else (a, dc)
        found["b"] = GEMM.call({"a": left.mT, "b": right.to(a.dtype), "arch": arch})
    if "bias" in wanted:
        found["bias"] = dc.sum(-2, dtype=torch.float32)
    return {name: x.sum_to_size(given[name].shape).to(given[name].dtype) for name, x in found.items()}


def _flops(a: Tensor, b: Tensor, *rest: Any, out_val: Tensor | None = None, **_: Any) -> int:
    depth = a.shape[-1] * (2 if a.dtype is torch.uint8 else 1)
    return int(2 * depth * (rest[0] if out_val is None else out_val).numel())


GEMM = Operator(
    *("gemm", ("a", "b"), (*_FACTORS, "bias", "cu_rows")),
    *({"out_dtype": "ScalarType", "b_format": "str", "split_k": "int", "arch": "str", "debug": "bool"}, "Tensor"),
    run=_multiply,
    trace=_result,
    derivative=_derivative,
    takes_out=True,
)
register_flop_formula([x.overload.overloadpacket for x in (GEMM, cast(Operator, GEMM.into))], get_raw=True)(_flops)
