"""ckdsl bench"""

from __future__ import annotations

import fnmatch
import importlib.util
import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ckdsl.builds.pools import ProcessPool
from ckdsl.cli import bench_gemm, verbose
from ckdsl.cli.options import jobs_option, list_option, literal_options
from ckdsl.errors import ArgumentError, DeviceError, ToolchainError, did_you_mean
from ckdsl.runtime import autotune_cache, devices
from ckdsl.runtime.driver import find_gpu

SECONDS_FOR_A_CASE = 0.2
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.group("bench", commands=[bench_gemm.command], invoke_without_command=True)
@list_option("-s", "--suite", "suites", metavar="NAME,...", help="These suites. By default all.")
@list_option("-k", "--case", "patterns", metavar="GLOB,...", help="Cases whose names hold a pattern.")
@click.option("--list", "lists", is_flag=True, help="Name the cases, and run nothing.")
@list_option("--pipeline", "pipelines", metavar="NAME,...", help="Also time these pipelines.")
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
@jobs_option
@click.option("--json", "json_path", type=_FILE, help="Write every figure to this file.")
@click.option("--plot", "plot_path", type=_FILE, help="Draw the ratios in this .png, .svg or .pdf file.")
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU.")
@verbose
@click.pass_context
def command(context: click.Context, /, **given: Any) -> None:
    """Check the library's results on a GPU, and time it beside its baselines.

    For an AMD target, also count what each implementation executes in the emulator, which needs no GPU.
    """
    if context.invoked_subcommand is None:
        options = Namespace(**given)
        if not (options.arch or "").startswith("gfx") or _count_first(options):
            _time_suites(options)
    elif any(context.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in context.params):
        raise ArgumentError(f"put the options after '{context.invoked_subcommand}'; those before it are for the suites")


def _count_first(options: Namespace) -> bool:
    """Prints an AMD target's counts, unless a GPU's suites are asked for. Gives whether a GPU is there to time them."""
    arch, gpu = devices.choose_arch(options.arch, "auto"), find_gpu()
    has_gpu = gpu is not None and gpu.arch == arch
    needs_gpu = options.suites or options.schedules or options.tries or options.plot_path or options.build_only
    if needs_gpu and not has_gpu:
        taken = "-k, --list, --pipeline, --no-rivals and --json"
        raise DeviceError(f"this machine has no {arch} GPU; counts take only {taken}")
    if not (has_gpu and (needs_gpu or options.patterns)):
        _print_counts(options, None if has_gpu else options.json_path)
    return has_gpu


def _print_counts(options: Namespace, json_path: Path | None) -> None:
    from ckdsl.backends.rocm.toolchain import find_toolchain
    from ckdsl.bench.counts import table, triton_builds
    from ckdsl.bench.counts.problems import PROBLEMS

    arch, patterns = options.arch, options.patterns or [""]
    for pattern in patterns:
        if not fnmatch.filter(PROBLEMS, f"*{pattern}*"):
            hint = did_you_mean(pattern, PROBLEMS) or f"; there are {', '.join(PROBLEMS)}"
            raise ArgumentError(f"no counted case matches '{pattern}'{hint}")
    names = [name for name in PROBLEMS if any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)]
    if options.lists:
        click.echo("\n".join(names))
        return
    _check_folders(json_path)
    versions = {"compiler": find_toolchain().hipcc.version, "Triton": triton_builds.version() or "is not installed"}
    click.echo(f"{arch}; {'; '.join(f'{name} {value}' for name, value in versions.items())}")
    click.echo(f"{table.LEGEND}\n\n{table.line('', table.HEADINGS)}")
    if not options.no_baselines:
        click.echo("ckdsl: baselines are built once and cached; each of stock CK's takes half a minute", err=True)
    cases = {}
    for name in names:
        click.echo(name)
        comparison = table.compare(PROBLEMS[name], arch, options.pipelines, not options.no_baselines)
        click.echo("\n".join(table.rows(comparison)))
        cases[name] = comparison.as_json()
        _save(json_path, {"version": table.FORMAT_VERSION, "kind": "counts", "arch": arch, **versions, "cases": cases})


def _time_suites(options: Namespace) -> None:
    plot_path = options.plot_path
    for package in ["torch", *["matplotlib"] * bool(plot_path)]:
        if importlib.util.find_spec(package) is None:
            raise ToolchainError(f"this needs {package}: pip install 'ckdsl[bench]'")
    _check_folders(options.json_path, plot_path)
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"--plot writes .png, .svg or .pdf, not '{plot_path.name}'")

    from ckdsl.bench import results
    from ckdsl.bench.clock import Clock
    from ckdsl.bench.runner import Runner
    from ckdsl.bench.suites import select

    cases = select(options.suites, options.patterns)
    if options.lists:
        click.echo("\n".join(cases))
        return
    implementations: dict[str, dict[str, Any]] = {"default": {}}
    implementations |= {name: {"pipeline": name} for name in options.pipelines}
    implementations |= {text: {"schedule": text} for text in options.schedules if text.strip()}
    implementations |= {text: literal_options(text.split(), "--try") for text in options.tries if text.strip()}
    device, machine = _machine(options.arch)
    runner = Runner(device, implementations, not options.no_baselines)

    start = time.perf_counter()
    click.echo(f"building for {len(cases)} cases", err=True)
    with ProcessPool(options.jobs) as pool:
        runner.build(cases.values(), pool, compiles_baselines=options.build_only)
    click.echo(f"built in {time.perf_counter() - start:.1f} s", err=True)

    clock = None if options.build_only else Clock(device)
    budget = SECONDS_FOR_A_CASE if options.seconds is None else options.seconds / len(cases)
    click.echo(f"{', '.join(f'{name} {value}' for name, value in machine.items())}\n\n{results.HEADING}")
    found = []
    for name, case in cases.items():
        found.append(runner.run(name, case, clock, options.rounds, budget))
        click.echo("\n".join(results.rows(found[-1])))
        _save(options.json_path, results.as_json(found, machine))
    click.echo("\n".join(["", *results.summary(found)]))
    click.echo(f"{len(found)} cases in {time.perf_counter() - start:.1f} s", err=True)
    if plot_path:
        from ckdsl.bench import plot

        plot.save(found, machine["device"], plot_path)
    if not all(result.is_right for result in found):
        sys.exit(1)


def _check_folders(*paths: Path | None) -> None:
    for path in paths:
        if path and not path.parent.is_dir():
            raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def _save(path: Path | None, record: object) -> None:
    """After each case, so that a run that is cut short keeps what it had."""
    if path:
        path.write_text(json.dumps(record, indent=1), encoding="utf-8")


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
    machine["MIOpen" if torch.version.hip else "cuDNN"] = str(torch.backends.cudnn.version())
    return f"cuda:{gpu.ordinal}", machine
