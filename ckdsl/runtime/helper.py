"""A `fn` as Python sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend.elaborator import is_hidden
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.schedules import reachable


@dataclass(frozen=True, eq=False)
class Helper:
    """A function to pass as a kernel's constant, with values for its keyword-only parameters."""

    closure: Closure
    arguments: Mapping[str, object] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()  # its keyword-only parameters, and those of the helpers that it calls

    @staticmethod
    def of(closure: Closure) -> Helper:
        parameters = [parameter for definition in reachable(closure) for parameter in definition.parameters]
        return Helper(closure, {}, tuple(parameter.name for parameter in parameters if is_hidden(parameter)))

    def bind(self, /, **arguments: object) -> Helper:
        """The same function with these arguments. They are passed at each launch, so nothing is compiled again."""
        for name in arguments:
            if name not in self.hidden:
                raise ArgumentError(
                    f"'{self.closure.definition.name}' has no keyword-only parameter '{name}'"
                    + did_you_mean(name, self.hidden),
                    self.closure.definition.span,
                )
        return Helper(self.closure, {**self.arguments, **arguments}, self.hidden)

    def __call__(self, /, *arguments: object, **keywords: object) -> NoReturn:
        name = self.closure.definition.name
        raise ArgumentError(f"'{name}' is a fn, which only a kernel can call; pass it as one of a kernel's constants")

    def __repr__(self) -> str:
        return f"<ckdsl fn {self.closure.definition.name}>"
