"""ckdsl bench --arch gfx..."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Sequence
from pathlib import Path

import click

from ckdsl.errors import ArgumentError, did_you_mean


def print_counts(
    arch: str,
    patterns: Sequence[str],
    pipelines: Sequence[str],
    with_baselines: bool,
    lists: bool,
    json_path: Path | None,
) -> None:
    from ckdsl.backends.rocm.toolchain import find_toolchain
    from ckdsl.bench.counts import table, triton_baseline
    from ckdsl.bench.counts.problems import PROBLEMS

    for pattern in patterns:
        if not fnmatch.filter(PROBLEMS, f"*{pattern}*"):
            hint = did_you_mean(pattern, PROBLEMS) or f"; there are {', '.join(PROBLEMS)}"
            raise ArgumentError(f"no counted case matches '{pattern}'{hint}")
    names = [name for name in PROBLEMS if any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns or [""])]
    if lists:
        click.echo("\n".join(names))
        return
    if json_path and not json_path.parent.is_dir():
        raise ArgumentError(f"cannot write {json_path}: there is no folder {json_path.parent}")
    versions = {"compiler": find_toolchain().hipcc.version, "Triton": triton_baseline.version() or "is not installed"}
    click.echo(f"{arch}; {'; '.join(f'{name} {value}' for name, value in versions.items())}")
    click.echo(f"{table.LEGEND}\n\n{table.heading()}")
    if with_baselines:
        click.echo("ckdsl: baselines are built once and cached; each of stock CK's takes half a minute", err=True)
    cases = {}
    for name in names:
        comparison = table.compare(PROBLEMS[name], arch, pipelines, with_baselines)
        click.echo("\n".join(table.rows(name, comparison)))
        cases[name] = comparison.as_json()
        if json_path:
            record = {"version": table.FORMAT_VERSION, "kind": "counts", "arch": arch, **versions, "cases": cases}
            json_path.write_text(json.dumps(record, indent=1), encoding="utf-8")
