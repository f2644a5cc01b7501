"""Works around a fault of Inductor before torch 2.13.

If an operator writes two inputs of a graph that share their storage, Inductor gives it a copy of the second, taken at
the wrong offset. So we make that copy first. Two views that the graph itself takes of one input need none.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, mb_unwrap_functional_tensor

COPIES_WRONGLY = torch.__version__ < "2.13"


# Inductor would drop a plain clone, and then make its own.
_copy = torch.library.custom_op(
    "ckdsl::copy",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    mutates_args=(),
    schema="(Tensor x) -> Tensor",
)
_copy.register_fake(lambda x: x.new_empty(x.shape))


def guard_writes(operator: Any, written: Sequence[int]) -> None:
    """`written` gives the positions of the arguments that the operator writes."""

    def trace(
        mode: FunctionalTensorMode,
        overload: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Any:
        tensors = {at: x for at, x in enumerate(arguments) if at in written and x is not None}
        later = {at for at, x in tensors.items() for first, y in tensors.items() if first < at and _are_twins(x, y)}
        with mode:
            copies = {at: _copy(tensors[at]) for at in later}
        given = tuple(copies.get(at, x) for at, x in enumerate(arguments))
        results = mode.__torch_dispatch__(overload, types, given, options)
        with mode:
            for at, copy in copies.items():
                tensors[at].copy_(copy)
        return results

    if COPIES_WRONGLY and len(written) > 1:
        torch.library.register_torch_dispatch(operator, FunctionalTensorMode, trace)


def _are_twins(x: Tensor, y: Tensor) -> bool:
    """Whether they share their storage, and the graph does not know it."""
    inner = map(mb_unwrap_functional_tensor, (x, y))
    return not torch._C._is_alias_of(x, y) and bool(torch._C._is_alias_of(*inner))
