"""ckdsl explain"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ckdsl.cli import inputs, options
from ckdsl.explain import Explanation, example, to_html, to_summary


@click.command("explain")
@options.kernel_options
@options.input_options
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="PAGE.html", help="Also draw it, as a page.")
def command(arch: str | None, output: Path | None, **given: Any) -> None:
    """Show what the compiler made of one kernel of FILE, and what limits it. No GPU is needed.

    An AMD kernel runs in the cycle model, on arguments that are made up unless --shape and --input give them.
    """
    chosen = options.Selection(**given)
    chosen.spare_sources(output)
    explanation = _explained(chosen, {"arch": arch, "schedule": chosen.schedule})
    click.echo(to_summary(explanation))
    if output is not None:
        sources = {each.path: each.text for each in chosen.module.source.with_imports()}
        output.write_text(to_html(explanation, sources), encoding="utf-8")
        click.echo(f"wrote {output}")


def _explained(chosen: options.Selection, place: dict[str, Any]) -> Explanation:
    template, (constants, values) = chosen.template(), chosen.constants_and_inputs()
    if all(isinstance(value, int | float) for value in values.values()):
        kernel = template.specialize(**place, present=chosen.present, **constants | values)
        if not values:
            return Explanation(kernel)
        try:
            arguments = example.arguments_for(kernel, values)
        except example.NeedsData:
            return Explanation(kernel)  # which says so
    else:
        _, constants, arguments = inputs.read_call(chosen, place)
    call = template.plan(**place, **constants | arguments)
    return Explanation(call.kernels()[0], call)
