"""Captures a mod with Dynamo, on scalars, and hoists out of it whatever is the same for every score.

    before:   lambda score, b, h, i, j: score + log_slopes.exp()[h] * (j - i)
    after:    x0 = log_slopes.exp()               run by torch at each call, under its autograd
              score + x0[h] * (j - i)             translated, once

Dynamo's guards decide when to capture again, and it lifts the tensors that a mod closes over into arguments.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.variables import higher_order_ops
from torch._higher_order_ops.base_hop import BaseHOP
from torch._higher_order_ops.utils import setup_compilation_env
from torch.overrides import TorchFunctionMode

from ckdsl.errors import ArgumentError

Mod = Callable[..., Any]
_COPIES = itertools.count()


@dataclass(eq=False)
class Body:
    """The part of a mod that runs for each score. It takes the mod's own arguments, and then the hoisted values."""

    graph: fx.GraphModule
    hoisted: fx.GraphModule
    translations: dict[object, str] = field(default_factory=dict)
    constants: set[tuple[int, ...]] = field(default_factory=set)  # the hoisted integers that have their own text


@dataclass(frozen=True)
class Captured:
    body: Body
    values: Sequence[Any]  # tensors and numbers


def capture(mod: Mod, is_score: bool, inputs: Sequence[Tensor]) -> Tensor:
    """A token for `captured_by`. It is a tensor, so that it can pass between two nodes of a compiled graph."""
    if not callable(mod):
        raise ArgumentError(f"'{_name(is_score)}' must be a function, not {type(mod).__name__}")
    if torch.compiler.is_dynamo_compiling():
        return _call_on_scalars(mod, _scalars(is_score, inputs))
    if torch.compiler.is_exporting():  # without Dynamo, which torch's own higher-order operators then start as we do
        with setup_compilation_env() as backend:
            compiled = torch.compile(_call_on_scalars, backend=backend, fullgraph=True)
            return compiled(mod, _scalars(is_score, inputs))
    # Mods that `and_masks` makes share their code, so it may be captured any number of times.
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    kind: Any = mod.__code__ if hasattr(mod, "__code__") else type(mod)
    try:
        with torch._dynamo.config.patch(specialize_float=True, **limits):
            return _compiled(kind)(mod, _kept_scalars(is_score, inputs[0].device))
    except torch._dynamo.exc.TorchDynamoException as error:
        raise ArgumentError(f"torch cannot trace '{_name(is_score)}': {error}") from error


def captured_by(token: Tensor) -> Captured | None:
    """None while Dynamo only asks for the shapes of results."""
    return getattr(token, "captured", None)


def _name(is_score: bool) -> str:
    return "score_mod" if is_score else "mask_mod"


