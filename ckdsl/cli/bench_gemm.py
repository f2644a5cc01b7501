"""ckdsl bench gemm"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from ckdsl.bench import executables
from ckdsl.bench.gemm_sweep import DTYPE_NAMES, LAYOUTS, Bench, Sizes, edge_shapes
from ckdsl.cli import verbose
from ckdsl.cli.options import device_option
from ckdsl.errors import ArgumentError

DEFAULT_SHAPE = "3840,4096,2048"


@click.command("gemm")
@click.option("--shape", "shapes", metavar="M,N,K", multiple=True, help=f"A shape. By default {DEFAULT_SHAPE}.")
@click.option("--edges", is_flag=True, help="Sweep the shapes with a side from 1 to 16.")
@click.option("--largest", type=click.IntRange(1), default=8192, help="Keep the sweep to sizes up to this.")
@click.option("--dtype", type=click.Choice(DTYPE_NAMES), default="fp8", show_default=True)
@click.option("--layout", type=click.Choice(LAYOUTS), default="rcr", show_default=True, help="Of A, B and C.")
@click.option("--split-k", type=click.IntRange(1), help="Split K this many ways. By default ckdsl chooses.")
@click.option("--repeat", type=click.IntRange(1), default=10, show_default=True, help="Timed launches on a GPU.")
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU, else cpu.")
@device_option
@click.option(
    "--executables",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Time nothing, and write CK's benchmark_gemm_universal_* programs in this folder.",
)
@verbose
def command(
    shapes: tuple[str, ...],
    edges: bool,
    largest: int,
    dtype: str,
    layout: str,
    split_k: int | None,
    repeat: int,
    arch: str | None,
    device: str | None,
    folder: Path | None,
) -> None:
    """Check ckdsl.gemm against float64 and time it. Prints one line of JSON for each shape."""
    if folder is not None:
        if shapes or edges or split_k:
            raise ArgumentError("the executables take their own shape and split, as in -m=64 -split_k=2")
        click.echo("\n".join(map(str, executables.write(folder, arch, device, dtype, layout))))
        return
    chosen = [_parse_shape(text) for text in shapes or ([] if edges else [DEFAULT_SHAPE])]
    chosen += [sizes for sizes in edge_shapes() if edges and max(sizes) <= largest]
    bench = Bench(arch, device, dtype, layout)
    failures = 0
    for number, sizes in enumerate(chosen, 1):
        click.echo(f"[{number}/{len(chosen)}] M={sizes.m} N={sizes.n} K={sizes.k}", err=True)
        record = bench.record(sizes, split_k, repeat)
        failures += not record["ok"]
        click.echo(json.dumps(record))
    builds = f", from {len(bench.binaries)} builds" if bench.binaries else ""
    click.echo(f"{len(chosen) - failures} of {len(chosen)} shapes are right on {bench.runner}{builds}", err=True)
    if failures:
        sys.exit(1)


def _parse_shape(text: str) -> Sizes:
    parts = [part.strip() for part in text.replace("x", ",").split(",")]
    if len(parts) != 3 or not all(part.isdecimal() and len(part) < 11 and int(part) for part in parts):
        raise ArgumentError(f"--shape takes three positive integers, M,N,K, not '{text}'")
    return Sizes(*map(int, parts))
