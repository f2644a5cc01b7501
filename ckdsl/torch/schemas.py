"""What every operator needs: a name, a schema, and a target for its tensors."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend import syntax
from ckdsl.frontend.elaborator import is_hidden
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.schedules import reachable

NAMESPACE = "ckdsl"


def target(arch: str | None, tensors: Iterable[object]) -> str | None:
    """Tensors on the CPU are computed there, unless the caller or the environment names another place."""
    if arch is not None or os.environ.get("CKDSL_DEVICE", "auto") not in ("", "auto"):
        return arch
    return None if any(isinstance(x, torch.Tensor) and x.is_cuda for x in tensors) else "cpu"


def free_name(stem: str) -> str:
    """Defining an operator again would change what its earlier users call."""
    names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
    return next(f"{NAMESPACE}::{name}" for name in names if not hasattr(getattr(torch.ops, NAMESPACE), name))


def hidden_parameters(function: Closure) -> list[syntax.Parameter]:
    """Those of a function, and of the helpers that it calls."""
    return [parameter for each in reachable(function) for parameter in each.parameters if is_hidden(parameter)]


class Schema:
    """An operator's parameters. torch takes tensors by position alone, so the optional ones follow the required."""

    def __init__(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        options: Mapping[str, str],
        written: Collection[str] = (),
    ) -> None:
        """`options` gives the type of each parameter that is not a tensor."""
        self.required, self.optional, self.options = tuple(required), tuple(optional), dict(options)
        self.tensors = (*required, *optional)
        self.written = written

    def text(self, returns: str) -> str:
        types = {name: f"Tensor({name}_!)" if name in self.written else "Tensor" for name in self.tensors}
        parameters = [
            *(f"{types[name]} {name}" for name in self.required),
            *(f"{types[name]}? {name}=None" for name in self.optional),
            "*",
            *(f"{kind}? {name}=None" for name, kind in self.options.items()),
        ]
        return f"({', '.join(parameters)}) -> {returns}"

    def split(self, function: str, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments by name, as the operator takes them."""
        options = {}
        for name, value in given.items():
            if name in self.options:
                if value is not None:
                    options[name] = value
            elif name not in self.tensors:
                hint = did_you_mean(name, [*self.tensors, *self.options])
                raise ArgumentError(f"ckdsl.torch.{function} has no option '{name}'{hint}")
            elif not isinstance(value, torch.Tensor) and (value is not None or name in self.required):
                raise ArgumentError(f"'{name}' must be a tensor, not {type(value).__name__}")
        return [given.get(name) for name in self.tensors], options

    def join(self, tensors: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """The operator's arguments by name, as the library takes them."""
        given = {name: tensor for name, tensor in zip(self.tensors, tensors, strict=False) if tensor is not None}
        for name, value in options.items():
            if value is not None:
                given[name] = tuple(value) if isinstance(value, list) else value
        return given
