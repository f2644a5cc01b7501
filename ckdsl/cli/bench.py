"""ckdsl bench"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ckdsl.cli import bench_counts, bench_gemm, verbose
from ckdsl.cli.options import pairs, split_list
from ckdsl.errors import ArgumentError, DeviceError, ToolchainError
from ckdsl.runtime import autotune_cache, devices
from ckdsl.runtime.driver import find_gpu

SECONDS_FOR_A_CASE = 0.2
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.group("bench", commands=[bench_gemm.command], invoke_without_command=True)
@click.option("-s", "--suite", "suites", metavar="NAME,...", multiple=True, help="These suites. By default all.")
@click.option("-k", "--case", "patterns", metavar="GLOB,...", multiple=True, help="Cases whose names hold a pattern.")
@click.option("--list", "lists", is_flag=True, help="Name the cases, and run nothing.")
@click.option("--pipeline", "pipelines", metavar="NAME,...", multiple=True, help="Also time these pipelines.")
@click.option("--schedule", "schedules", metavar="'LINE; ...'", multiple=True, help="Also time this schedule.")
@click.option(
    "--try", "tries", metavar="'NAME=VALUE ...'", multiple=True, help="Also time our call with these options."
)
@click.option("--no-rivals", "no_baselines", is_flag=True, help="Time ckdsl alone.")
@click.option("--build-only", is_flag=True, help="Build everything and check the results, but time nothing.")
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option(
    "--seconds", type=click.FloatRange(0), help=f"Spent timing, in all. By default {SECONDS_FOR_A_CASE} a case."
)
@click.option("-j", "--jobs", type=click.IntRange(1), help="Processes that build. By default one for each core.")
@click.option("--json", "json_path", type=_FILE, help="Write every figure to this file.")
@click.option("--plot", "plot_path", type=_FILE, help="Draw the ratios in this .png, .svg or .pdf file.")
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU.")
@verbose
@click.pass_context
def command(context: click.Context, /, arch: str | None, **options: Any) -> None:
    """Check the library's results on a GPU, and time it beside its baselines.

    For an AMD target, also count what each implementation executes in the emulator, which needs no GPU.
    """
    if context.invoked_subcommand is None:
        if not (arch and arch.startswith("gfx")) or _count_first(devices.choose_arch(arch, "auto"), options):
            _against_baselines(arch, **options)
    elif any(context.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in context.params):
        raise ArgumentError(f"put the options after '{context.invoked_subcommand}'; those before it are for the suites")


def _count_first(arch: str, options: dict[str, Any]) -> bool:
    """Prints an AMD target's counts, unless a GPU's suites are asked for. Gives whether a GPU is there to time them."""
    gpu = find_gpu()
    has_gpu = gpu is not None and gpu.arch == arch
    needs_gpu = [name for name in ("suites", "schedules", "tries", "plot_path", "build_only") if options[name]]
    if has_gpu and (needs_gpu or options["patterns"]):
        return True
    if needs_gpu:
        raise DeviceError(
            f"this machine has no {arch} GPU; counts take only -k, --list, --pipeline, --no-rivals and --json"
        )
    patterns, pipelines = split_list(options["patterns"]), split_list(options["pipelines"])
    json_path = None if has_gpu else options["json_path"]
    bench_counts.print_counts(arch, patterns, pipelines, not options["no_baselines"], options["lists"], json_path)
    return has_gpu


def _against_baselines(
    arch: str | None,
    suites: tuple[str, ...],
    patterns: tuple[str, ...],
    lists: bool,
    pipelines: tuple[str, ...],
    schedules: tuple[str, ...],
    tries: tuple[str, ...],
    no_baselines: bool,
    build_only: bool,
    rounds: int,
    seconds: float | None,
    jobs: int | None,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    for package in ["torch", *["matplotlib"] * bool(plot_path)]:
        if importlib.util.find_spec(package) is None:
            raise ToolchainError(f"this needs {package}: pip install 'ckdsl[bench]'")
    for path in (json_path, plot_path):
        if path and not path.parent.is_dir():
            raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"--plot writes .png, .svg or .pdf, not '{plot_path.name}'")

    from ckdsl.bench import results
    from ckdsl.bench.clock import Clock
    from ckdsl.bench.runner import Runner
    from ckdsl.bench.suites import select
    from ckdsl.tuning.building import local_pool

    cases = select(split_list(suites), split_list(patterns))
    if lists:
        click.echo("\n".join(cases))
        return
    implementations: dict[str, dict[str, Any]] = {"default": {}}
    implementations |= {name: {"pipeline": name} for name in split_list(pipelines)}
    implementations |= {text: {"schedule": text} for text in schedules if text.strip()}
    implementations |= {text: literal_options(text.split(), "--try") for text in tries if text.strip()}
    device, machine = _machine(arch)
    runner = Runner(device, implementations, not no_baselines)

    start = time.perf_counter()
    click.echo(f"building for {len(cases)} cases", err=True)
    with local_pool(jobs) as pool:
        runner.build(cases.values(), pool, compiles_baselines=build_only)
    click.echo(f"built in {time.perf_counter() - start:.1f} s", err=True)

    clock = None if build_only else Clock(device)
    budget = SECONDS_FOR_A_CASE if seconds is None else seconds / len(cases)
    click.echo(f"{', '.join(f'{name} {value}' for name, value in machine.items())}\n\n{results.heading()}")
    found = []
    for name, case in cases.items():
        found.append(runner.run(name, case, clock, rounds, budget))
        click.echo("\n".join(results.rows(found[-1])))
        if json_path:  # after each case, so that a run that is cut short keeps what it had
            json_path.write_text(json.dumps(results.as_json(found, machine), indent=1), encoding="utf-8")
    click.echo("\n".join(["", *results.summary(found)]))
    click.echo(f"{len(found)} cases in {time.perf_counter() - start:.1f} s", err=True)
    if plot_path:
        from ckdsl.bench import plot

        plot.save(found, machine["device"], plot_path)
    if not all(result.is_right for result in found):
        sys.exit(1)


def literal_options(items: Iterable[str], option: str) -> dict[str, Any]:
    """Reads `tile=128,64` or `pipeline=qr`. A value is a Python literal, or else a name."""
    options: dict[str, Any] = pairs(items, option)
    for name, value in options.items():
        with contextlib.suppress(ValueError, SyntaxError):
            options[name] = ast.literal_eval(value)
    return options


def _machine(arch: str | None) -> tuple[str, dict[str, str]]:
    """torch's name for the GPU, and what a reader needs to know of the machine."""
    import torch

    arch = devices.choose_arch(arch, "gpu")
    gpu = devices.choose_device(arch, "gpu")
    if isinstance(gpu, str) or not torch.cuda.is_available():
        raise DeviceError("the suites need a GPU, and a build of torch that can use it")
    torch.cuda.set_device(gpu.ordinal)
    machine = {"device": devices.describe_device(gpu, arch), "torch": str(torch.__version__)}
    if autotune_cache.current():
        machine["tuned by"] = str(autotune_cache.path())
    return f"cuda:{gpu.ordinal}", machine | {
        "MIOpen" if torch.version.hip else "cuDNN": str(torch.backends.cudnn.version())
    }
