"""ckdsl doctor"""

from __future__ import annotations

import platform
from collections.abc import Callable
from importlib import metadata

import click

from ckdsl.backends.cuda.nvrtc import nvrtc_identity
from ckdsl.backends.rocm.toolchain import find_toolchain, forget_fallback, installed_toolchain
from ckdsl.cli import selftest, verbose
from ckdsl.cli.cache import summary
from ckdsl.errors import CompilerBug, Error
from ckdsl.runtime import devices
from ckdsl.runtime.driver import Driver, all_gpus, find_gpu, require_gpu
from ckdsl.targets import TARGETS

PACKAGES = ("ckdsl", "numpy", "ml_dtypes", "lark", "networkx", "cuda-bindings", "hip-python")


@click.command("doctor")
@click.option("--install", is_flag=True, help="Set up the AMD toolchain now, and not at the first build.")
@click.option("--selftest", "tests", is_flag=True, help="Also run the conformance kernels on the GPU, and report.")
@click.option("--arch", type=click.Choice(list(TARGETS)), help="The target to test. By default, that of the GPU.")
@verbose
def command(install: bool, tests: bool, arch: str | None) -> None:
    """Show the versions, toolchains, cache and GPUs that ckdsl finds."""
    if install:
        forget_fallback()
        find_toolchain()
    sections: dict[str, Callable[[], dict[str, str]]] = {
        "Versions": _versions,
        "AMD toolchain": _amd_toolchain,
        "NVIDIA toolchain": lambda: {"NVRTC": nvrtc_identity()},
        "Cache": lambda: {"kernels": summary()},
        "GPUs": _gpus,
    }
    for title, gather in sections.items():
        click.echo(title)
        try:
            lines = [f"{key:<14} {value}" for key, value in gather().items()]
        except Error as error:
            lines = str(error).splitlines()
        click.echo("".join(f"  {line}\n" for line in lines), nl=False)
    if tests and not _selftest(arch):
        raise SystemExit(1)


def _selftest(arch: str | None) -> bool:
    gpu = find_gpu()
    arch = devices.choose_arch(arch, "gpu" if gpu else "emulator")
    device = devices.choose_device(arch, "auto")
    click.echo(f"Self-test on {devices.describe_device(device, arch)}")
    passed = 0
    for name in selftest.CASES:
        try:
            problem = selftest.failure(name, arch)
        except (Error, CompilerBug) as error:
            problem = " ".join(str(error).split())
        passed += problem is None
        click.echo(f"  {name:<14} {f'FAILED: {problem}' if problem else 'ok'}")
    click.echo(f"  {passed} of {len(selftest.CASES)} passed")
    if isinstance(device, Driver) and TARGETS[arch].vendor == "amd":
        _compare_cycles(device)
    return passed == len(selftest.CASES)


def _compare_cycles(gpu: Driver) -> None:
    """It only informs: a poor model is no fault of the machine's."""
    from ckdsl.cli import cycle_check

    rates = TARGETS[gpu.arch].rates
    card = f"{rates.card} with {rates.processors} processors"
    click.echo(f"Shader cycles, measured on {gpu.multiprocessors} processors and modelled for an {card}")
    try:
        clock = cycle_check.ShaderClock(gpu)
        click.echo(f"  {'':<14} {'measured':>11} {'modelled':>11}  ratio  clock, probed right after")
        for name, case in cycle_check.CASES.items():
            (cycles, hertz), modelled = cycle_check.compare(case, clock)
            figures = f"{cycles:>11,.0f} {modelled:>11,}  {cycles / modelled:>5.2f}  {hertz / 1e6:.0f} MHz"
            click.echo(f"  {name:<14} {figures}")
    except (Error, CompilerBug) as error:
        click.echo(f"  stopped: {' '.join(str(error).split())}")


def _versions() -> dict[str, str]:
    found = {name: next((x.version for x in metadata.distributions(name=name)), "not installed") for name in PACKAGES}
    return {"Python": platform.python_version(), **found}


def _amd_toolchain() -> dict[str, str]:
    toolchain = installed_toolchain()
    return toolchain.describe() if toolchain else {"hipcc": "not set up; the first AMD build or --install fetches it"}


def _gpus() -> dict[str, str]:
    require_gpu()
    return {f"GPU {gpu.number}": f"{gpu.name}, {gpu.arch}, {gpu.multiprocessors} processors" for gpu in all_gpus()}
