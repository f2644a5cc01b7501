"""ckdsl check"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial

import click

from ckdsl.cli import options, say, verbose
from ckdsl.errors import CompileError, Error
from ckdsl.frontend import SourceModule, syntax
from ckdsl.frontend.elaborator import is_optional
from ckdsl.ir.directives import Schedule
from ckdsl.runtime.devices import ARCHS


@click.command("check")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@verbose
def command(files: tuple[str, ...]) -> None:
    """Check the types and shapes of every kernel, with its default constants, and every schedule's names."""
    failed = False
    for file in files:
        try:
            source = options.open_module(file).source
            errors = list(_check(source)) if source.items else [CompileError(f"{file} defines nothing")]
        except Error as error:
            errors = [error]
        for message in {(error.span, error.message): str(error) for error in reversed(errors)}.values():
            say("error", message)
        if not errors:
            click.echo(f"{click.format_filename(file)}: ok")
        failed = failed or bool(errors)
    sys.exit(1 if failed else 0)


def _check(source: SourceModule) -> Iterator[Error]:
    schedules = source.schedules()
    checks = [partial(schedules.check, written) for written in schedules.written.values()]
    checks += [partial(_check_kernel, source, item) for item in source.items if isinstance(item, syntax.Kernel)]
    for check in checks:
        try:
            check()
        except Error as error:
            yield error


def _check_kernel(source: SourceModule, kernel: syntax.Kernel) -> None:
    if unset := [constant.name for constant in kernel.constants if constant.default is None]:
        say("warning", f"{kernel.span}: '{kernel.name}' is not checked: {unset[0]} has no default")
        return
    tunings: list[Schedule] = [Schedule()]
    for name in source.schedules().names(source.kernel(kernel.name)[1]):
        for arch in ARCHS:
            schedule = source.schedule(kernel.name, name, arch)
            if all(schedule.constants != other.constants for other in tunings):
                tunings.append(schedule)
    for schedule in tunings:
        source.specialize(kernel.name, schedule=schedule)
    if optional := [parameter.name for parameter in kernel.parameters if is_optional(parameter)]:
        source.specialize(kernel.name, present=optional)
