"""ckdsl tune"""

from __future__ import annotations

import os
from typing import Any

import click

import ckdsl
from ckdsl.bench.gemm_sweep import DTYPE_NAMES, element_type
from ckdsl.builds.pools import ProcessPool
from ckdsl.cli import inputs, options
from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.runtime import autotune_cache, devices, host_copies
from ckdsl.runtime.arrays import describe
from ckdsl.runtime.driver import Driver
from ckdsl.tuning import examples
from ckdsl.tuning.search import Candidate
from ckdsl.tuning.tuner import DEFAULT_LIMIT, REFERENCES, show_cost, tune


def _list_winners(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        found = autotune_cache.read(autotune_cache.path())
        click.echo(f"{autotune_cache.path()} holds {len(found)} tuned calls")
        for winner in found.values():
            click.echo("\n  ".join([f"{winner}: {winner.gain:.2f}", *winner.choices()]))
        context.exit()


@click.command("tune")
@options.kernel_options
@click.option("--arch", metavar="ARCH", help="The target. By default the machine's GPU.")
@options.device_option
@options.input_options
@click.option("--dtype", type=click.Choice(DTYPE_NAMES), help="Of a library function's arrays. By default bf16.")
@click.option("-o", "--option", "extras", metavar="NAME=VALUE", multiple=True, help="A library function's option.")
@click.option("--space", "choices", metavar="NAME=A,B,...", multiple=True, help="Try every mixture of these values.")
@click.option("--limit", type=click.IntRange(1), default=DEFAULT_LIMIT, show_default=True, help="Candidates to build.")
@click.option(
    "--reference", type=click.Choice(REFERENCES), default=REFERENCES[0], show_default=True, help="To check against."
)
@options.jobs_option
@click.option("--no-save", is_flag=True, help="Print the winner, and leave later calls as they are.")
@click.option(
    "--list", is_flag=True, is_eager=True, expose_value=False, callback=_list_winners, help="Show the saved winners."
)
def command(
    arch: str | None,
    device: str | None,
    dtype: str | None,
    extras: tuple[str, ...],
    choices: tuple[str, ...],
    limit: int,
    reference: str,
    jobs: int | None,
    no_save: bool,
    **given: Any,
) -> None:
    """Find the best schedule for a kernel of FILE, and keep it for later calls.

    FILE may also name a function of the library: attention, attention_varlen, the backward of either,
    attention_paged or gemm.
    """
    chosen, file = options.Selection(**given), given["file"]
    device = devices.requested_device(device)
    arch = devices.choose_arch(arch, device)
    where, keywords = devices.choose_device(arch, device), dict[str, Any](arch=arch, device=device)
    space = {name: options.split_list([values]) for name, values in options.pairs(choices, "--space").items()}
    if file in examples.FUNCTIONS:
        if chosen.kernel or chosen.schedule or chosen.defines or chosen.present or chosen.inputs:
            raise ArgumentError(f"{file} takes --shape, --dtype and -o; the other options are for a kernel's file")
        function, keywords = getattr(ckdsl, file), options.literal_options(extras, "-o") | keywords
        sizes = options.literal_options(chosen.shapes, "--shape")
        arrays: list[Any] = examples.arguments_for(file, sizes, element_type(dtype or "bf16", arch), keywords)
        if isinstance(where, Driver):  # a plan counts the multiprocessors of the GPU that holds its arrays
            arrays = [host_copies.upload(where, describe(array), 0) for array in arrays]
    elif not os.path.exists(file) and (hint := did_you_mean(file, examples.FUNCTIONS)):
        raise ArgumentError(f"there is no file or library function '{file}'{hint}")
    elif dtype or extras:
        raise ArgumentError("--dtype and -o are for the library's functions; a kernel takes -D and --input")
    else:
        keywords["schedule"] = chosen.schedule
        _, constants, arguments = inputs.read_call(chosen, keywords)
        function, arrays, keywords = chosen.template(), [], keywords | constants | arguments

    def show(candidate: Candidate) -> None:
        outcome = candidate.status if candidate.cost is None else show_cost(candidate.cost, isinstance(where, Driver))
        reason = candidate.reason and f"  ({candidate.reason.splitlines()[0]})"
        click.echo(f"{outcome:>26}  {candidate.kernel}: {candidate.schedule}{reason}", err=True)

    with ProcessPool(jobs) as pool:
        settings: dict[str, Any] = {"space": space, "limit": limit, "reference": reference, "save": not no_save}
        click.echo(tune(function, arrays, keywords, executor=pool, progress=show, **settings))
