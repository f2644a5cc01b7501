"""The options that commands share, such as those that choose a kernel, its constants and its schedule."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import click

from ckdsl.cli import say, verbose
from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend import syntax
from ckdsl.runtime.devices import DEVICES
from ckdsl.runtime.module import KernelTemplate, Module, SourceWarning, load

_WORDS = {"true": True, "false": False, "none": None}


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


# An option that may be repeated, and may list several values with commas.
list_option = partial(click.option, multiple=True, callback=lambda context, option, items: split_list(items))
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Processes that build. By default one for each core."
)
device_option = click.option("--device", type=click.Choice(DEVICES), help="Insist on a GPU, or on the emulator.")
kernel_options = _together(
    click.argument("file"),
    click.option("--kernel", metavar="NAME", help="The kernel, if the file has several."),
    click.option("--schedule", metavar="NAME", help="One of the kernel's schedules."),
    click.option("-D", "defines", metavar="NAME=VALUE", multiple=True, help="Set a constant."),
    list_option("--with", "present", metavar="NAME", help="Pass this optional tensor."),
    verbose,
)
input_options = _together(
    list_option("--shape", "shapes", metavar="B=2,H=8,...", help="Sizes for the random inputs."),
    click.option("--input", "inputs", metavar="NAME=FILE.npy|NUMBER", multiple=True, help="One argument of a kernel."),
)


@dataclass(frozen=True)
class Selection:
    """The values of `kernel_options`, and of `input_options` if the command has those."""

    file: str
    kernel: str | None
    schedule: str | None
    defines: Sequence[str]
    present: Sequence[str]
    shapes: Sequence[str] = ()
    inputs: Sequence[str] = ()

    @cached_property
    def module(self) -> Module:
        return open_module(self.file)

    def templates(self) -> list[KernelTemplate]:
        """By default the kernels that the file defines, or if it has none those that it imports."""
        source = self.module.source
        if self.kernel is not None:
            source.kernel(self.kernel)
            return [self.module[self.kernel]]
        names = [item.name for item in source.items if isinstance(item, syntax.Kernel)] or source.kernels
        if not (templates := [self.module[name] for name in names]):
            raise ArgumentError(f"{source.path} has no kernel")
        return [each for each in templates if self.schedule in each.schedules] or templates

    def template(self) -> KernelTemplate:
        if len(templates := self.templates()) > 1:
            names = ", ".join(each.name for each in templates)
            raise ArgumentError(f"{self.module.source.path} has the kernels {names}; choose one with --kernel")
        return templates[0]

    def constants(self) -> dict[str, object]:
        """Those of -D. A size or an argument that it names would be made up all the same, so it is refused."""
        templates, texts = self.templates(), pairs(self.defines, "-D")
        known = [constant for template in templates for constant in template.declaration.constants]
        if unknown := sorted(texts.keys() - set(known)):
            names = " or ".join(template.name for template in templates)
            hint = did_you_mean(unknown[0], known) or "; a run takes sizes by --shape, and arguments by --input"
            raise ArgumentError(f"{names} has no constant '{unknown[0]}'{hint}")
        return {name: self.value(text) for name, text in texts.items()}

    def constants_and_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A constant may also be given among the shapes. A tensor's value is the path of its file."""
        texts = pairs(self.shapes, "--shape") | pairs(self.inputs, "--input")
        values = {name: self.value(text) for name, text in texts.items()}
        constants = {name: values.pop(name) for name in self.template().declaration.constants if name in values}
        return constants | self.constants(), values

    def value(self, text: str) -> object:
        """A number, a bool, None or one of the file's functions. Other text stays as it is, to name a type."""
        with contextlib.suppress(ValueError):
            return int(text, 0)
        with contextlib.suppress(ValueError):
            return float(text)
        return self.module[text] if text in self.module else _WORDS.get(text.lower(), text)

    def spare_sources(self, *outputs: Path | None) -> None:
        for path in outputs:
            if path and path.exists() and any(path.samefile(file.path) for file in self.module.source.with_imports()):
                raise ArgumentError(f"{path} is a source file; name another file to write")


def open_module(file: str) -> Module:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SourceWarning)
        module = load(file)
    for warning in caught:
        say("warning", warning.message)
    return module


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
