"""The .ckd source of captured mods, and the arguments that it takes.

A `score_mod` gives `score`. For a backward it also gives `slope` and `gradient`, which come from torch's autograd, so
`detach` and a custom backward mean what they do in torch. A `mask_mod` gives `mask`.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ckdsl.errors import ArgumentError
from ckdsl.torch.mods.capture import Body, Captured, IndexByTensors
from ckdsl.torch.mods.terms import KEYS, ROWS, SCORE, STORED, Term, UntranslatableError, bounds_of, type_of
from ckdsl.torch.mods.writer import Writer

LONGEST = 2**24  # of any axis of the scores. This bound lets most arithmetic on positions be done in i32
MOST_CONSTANTS = 3  # values of a mod's integers that get a build each, since a division by a constant is cheap
_EACH_SCORE = frozenset((ROWS, KEYS, SCORE))
_SIGNATURES = {"mask": "b h i j", "score": "s b h i j", "slope": "s b h i j", "gradient": "ds s b h i j"}


class _Argument(NamedTuple):
    """A hoisted value that is passed at each launch. A number that is not one of these is a constant of the text."""

    name: str
    dtype: torch.dtype | None  # None for an integer
    rank: int = 0
    needs_gradient: bool = False

    @property
    def declaration(self) -> str:
        sizes = ", ".join(f"_{self.name}_{axis}" for axis in range(self.rank))
        return f"{self.name}: i32" if self.dtype is None else f"{self.name}: {STORED[self.dtype]}[{sizes}]"


@dataclass
class Program:
    """The source names its tensors x0, x1 and so on, their gradients dx0 and so on, and its integers n0 and so on."""

    source: str = ""
    tensors: list[Tensor] = field(default_factory=list)
    integers: list[int] = field(default_factory=list)

    def add(self, captured: Captured, functions: tuple[str, ...]) -> None:
        integers = tuple(x for x in captured.values if isinstance(x, int | torch.SymInt))
        is_known = not any(isinstance(x, torch.SymInt) for x in integers)
        if is_known and len(captured.body.constants) < MOST_CONSTANTS:
            captured.body.constants.add(integers)
        try:
            self._add(captured, functions, passes_integers=not (is_known and integers in captured.body.constants))
        except (UntranslatableError, TypeError):
            # An integer stands in as a tensor, which some of torch's functions do not take.
            try:
                self._add(captured, functions, passes_integers=False)
            except UntranslatableError as error:
                raise ArgumentError(f"'{functions[0]}_mod' cannot run in a kernel: {error}") from None

    def _add(self, captured: Captured, functions: tuple[str, ...], passes_integers: bool) -> None:
        tensors, integers, operands = [*self.tensors], [*self.integers], list[Any]()
        for value in captured.values:
            if isinstance(value, Tensor):
                value = value.float() if value.dtype is torch.float64 else value
                if value.dtype not in STORED:
                    raise UntranslatableError(f"it reads a tensor of {value.dtype}")
                learns = "slope" in functions and value.requires_grad
                operands.append(_Argument(f"x{len(tensors)}", value.dtype, value.ndim, learns))
                tensors.append(value)
            elif passes_integers and type(value) in (int, torch.SymInt) and -LONGEST < value < LONGEST:
                operands.append(_Argument(f"n{len(integers)}", None))
                integers.append(value)
            else:
                operands.append(guard_scalar(value))
        self.source += _translation(captured, functions, tuple(operands))
        self.tensors, self.integers = tensors, integers


def _translation(captured: Captured, functions: tuple[str, ...], operands: tuple[Any, ...]) -> str:
    known, key = captured.body.translations, (functions, operands)
    if key in known:
        return known[key]
    shapes = tuple(tuple(map(_hint, getattr(value, "shape", ()))) for value in captured.values)
    if (key, shapes) not in known:
        # torch keeps its modes for each thread. A new one has none of the caller's: no tracer, autocast or no_grad.
        with ThreadPoolExecutor(1) as thread:
            text, reads_sizes = thread.submit(_translate, captured.body, functions, operands, shapes).result()
        known[(key, shapes) if reads_sizes else key] = text
        if not reads_sizes:
            return text
    for value in captured.values:
        for size in getattr(value, "shape", ()):
            guard_scalar(size)
    return known[key, shapes]


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _translate(
    body: Body, functions: tuple[str, ...], operands: Sequence[Any], shapes: Sequence[tuple[int, ...]]
) -> tuple[str, bool]:
    arguments = [x for x in operands if isinstance(x, _Argument)]
    learned = [x._replace(name=f"d{x.name}", dtype=torch.float32) for x in arguments if x.needs_gradient]
    text, reads_sizes = "", False
    for function in [*functions, *["gradient"] * bool(learned)]:
        writer = Writer()
        lines = _write(writer, body, function, operands, shapes) or ["return"]
        used = set(re.findall(r"\w+", " ".join(lines)))
        hidden = [x.declaration for x in arguments if x.name in used]
        hidden += [f"inout {x.declaration}" for x in learned if x.name in used]
        parameters = ", ".join([*_SIGNATURES[function].split(), *["*"] * bool(hidden), *hidden])
        text += f"fn {function}({parameters}):\n{textwrap.indent(chr(10).join(lines), '    ')}\n\n"
        reads_sizes |= writer.reads_sizes
    return text, reads_sizes


def _write(
    writer: Writer, body: Body, function: str, operands: Sequence[Any], shapes: Sequence[tuple[int, ...]]
) -> list[str]:
    def stand_in(term: Term, dtype: torch.dtype, needs_gradient: bool = False) -> Tensor:
        x = torch.empty(term.shape, dtype=dtype, device="meta", requires_grad=needs_gradient)
        writer.terms[x] = term
        return x

    def hoisted(x: _Argument, shape: tuple[int, ...]) -> Tensor:
        if x.dtype is None:
            return stand_in(Term(lambda _: x.name, "i32", bounds=(-LONGEST, LONGEST)), torch.int64)
        kind = type_of(x.dtype, bounds_of(x.dtype))
        form = "{}" if kind == STORED[x.dtype] else f"{kind}({{}})"
        at = lambda index: form.format(f"{x.name}[{', '.join(index) or '...'}]")  # noqa: E731
        term = Term(at, kind, shape, bounds_of(x.dtype), sizes=[f"{x.name}.shape[{n}]" for n in range(x.rank)])
        return stand_in(term, torch.float32 if kind == "f32" else x.dtype, x.needs_gradient and function == "gradient")

    def named(name: str) -> Term:
        return Term(lambda _: name, "i32", bounds=(0, LONGEST + 1024), varies=frozenset(name) & _EACH_SCORE)

    score, ds = (
        stand_in(
            replace(named(name), type="f32", varies=_EACH_SCORE), torch.float32, name == "s" and function == "slope"
        )
        for name in ("s", "ds")
    )
    own = [score] * (function != "mask") + [stand_in(named(name), torch.int64) for name in "bhij"]
    others = [hoisted(x, shape) if isinstance(x, _Argument) else x for x, shape in zip(operands, shapes, strict=True)]
    interpreter = fx.Interpreter(body.graph)  # the graph's own code would spell (-1) ** j as -1 ** j
    interpreter.extra_traceback = False
    with writer:
        with IndexByTensors():
            result = interpreter.run(*own, *others)
        if result.numel() != 1 or (function == "mask" and result.dtype is not torch.bool):
            wanted = "one bool" if function == "mask" else "one number"
            raise UntranslatableError(f"it must give {wanted}, and gives {result.dtype} of shape {tuple(result.shape)}")
        result = result.reshape(()) if result.ndim else result
        if function == "gradient":
            for x, tensor in zip(operands, others, strict=True):
                if isinstance(x, _Argument) and x.needs_gradient:
                    gradient = writer.term(_gradient(result, tensor, ds))
                    writer.add_into(f"d{x.name}", [None] * x.rank, frozenset(), gradient)
            return writer.lines()
        term = writer.term(_gradient(result, score, torch.ones_like(score)) if function == "slope" else result)
    text = term.read(to="bool" if function == "mask" else "f32")
    is_whole = function != "score" or SCORE in term.varies
    return writer.lines(f"return {text}" if is_whole else f"return broadcast({text}, s.shape)")


def _gradient(y: Tensor, x: Tensor, dy: Tensor) -> Tensor | float:
    found = torch.autograd.grad(y, x, dy, retain_graph=True, allow_unused=True)[0] if y.requires_grad else None
    return 0.0 if found is None else found
