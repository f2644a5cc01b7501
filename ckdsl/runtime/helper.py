"""A `fn` as Python sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend.elaborator import is_hidden
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.schedules import reachable
from ckdsl.frontend.syntax import Parameter


@dataclass(frozen=True, eq=False)
class Helper:
    """A function to pass as a kernel's constant, with values for its keyword-only parameters."""

    closure: Closure
    arguments: Mapping[str, object] = field(default_factory=dict)
    hidden: Mapping[str, Parameter] = field(default_factory=dict)  # its keyword-only parameters, and its helpers'

    @staticmethod
    def of(closure: Closure) -> Helper:
        parameters = [parameter for definition in reachable(closure) for parameter in definition.parameters]
        return Helper(closure, {}, {each.name: each for each in parameters if is_hidden(each)})

    def unbound(self) -> dict[str, Parameter]:
        return {name: parameter for name, parameter in self.hidden.items() if name not in self.arguments}

    def bind(self, /, **arguments: object) -> Helper:
        """The same function with these arguments. They are passed at each launch, so nothing is compiled again."""
        for name in arguments:
            if name not in self.hidden:
                definition, hint = self.closure.definition, did_you_mean(name, self.hidden)
                message = f"'{definition.name}' has no keyword-only parameter '{name}'{hint}"
                raise ArgumentError(message, definition.span)
        return Helper(self.closure, {**self.arguments, **arguments}, self.hidden)

    def __call__(self, /, *arguments: object, **keywords: object) -> NoReturn:
        name = self.closure.definition.name
        raise ArgumentError(f"'{name}' is a fn, which only a kernel can call; pass it as one of a kernel's constants")

    def __repr__(self) -> str:
        return f"<ckdsl fn {self.closure.definition.name}>"