def _scalars(is_score: bool, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    positions = [inputs[0].new_empty((), dtype=torch.int64) for _ in "bhij"]
    # Dynamo keeps the backward of an autograd.Function only if the score needs a gradient, as these sums then do.
    score = [torch.stack([x[:0].float().sum() for x in inputs]).sum()] if is_score else []
    return (*score, *positions)


@functools.cache
def _kept_scalars(is_score: bool, device: torch.device) -> tuple[Tensor, ...]:
    with torch.inference_mode(False), torch._subclasses.fake_tensor.unset_fake_temporarily():
        scalars = _scalars(is_score, [torch.empty(0, device=device)])
        return tuple(x.requires_grad_(x.is_floating_point()) for x in scalars)


@functools.cache
def _compiled(kind: object) -> Callable[..., Tensor]:
    """Dynamo learns for each function's name which integers change. With a copy each, mods do not teach one another."""
    code = _call_on_scalars.__code__.replace(co_name=f"capture_{next(_COPIES)}")
    return torch.compile(FunctionType(code, globals()), backend="eager", fullgraph=True)  # type: ignore[no-any-return]


def _call_on_scalars(mod: Mod, scalars: tuple[Tensor, ...]) -> Tensor:
    def body(*arguments: Tensor) -> Tensor:
        result = mod(*[x.clone() for x in arguments])  # as in `score += bias`, it may write them
        return result.clone() if isinstance(result, Tensor) else torch.full((), result)

    return _CAPTURE(body, *scalars, scalars=scalars)


class IndexByTensors(TorchFunctionMode):  # type: ignore[misc]
    """Makes `x[i]` a gather. For an index with no axes, torch would read its value on the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        x, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        if not any(isinstance(part, Tensor) for part in index):
            return func(*args)
        if not all(isinstance(part, Tensor) for part in index):
            x = x[tuple(slice(None) if isinstance(part, Tensor) else part for part in index)]
        kept = [part for part in index if not isinstance(part, int | torch.SymInt)]
        gathers: list[Tensor | None] = []
        for part in kept:
            gathers += [part] if isinstance(part, Tensor) else [None] * (x.ndim - len(kept) + 1 if part is ... else 1)
        return torch.ops.aten.index(x, gathers)


class _Capture(BaseHOP):  # type: ignore[misc]
    """A higher-order operator, so Dynamo hands it its first argument as a graph. It never reaches a backend."""

    def __init__(self) -> None:
        super().__init__("ckdsl_capture")

    def __call__(self, graph: fx.GraphModule, *operands: Any, scalars: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not isinstance(graph, fx.GraphModule):
            raise ArgumentError("flex_attention traces its mods with Dynamo, which is switched off")
        if "body" not in graph.meta:
            roles = [next((n for n, x in enumerate(scalars) if x is operand), None) for operand in operands]
            graph.meta["body"] = _split(graph, roles, len(scalars))
        token, body = scalars[0].new_empty(()), graph.meta["body"]
        with IndexByTensors():
            token.captured = Captured(body, body.hoisted.forward(*operands))
        return (token,)


class _CaptureVariable(higher_order_ops.BaseHOPVariable):  # type: ignore[misc]
    """How Dynamo traces that operator."""

    supports_aliasing = True  # a mod may read two views of one tensor

    def _call_function(self, *arguments: Any, **keywords: Any) -> Any:
        with IndexByTensors():
            return super()._call_function(*arguments, **keywords)


_CAPTURE = _Capture()
higher_order_ops._hop_name_to_variable_class[_CAPTURE.__name__] = _CaptureVariable


def _split(whole: fx.GraphModule, roles: Sequence[int | None], count: int) -> Body:
    """`roles` says which of the mod's `count` arguments each operand is, if any."""
    inner, outer = fx.Graph(), fx.Graph()
    arguments = [inner.placeholder(f"argument_{n}") for n in range(count)]
    inside: dict[fx.Node, fx.Node] = {}
    outside: dict[fx.Node, fx.Node] = {}
    passed: list[fx.Node] = []
    varying: set[fx.Node] = set()
    literals: set[fx.Node] = set()

    def take(node: fx.Node) -> fx.Node:
        if node not in inside:
            with inner.inserting_after([*arguments, *map(inside.__getitem__, passed)][-1]):
                inside[node] = inner.placeholder(f"hoisted_{len(passed)}")
            passed.append(node)
        return inside[node]

    for node, role in zip(whole.graph.find_nodes(op="placeholder"), roles, strict=True):
        outside[node] = outer.node_copy(node)
        if role is not None:
            inside[node] = arguments[role]
            varying.add(node)
    for node in (node for node in whole.graph.nodes if node.op not in ("placeholder", "output")):
        if varying.intersection(node.all_input_nodes):
            inside[node] = inner.node_copy(node, take)
            varying.add(node)
            continue
        outside[node] = outer.node_copy(node, outside.__getitem__)
        # A literal costs no argument. Nodes with no value, such as a change of grad mode, belong to both parts.
        if getattr(node.meta.get("example_value"), "ndim", 0) == 0 and literals.issuperset(node.all_input_nodes):
            literals.add(node)
            inside[node] = inner.node_copy(node, inside.__getitem__)
    inner.output(take(whole.graph.output_node().args[0][0]))
    outer.output([outside[node] for node in passed])
    outer.eliminate_dead_code()
    return Body(fx.GraphModule(whole, inner), fx.GraphModule(whole, outer))
