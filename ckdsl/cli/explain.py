"""ckdsl explain"""

from __future__ import annotations

from pathlib import Path

import click

from ckdsl.cli import options
from ckdsl.explain import Explanation, to_html, to_summary


@click.command("explain")
@options.kernel_options
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="PAGE.html", help="Also draw it, as a page.")
def command(
    file: str,
    kernel: str | None,
    schedule: str | None,
    defines: tuple[str, ...],
    optional: tuple[str, ...],
    arch: str | None,
    output: Path | None,
) -> None:
    """Show what the compiler made of one kernel of FILE, and what limits it. No GPU is needed."""
    module = options.open_module(file)
    name = options.select_one_kernel(module, kernel, schedule)
    options.spare_sources(module, [output] if output else [])
    constants, present = options.parse_constants(defines, module), options.split_list(optional)
    explanation = Explanation(module[name].specialize(arch=arch, schedule=schedule, present=present, **constants))
    click.echo(to_summary(explanation))
    if output is not None:
        sources = {each.path: each.text for each in module.source.with_imports()}
        output.write_text(to_html(explanation, sources), encoding="utf-8")
        click.echo(f"wrote {output}")
