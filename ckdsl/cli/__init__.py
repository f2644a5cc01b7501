"""The `ckdsl` command."""

from __future__ import annotations

import importlib
import logging
import sys
import traceback
from typing import Any

import click

from ckdsl.errors import Error

# Each is the `command` of the module of that name, which is imported only when it is needed.
COMMANDS = ("compile", "run", "check", "bench", "doctor", "cache")
BUG_STATUS = 70  # EX_SOFTWARE

log = logging.getLogger("ckdsl")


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

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Error as error:
            click.echo(f"error: {error}", err=True)
        except OSError as error:
            click.echo(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", err=True)
        except MemoryError:
            click.echo("error: out of memory", err=True)
        except Exception as error:
            if log.isEnabledFor(logging.DEBUG):
                traceback.print_exc()
            click.echo(f"internal error: {type(error).__name__}: {error}", err=True)
            click.echo(
                "This is a bug in ckdsl, not in your program. Please report it, with the output of -v.", err=True
            )
            sys.exit(BUG_STATUS)
        sys.exit(1)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ckdsl")
@verbose
def main() -> None:
    """Compile, run and check .ckd kernels."""
