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
from ckdsl.ir.nodes import Function
from ckdsl.ir.types import FROM_NUMPY, Data, Type
from ckdsl.runtime.comparison import bound_of, compare
from ckdsl.runtime.devices import DEVICES
from ckdsl.runtime.kernel import Kernel


@click.command("run")
@options.kernel_options
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU, else cpu.")
@click.option("--device", type=click.Choice(DEVICES), help="Insist on a GPU, or on the emulator.")
@click.option("--shape", "shapes", metavar="B=2,H=8,...", multiple=True, help="Sizes for the random inputs.")
@click.option("--input", "given", metavar="NAME=FILE.npy|NUMBER", multiple=True, help="One argument.")
@click.option("--output", "saves", metavar="NAME=FILE.npy|FILE.npz", multiple=True, help="Save one result, or all.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed of the random inputs.")
@click.option("--check", is_flag=True, help="Compare the results with the interpreter's.")
def command(
    file: str,
    kernel: str | None,
    schedule: str | None,
    defines: tuple[str, ...],
    optional: tuple[str, ...],
    arch: str | None,
    device: str | None,
    shapes: tuple[str, ...],
    given: tuple[str, ...],
    saves: tuple[str, ...],
    seed: int,
    check: bool,
) -> None:
    """Run one kernel of FILE. Inputs that are not given are drawn from N(0, 1)."""
    module = options.open_module(file)
    name = options.select_one_kernel(module, kernel, schedule)
    texts = options.pairs(options.split_list(shapes), "--shape") | options.pairs(given, "--input")
    values = {key: options.parse_value(text, module) for key, text in texts.items()}
    constants = {key: values.pop(key) for key in options.constant_names(module, name) if key in values}
    constants |= options.parse_constants(defines, module)
    values = {key: inputs.read_array(value) if isinstance(value, str) else value for key, value in values.items()}

    examples = {key: _as_example(value) for key, value in values.items()}
    chosen = module[name].specialize(
        arch=arch, device=device, schedule=schedule, present=options.split_list(optional), **constants | examples
    )
    arguments = _complete(chosen.function, values, np.random.default_rng(seed))
    written = [key for key, tensor in chosen.function.signature.tensors.items() if tensor.writable]
    destinations = _destinations(saves, written)
    options.spare_sources(module, destinations)
    before = {key: value.copy() if key in written else value for key, value in arguments.items()}

    fixed = {key: constants.get(key, value) for key, value in chosen.constants.items()}
    runner = chosen.device
    built: Kernel = module[name].compile(arch=chosen.arch, device=device, schedule=schedule, **fixed, **arguments)
    start = time.perf_counter()
    built(**arguments, debug=True)
    includes = "" if runner.endswith("CPU") else ", loading and copies included"
    click.echo(f"ran {name} for {built.arch} on {runner}, in {time.perf_counter() - start:.3f} s{includes}")
    for key in written:
        click.echo(f"  {key}: {_summary(arguments[key])}")
    for path, keys in destinations.items():
        _save(path, {key: arguments[key] for key in keys})

    if check and built.arch == "cpu":
        click.echo("check: this was the interpreter, which found no race and no unwritten output")
    elif check:
        tuned = {key: setting.value for key, setting in built.schedule.constants.items()}
        module[name](arch="cpu", **tuned | fixed, **before)
        _report({key: compare(arguments[key], before[key], bound_of(built.function)) for key in written})


def _as_example(value: object) -> object:
    """A file's array as constants are inferred from it. A type that ckdsl lacks, such as float64, counts as 32-bit."""
    if not isinstance(value, np.ndarray) or value.dtype in FROM_NUMPY:
        return value
    if value.dtype.kind not in "fiu" and value.dtype != "V1":
        raise ArgumentError(f"an input file holds {value.dtype}, which is not a type of numbers that ckdsl has")
    return np.empty(value.shape, {"f": np.float32, "V": np.uint8}.get(value.dtype.kind, np.int32))


def _complete(function: Function, values: Mapping[str, Any], random: np.random.Generator) -> dict[str, Any]:
    """Every argument of the kernel, by the keyword that passes it."""
    signature = function.signature
    keywords = {name: name.rpartition(".")[2] for name in [*signature.tensors, *signature.scalars]}
    keywords |= {name: name for name in signature.sizes}
    given = {name: values[keyword] for name, keyword in keywords.items() if keyword in values}
    for name, value in given.items():
        tensor = signature.tensors.get(name)
        if tensor and not tensor.shape and isinstance(value, int | float):
            given[name] = np.array(float(value) if tensor.dtype.is_float else value)
        elif not isinstance(value, np.ndarray if tensor else int if name in signature.sizes else int | float):
            wanted = "a .npy file" if tensor else "an integer" if name in signature.sizes else "a number"
            raise ArgumentError(f"'{keywords[name]}' takes {wanted}")
    arrays = {name: inputs.adapt(x, signature.tensors[name]) for name, x in given.items() if name in signature.tensors}
    numbers = inputs.choose_numbers(function, arrays, {name: x for name, x in given.items() if name not in arrays})
    if numbers:
        click.echo("with " + ", ".join(f"{name}={number}" for name, number in numbers.items()))
    for name, tensor in signature.tensors.items():
        if name not in arrays:
            arrays[name] = inputs.make_tensor(tensor, numbers, random)
    return {keywords[name]: value for name, value in {**arrays, **numbers}.items()}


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
