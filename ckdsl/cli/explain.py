"""ckdsl explain"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ckdsl.cli import options
from ckdsl.explain import Explanation, to_html, to_summary


@click.command("explain")
@options.kernel_options
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="PAGE.html", help="Also draw it, as a page.")
def command(arch: str | None, output: Path | None, **given: Any) -> None:
    """Show what the compiler made of one kernel of FILE, and what limits it. No GPU is needed."""
    chosen = options.Selection(**given)
    template = chosen.template()
    chosen.spare_sources(output)
    kernel = template.specialize(arch=arch, schedule=chosen.schedule, present=chosen.present, **chosen.constants())
    explanation = Explanation(kernel)
    click.echo(to_summary(explanation))
    if output is not None:
        sources = {each.path: each.text for each in chosen.module.source.with_imports()}
        output.write_text(to_html(explanation, sources), encoding="utf-8")
        click.echo(f"wrote {output}")
