"""What `compile` and `run` share: choosing a kernel, its constants and its schedule."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from ckdsl.cli import say, verbose
from ckdsl.errors import ArgumentError
from ckdsl.frontend import syntax
from ckdsl.runtime.module import Module, SourceWarning, load

F = TypeVar("F", bound=Callable[..., Any])

_WORDS = {"true": True, "false": False, "none": None}


# An option that may be repeated, and may list several values with commas.
list_option = partial(click.option, multiple=True, callback=lambda context, option, items: split_list(items))
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Processes that build. By default one for each core."
)


def kernel_options(command: F) -> F:
    for decorate in reversed(
        [
            click.argument("file"),
            click.option("--kernel", metavar="NAME", help="The kernel, if the file has several."),
            click.option("--schedule", metavar="NAME", help="One of the kernel's schedules."),
            click.option("-D", "defines", metavar="NAME=VALUE", multiple=True, help="Set a constant."),
            click.option("--with", "optional", metavar="NAME", multiple=True, help="Pass this optional tensor."),
            verbose,
        ]
    ):
        command = decorate(command)
    return command


def open_module(file: str) -> Module:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SourceWarning)
        module = load(file)
    for warning in caught:
        say("warning", warning.message)
    return module


def own_kernels(module: Module) -> list[str]:
    """The kernels that the file defines, or if it has none those that it imports."""
    return [item.name for item in module.source.items if isinstance(item, syntax.Kernel)] or module.source.kernels


def select_kernels(module: Module, kernel: str | None, schedule: str | None) -> list[str]:
    if kernel is not None:
        module.source.kernel(kernel)
        return [kernel]
    if not (names := own_kernels(module)):
        raise ArgumentError(f"{module.source.path} has no kernel")
    return [name for name in names if schedule in module[name].schedules] or names


def select_one_kernel(module: Module, kernel: str | None, schedule: str | None) -> str:
    name, *others = select_kernels(module, kernel, schedule)
    if others:
        raise ArgumentError(
            f"{module.source.path} has the kernels {', '.join([name, *others])}; choose one with --kernel"
        )
    return name


def spare_sources(module: Module, outputs: Iterable[Path]) -> None:
    for path in outputs:
        if path.exists() and any(path.samefile(file.path) for file in module.source.with_imports()):
            raise ArgumentError(f"{path} is a source file; name another file to write")


def split_list(items: Iterable[str]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",") if part.strip()]


def pairs(items: Iterable[str], option: str) -> dict[str, str]:
    found = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise ArgumentError(f"{option} takes NAME=VALUE, not '{item}'")
        found[name] = value
    return found


def literal_options(items: Iterable[str], option: str) -> dict[str, Any]:
    """Reads `tile=128,64` or `pipeline=qr`. A value is a Python literal, or else a name."""
    options: dict[str, Any] = pairs(items, option)
    for name, value in options.items():
        with contextlib.suppress(ValueError, SyntaxError):
            options[name] = ast.literal_eval(value)
    return options


def parse_value(text: str, module: Module) -> object:
    """A number, a bool, None or one of the file's functions. Other text stays as it is, to name a type."""
    with contextlib.suppress(ValueError):
        return int(text, 0)
    with contextlib.suppress(ValueError):
        return float(text)
    return module[text] if text in module else _WORDS.get(text.lower(), text)


def parse_constants(defines: Iterable[str], module: Module) -> dict[str, object]:
    return {name: parse_value(text, module) for name, text in pairs(defines, "-D").items()}


def constant_names(module: Module, kernel: str) -> list[str]:
    return [constant.name for constant in module.source.kernel(kernel)[0].constants]
