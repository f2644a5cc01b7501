"""ckdsl run"""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from ckdsl.cli import inputs, options
from ckdsl.errors import ArgumentError, KernelError, did_you_mean
from ckdsl.interpreter.traps import trap
from ckdsl.ir.types import FROM_NUMPY, Data, Type
from ckdsl.runtime.comparison import bound_of, compare


@click.command("run")
@options.kernel_options
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU, else cpu.")
@options.device_option
@options.input_options
@click.option("--output", "saves", metavar="NAME=FILE.npy|FILE.npz", multiple=True, help="Save one result, or all.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed of the random inputs.")
@click.option("--check", is_flag=True, help="Compare the results with the interpreter's.")
@click.option("--trap", "traps", type=click.Choice(["nan", "index"]), multiple=True, help="Stop at the first one.")
def command(
    arch: str | None,
    device: str | None,
    saves: tuple[str, ...],
    seed: int,
    check: bool,
    traps: tuple[str, ...],
    **given: Any,
) -> None:
    """Run one kernel of FILE. Inputs that are not given are drawn from N(0, 1)."""
    chosen = options.Selection(**given)
    template, place = chosen.template(), {"arch": arch, "device": device, "schedule": chosen.schedule}
    kernel, constants, arguments = inputs.read_call(chosen, place, seed)
    if traps and kernel.arch != "cpu" and not check:
        raise ArgumentError("--trap is for the interpreter; add --arch cpu, or --check")
    click.get_current_context().with_resource(trap(nan="nan" in traps, index="index" in traps))
    written = [key for key, tensor in kernel.function.signature.tensors.items() if tensor.writable]
    destinations = _destinations(saves, written)
    chosen.spare_sources(*destinations)
    before = {key: value.copy() if key in written else value for key, value in arguments.items()}

    fixed = {key: constants.get(key, value) for key, value in kernel.constants.items()}
    runner = kernel.device
    built = template.compile(**place | {"arch": kernel.arch}, **fixed, **arguments)
    start = time.perf_counter()
    built(**arguments, debug=True)
    includes = "" if runner.endswith("CPU") else ", loading and copies included"
    click.echo(f"ran {built.name} for {built.arch} on {runner}, in {time.perf_counter() - start:.3f} s{includes}")
    for key in written:
        click.echo(f"  {key}: {_summary(arguments[key])}")
    for path, keys in destinations.items():
        _save(path, {key: arguments[key] for key in keys})

    if check and built.arch == "cpu":
        click.echo("check: this was the interpreter, which found no race and no unwritten output")
    elif check:
        tuned = {key: setting.value for key, setting in built.schedule.constants.items()}
        template(arch="cpu", **tuned | fixed, **before)
        _report({key: compare(arguments[key], before[key], bound_of(built.function)) for key in written})


def _destinations(saves: tuple[str, ...], written: list[str]) -> dict[Path, list[str]]:
    """The results that go into each file."""
    found = {}
    for save in saves:
        key, equals, path = save.partition("=")
        if equals and key not in written:
            raise ArgumentError(f"the kernel writes {', '.join(written)}, not '{key}'{did_you_mean(key, written)}")
        if not equals and len(written) != 1 and not save.endswith(".npz"):
            raise ArgumentError(f"the kernel writes {', '.join(written)}; use --output NAME=FILE.npy, or a .npz file")
        found[Path(path if equals else save)] = [key] if equals else written
    return found


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    with path.open("wb") as file:
        if path.suffix == ".npz":
            np.savez(file, **arrays)
        else:
            np.save(file, *arrays.values())
    click.echo(f"wrote {path}")


def _summary(array: Data) -> str:
    type_ = Type(FROM_NUMPY[array.dtype], array.shape)
    numbers = array.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    parts = [str(type_)]
    if finite.size:
        parts += [f"min {finite.min():.4g}", f"max {finite.max():.4g}", f"rms {np.sqrt(np.mean(finite**2)):.4g}"]
    if finite.size < numbers.size:
        parts.append(f"{numbers.size - finite.size} not finite")
    return ", ".join(parts)


def _report(verdicts: Mapping[str, tuple[bool, str]]) -> None:
    for key, (agrees, detail) in verdicts.items():
        click.echo(f"check {key}: {detail}: {'ok' if agrees else 'FAILED'}")
    if wrong := [key for key, (agrees, _) in verdicts.items() if not agrees]:
        raise KernelError(f"the interpreter gives another result for {', '.join(wrong)}")
