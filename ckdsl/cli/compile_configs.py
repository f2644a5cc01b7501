"""ckdsl compile, for the FMHA dispatcher's config JSON."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from ckdsl.cli.compile import make_product, object_suffix
from ckdsl.errors import Error
from ckdsl.fmha.building import build_libraries
from ckdsl.fmha.config_json import Entry, read_configs
from ckdsl.fmha.features import Features
from ckdsl.fmha.jobs import example_jobs
from ckdsl.fmha.library import SUFFIX, FmhaDispatcherLib, library_path
from ckdsl.fmha.tiles import with_fitting_tile

_SUFFIXES = {"asm": "s", "source": "cpp", "header": "h"}


def compile_configs(file: Path, archs: Sequence[str], emit: str | None, output: Path | None) -> None:
    """Builds a library for each config. With `emit`, gives that product of each of its kernels instead."""
    entries = []
    for entry in read_configs(file, archs):
        if entry.excluded_by:
            click.echo(f"{entry.name}: left out by the profile {entry.excluded_by}", err=True)
        else:
            entries.append(entry)
    if emit in (None, "library"):
        _build(entries, output)
    else:
        for entry in entries:
            _emit(entry, str(emit), output)


def _build(entries: Sequence[Entry], output: Path | None) -> None:
    wanted = {library_path(entry.config, output, entry.name): entry for entry in entries}
    if output is not None and output.suffix == SUFFIX and wanted:
        if len(wanted) > 1:
            raise Error(f"each of these {len(wanted)} configs has a library of its own, so -o must name a folder")
        wanted = {output: entries[0]}
    failures = 0
    for path, error, seconds in build_libraries({path: entry.config for path, entry in wanted.items()}):
        title = f"{wanted[path].name} for {wanted[path].config.gfx_arch}"
        if error:
            failures += 1
            click.echo(f"{title}: {error}", err=True)
            continue
        click.echo(f"{title}: {_summary(FmhaDispatcherLib.load(path))}; ready in {seconds:.1f} s\nwrote {path}")
    if failures:
        raise Error(f"{failures} of {len(wanted)} configs did not build")


def _summary(library: FmhaDispatcherLib) -> str:
    spills = [build.resources.spilled_bytes for kernel in library.kernels.kernels for build in kernel.builds.values()]
    tile = "tile {}x{}, ".format(*library.features.tile) if library.features.tile else ""
    return f"{len(spills)} kernel{'s' * (len(spills) != 1)}, {tile}{max(spills, default=0)} bytes spilled"


def _emit(entry: Entry, emit: str, output: Path | None) -> None:
    def products(features: Features) -> dict[str | bytes | None, str]:
        kernels = [kernel for job in example_jobs(features) for plan in job.plans() for kernel in plan.kernels()]
        return {make_product(kernel, emit)[0]: kernel.name for kernel in kernels}

    arch = entry.config.gfx_arch
    for number, (product, kernel) in enumerate(with_fitting_tile(Features(entry.config), products).items()):
        name = f"{entry.name}.{arch}.{number}.{kernel}"
        if output is None and not isinstance(product, bytes):
            click.echo(name, err=True)
            click.echo(product)
            continue
        suffix = object_suffix(arch) if emit == "object" else _SUFFIXES.get(emit, "txt")
        path = (output or Path()) / f"{name}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(product if isinstance(product, bytes) else str(product).encode())
        click.echo(f"wrote {path}")
