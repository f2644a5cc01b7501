"""ckdsl compile"""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from ckdsl.cli import options
from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.ir.printer import to_text
from ckdsl.runtime.kernel import Kernel
from ckdsl.targets import TARGETS

EMITS = ("ir", "schedule", "source", "asm", "object")


@click.command("compile")
@options.kernel_options
@click.option(
    "--arch", "archs", metavar="ARCH", multiple=True, help="A target. Repeat it, or list several with commas."
)
@click.option("--emit", type=click.Choice(EMITS), help="What to print, or with -o to save.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The file to write.")
def command(
    file: str,
    kernel: str | None,
    schedule: str | None,
    defines: tuple[str, ...],
    optional: tuple[str, ...],
    archs: tuple[str, ...],
    emit: str | None,
    output: Path | None,
) -> None:
    """Build FILE's kernels, and print the resources that they use. No GPU is needed.

    FILE may also be the FMHA dispatcher's config JSON, and then each config becomes a library.
    """
    if Path(file).suffix.lower() == ".json":
        from ckdsl.cli.compile_configs import compile_configs

        if kernel or schedule or defines or optional:
            raise ArgumentError("--kernel, --schedule, -D and --with are for .ckd files; a config says all that itself")
        compile_configs(Path(file), options.split_list(archs), emit, output, lambda each: _make(each, emit)[0])
        return
    module = options.open_module(file)
    names = options.select_kernels(module, kernel, schedule)
    constants = options.parse_constants(defines, module)
    known = [constant for name in names for constant in options.constant_names(module, name)]
    if unknown := sorted(constants.keys() - set(known)):
        raise ArgumentError(f"{' or '.join(names)} has no constant '{unknown[0]}'{did_you_mean(unknown[0], known)}")
    emit = emit or ("object" if output else None)
    targets: list[str | None] = [*dict.fromkeys(options.split_list(archs))] or ["cpu" if emit == "ir" else None]
    kernels = []
    for name in names:
        own = {key: value for key, value in constants.items() if key in options.constant_names(module, name)}
        present = options.split_list(optional)
        kernels += [module[name].specialize(arch=arch, schedule=schedule, present=present, **own) for arch in targets]

    with ThreadPoolExecutor(min(len(kernels), os.cpu_count() or 1)) as pool:
        for each, (product, summary) in zip(kernels, pool.map(lambda k: _make(k, emit), kernels), strict=True):
            tags = [each.name] * (len(names) > 1) + [each.arch] * (len(targets) > 1)
            path = _destination(each, output, tags, isinstance(product, bytes))
            prints = product is not None and path is None
            if summary or (prints and tags):
                click.echo(f"{each.name} for {each.arch}: {summary}".rstrip(), err=prints)
            if product is not None and path is not None:
                path.write_bytes(product if isinstance(product, bytes) else product.encode())
                click.echo(f"wrote {path}")
            elif prints:
                click.echo(product)


def _make(kernel: Kernel, emit: str | None) -> tuple[str | bytes | None, str]:
    """What was asked for, and the resources of the binary if that took one."""
    if emit == "ir":
        return to_text(kernel.function), ""
    if kernel.arch == "cpu":
        if emit is not None:
            raise ArgumentError(f"the interpreter has no {emit}; choose a GPU target with --arch, or use --emit ir")
        return None, "checked; the interpreter needs no build"

    from ckdsl import compiler

    job = kernel.function, kernel.schedule, kernel.arch, kernel.variant
    if emit == "schedule":
        return to_text(compiler.lower(*job)), ""
    if emit == "source":
        return compiler.generate(*job), ""
    start = time.perf_counter()
    build = kernel.build
    used = build.resources
    summary = (
        f"{used.waves} waves, {used.registers} registers, {used.scalar_registers} scalar registers, "
        f"{used.shared_bytes} bytes of shared memory, {used.spilled_bytes} bytes spilled; "
        f"ready in {time.perf_counter() - start:.1f} s"
    )
    return (compiler.disassemble(build) if emit == "asm" else build.binary if emit == "object" else None), summary


def _destination(kernel: Kernel, output: Path | None, tags: list[str], is_binary: bool) -> Path | None:
    if output is not None and not output.is_dir():
        return output.with_name(".".join([output.stem, *tags]) + output.suffix)
    if output is None and not is_binary:
        return None
    suffix = "txt" if not is_binary else "co" if TARGETS[kernel.arch].vendor == "amd" else "cubin"
    return (output or Path()) / f"{kernel.name}.{kernel.arch}.{suffix}"
