"""ckdsl cache"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import click

from ckdsl.builds import cache, saved

MEGABYTE = 10**6
DAY_SECONDS = 24 * 60 * 60


@click.group("cache", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List or prune the cache of built kernels."""
    if context.invoked_subcommand is None:
        context.invoke(list_entries)


@command.command("list")
def list_entries() -> None:
    """List the entries, the most recently used first."""
    for entry in cache.entries():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        click.echo(f"{entry.path.stem[:16]}  {entry.size / MEGABYTE:7.2f} MB  last used {used}  {_contents(entry)}")
    click.echo(summary())


@command.command("prune")
@click.option("--max-size", type=click.FloatRange(0), metavar="MB", help="Keep at most this many megabytes.")
@click.option("--max-age", type=click.FloatRange(0), metavar="DAYS", help="Keep only what was used this recently.")
def prune(max_size: float | None, max_age: float | None) -> None:
    """Remove the least recently used entries: with no option, all of them."""
    if math.isnan((max_size or 0) + (max_age or 0)):
        raise click.BadParameter("a limit must be a number")
    if max_size is None and max_age is None:
        max_size = 0
    size, age = (math.inf if limit is None else limit for limit in (max_size, max_age))
    removed = cache.prune(max_bytes=size * MEGABYTE, max_age_seconds=age * DAY_SECONDS)
    click.echo(f"removed {_total(removed)}; left {summary()}")


def summary() -> str:
    return f"{_total(cache.entries())} in {cache.folder()}"


def _contents(entry: cache.Entry) -> str:
    try:
        build = saved.from_blobs(entry.peek() or {})
    except (KeyError, TypeError):
        return "damaged, or from another version"
    return f"{build.config.symbol} for {build.arch}"


def _total(entries: Sequence[cache.Entry]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    return f"{count} ({sum(entry.size for entry in entries) / MEGABYTE:.2f} MB)"
