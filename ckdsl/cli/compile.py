"""ckdsl compile"""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Any

import click

from ckdsl.backends.cxx.text import identifier
from ckdsl.builds.pools import ThreadPool
from ckdsl.cli import options
from ckdsl.errors import ArgumentError
from ckdsl.ir.printer import to_text
from ckdsl.runtime.kernel import Kernel
from ckdsl.targets import TARGETS

EMITS: tuple[str, ...] = ("ir", "after=PASS", "schedule", "source", "asm", "object", "header", "library")


def _check_emit(context: click.Context, option: click.Parameter, emit: str | None) -> str | None:
    known = EMITS
    if emit is not None and emit.startswith("after="):
        from ckdsl.lowering import passes

        known = tuple({f"after={step.__name__}": None for target in TARGETS.values() for step in passes(target)})
    return emit and str(click.Choice(known).convert(emit, option, context))


@click.command("compile")
@options.kernel_options
@options.list_option("--arch", "archs", metavar="ARCH", help="A target. Repeat it, or list several with commas.")
@click.option(
    "--emit", metavar="WHAT", callback=_check_emit, help=f"What to print, or with -o to save: {', '.join(EMITS)}."
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The file to write.")
@click.option("--name", "prefix", metavar="NAME", help="What a header's functions or a library's kernel are called.")
def command(archs: list[str], emit: str | None, output: Path | None, prefix: str | None, **given: Any) -> None:
    """Build FILE's kernels, and print the resources that they use. No GPU is needed.

    FILE may also be the FMHA dispatcher's config JSON, and then each config becomes a library.
    """
    chosen, file = options.Selection(**given), Path(given["file"])
    if file.suffix.lower() == ".json":
        from ckdsl.cli.compile_configs import compile_configs

        if chosen.kernel or chosen.schedule or chosen.defines or chosen.present or prefix:
            raise ArgumentError("--kernel, --schedule, -D, --with and --name are for .ckd files, not for configs")
        compile_configs(file, archs, emit, output)
        return
    chosen.spare_sources(output)
    templates, constants = chosen.templates(), chosen.constants()
    names = [template.name for template in templates]
    emit = emit or ("object" if output else None)
    targets: list[str | None] = [*dict.fromkeys(archs)] or ["cpu" if emit == "ir" else None]
    kernels = []
    for template, arch in itertools.product(templates, targets):
        own = {key: value for key, value in constants.items() if key in template.declaration.constants}
        kernels.append(template.specialize(arch=arch, schedule=chosen.schedule, present=chosen.present, **own))

    if prefix is not None and (emit not in ("header", "library") or len(names) > 1):
        raise ArgumentError("--name is for one kernel, with --emit header or --emit library")

    def make(each: Kernel) -> tuple[str | bytes | None, str]:
        # Headers for several targets can then be included together.
        return make_product(
            each, emit, f"{prefix or identifier(each.name)}_{each.arch}" if len(targets) > 1 else prefix
        )

    with ThreadPool() as pool:
        for each, (product, summary) in zip(kernels, pool.map(make, kernels), strict=True):
            tags = [each.name] * (len(names) > 1) + [each.arch] * (len(targets) > 1)
            path = _destination(each, output, tags, emit)
            prints = product is not None and path is None
            if summary or (prints and tags):
                click.echo(f"{each.name} for {each.arch}: {summary}".rstrip(), err=prints)
            if product is not None and path is not None:
                path.write_bytes(product if isinstance(product, bytes) else product.encode())
                click.echo(f"wrote {path}")
            elif prints:
                click.echo(product)
    if emit == "library":
        _save_library(kernels, prefix, file.stem, output or Path())


def _save_library(kernels: list[Kernel], name: str | None, stem: str, output: Path) -> None:
    from ckdsl.deploy.library import Library

    library, path = Library(), output / f"{stem}.ckdlib" if output.is_dir() else output
    for kernel in kernels:
        library.add(kernel, name)
    library.save(path)
    click.echo(f"wrote {path}")


def make_product(kernel: Kernel, emit: str | None, name: str | None = None) -> tuple[str | bytes | None, str]:
    """What was asked for, and the resources of the binary if that took one."""
    if emit == "ir":
        return to_text(kernel.function), ""
    if kernel.arch == "cpu":
        if emit is not None:
            raise ArgumentError(f"the interpreter has no {emit}; choose a GPU target with --arch, or use --emit ir")
        return None, "checked; the interpreter needs no build"

    from ckdsl import compiler

    if emit is not None and emit.startswith("after="):
        if (dump := compiler.dumps(*kernel.compiler_inputs).get(emit.removeprefix("after="))) is None:
            raise ArgumentError(f"{kernel.arch} does not run {emit.removeprefix('after=')}")
        return dump, ""
    if emit == "schedule":
        return to_text(compiler.lower(*kernel.compiler_inputs)), ""
    if emit == "source":
        return compiler.generate(*kernel.compiler_inputs), ""
    start = time.perf_counter()
    build = kernel.build
    used = build.resources
    scalars = f"{used.scalar_registers} scalar registers, " if used.scalar_registers else ""
    summary = (
        f"{used.waves} waves, {used.registers} registers, {scalars}"
        f"{used.shared_bytes} bytes of shared memory, {used.spilled_bytes} bytes spilled; "
        f"ready in {time.perf_counter() - start:.1f} s"
    )
    if emit == "header":
        from ckdsl.deploy.header import export_header

        return export_header(kernel, name), summary
    return (compiler.disassemble(build) if emit == "asm" else build.binary if emit == "object" else None), summary


def _destination(kernel: Kernel, output: Path | None, tags: list[str], emit: str | None) -> Path | None:
    if output is not None and not output.is_dir():
        return output.with_name(".".join([output.stem, *tags]) + output.suffix)
    if output is None and emit != "object":
        return None
    suffix = object_suffix(kernel.arch) if emit == "object" else "h" if emit == "header" else "txt"
    return (output or Path()) / f"{kernel.name}.{kernel.arch}.{suffix}"


def object_suffix(arch: str) -> str:
    return "co" if arch.startswith("gfx") else "cubin"
