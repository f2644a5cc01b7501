"""The `ckdsl` command."""

from __future__ import annotations

import importlib
import logging
import re
import sys
import traceback
from typing import Any

import click

from ckdsl.errors import CompilerBug, Error, did_you_mean

# Each is the `command` of the module of that name, which is imported only when it is needed.
COMMANDS = ("compile", "run", "check", "explain", "bench", "tune", "worker", "doctor", "cache")
BUG_STATUS = 70  # EX_SOFTWARE

log = logging.getLogger("ckdsl")


def say(kind: str, message: object) -> None:
    """Prints an error or a warning. On a terminal, its kind and its carets are in colour."""
    colour = "yellow" if kind == "warning" else "red"
    text = re.sub(r"(?m)(?<= )\^+$", lambda carets: click.style(carets[0], colour, bold=True), str(message))
    click.echo(f"{click.style(f'{kind}:', colour, bold=True)} {text}", err=True)


def _be_verbose(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("ckdsl: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        context.find_root().call_on_close(lambda: log.removeHandler(handler))
        context.find_root().call_on_close(lambda: log.setLevel(logging.NOTSET))


verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_be_verbose,
    help="Show each stage's time and the compiler's command.",
)


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing and (hint := did_you_mean(args[0], COMMANDS)):
            ctx.fail(f"there is no command '{args[0]}'{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Error as error:
            say("error", error)
        except OSError as error:
            say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        except MemoryError:
            say("error", "out of memory")
        except Exception as error:
            if log.isEnabledFor(logging.DEBUG):
                traceback.print_exc()
            bug = error if isinstance(error, CompilerBug) else CompilerBug(f"{type(error).__name__}: {error}")
            say("internal error", f"{bug}{'' if bug.folder else ' -v adds the traceback.'}")
            sys.exit(BUG_STATUS)
        sys.exit(1)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ckdsl")
@verbose
def main() -> None:
    """Compile, run and check .ckd kernels."""
