"""The kernels of `unscheduled/`, each beside the best of its Triton configs. Every result is checked against float64.

python benchmarks/beside_triton.py                   # timed on the GPU
python benchmarks/beside_triton.py --arch gfx942     # in modelled cycles, at small sizes
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from triton.runtime.errors import OutOfResources
from unscheduled import Draw, Problem

import ckdsl
from ckdsl.backends.emulator import watch
from ckdsl.bench.clock import Clock
from ckdsl.bench.counts.triton_builds import DoesNotFit, emulate
from ckdsl.runtime.arrays import as_numpy, describe

FOLDER = Path(__file__).with_name("unscheduled")
Config = Mapping[str, int]


class Pair:
    def __init__(self, name: str, arch: str | None) -> None:
        """With an `arch` the kernels run in the emulator."""
        torch.manual_seed(0)
        self.name, self.arch, self.module = name, arch, importlib.import_module(f"unscheduled.{name}")
        self.problem: Problem = self.module.problem(Draw("cpu" if arch else "cuda"), small=bool(arch))
        self.arguments = self.problem.inputs | self.problem.outputs
        self.kernel = ckdsl.load(FOLDER / f"{name}.ckd")[name]

    def ours(self) -> None:
        self.kernel(**self.arguments, **{"arch": self.arch, "device": "emulator"} if self.arch else {})

    def triton(self, config: Config) -> None:
        problem, kernel = self.problem, self.module.kernel
        for name in problem.zeroed:
            problem.outputs[name].zero_()
        arguments, options = self.arguments | problem.sizes, {**problem.constants, **config}
        if self.arch:
            emulate(kernel, self.arch, problem.grid(config), list(map(_for_emulator, arguments.values())), options)
        else:
            kernel[problem.grid(config)](**arguments, **options)

    @cached_property
    def answers(self) -> dict[str, torch.Tensor]:
        inputs = self.problem.inputs.items()
        return self.problem.expected(**{k: x.double() if _is_float_tensor(x) else x for k, x in inputs})

    def check(self, who: str, work: Callable[[], None]) -> None:
        for output in self.problem.outputs.values():
            output.view(torch.uint8).fill_(255)
        work()
        for name, output in self.problem.outputs.items():
            answer = self.answers[name].double()
            if not (error := (output.double() - answer).norm() / answer.norm()) <= self.problem.bound:
                raise ckdsl.KernelError(f"{who} computes a wrong '{name}', with a relative error of {error:.2g}")

    def measured(self, measure: Callable[[Callable[[], None]], Any]) -> Iterator[tuple[str, Any]]:
        """Ours first, and then each config that fits."""
        yield "ckdsl", measure(partial(self.check, "ckdsl", self.ours))
        for config in self.module.CONFIGS:
            with contextlib.suppress(DoesNotFit, OutOfResources):
                yield _label(config), measure(partial(self.check, "Triton", partial(self.triton, config)))


def _is_float_tensor(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _for_emulator(x: Any) -> Any:
    return as_numpy(describe(x)) if torch.is_tensor(x) else np.float32(x) if isinstance(x, float) else np.int32(x)


def _label(config: Config) -> str:
    return " ".join(f"{name.removeprefix('num_')}={value}" for name, value in config.items())


def modelled(name: str, arch: str) -> tuple[dict[str, float], str]:
    def cycles(work: Callable[[], None]) -> int:
        with watch(timing=True) as launches:
            work()
        return launches[-1].report.timing.work  # a launch that clears an output is left out, on both sides

    pair = Pair(name, arch)
    spilled = pair.kernel.plan(**pair.arguments, arch=arch).kernels()[-1].build.resources.spilled_bytes
    return dict(pair.measured(cycles)), f"; ours spills {spilled} bytes" * bool(spilled)


def build(name: str) -> None:
    """Fills both compilers' caches. A failure is met again when the kernel is timed."""
    with contextlib.suppress(Exception):
        pair = Pair(name, None)
        for config in pair.module.CONFIGS:
            with contextlib.suppress(OutOfResources):
                pair.triton(config)
        pair.ours()


def timed(name: str, clock: Clock) -> tuple[dict[str, float], str]:
    """In microseconds. The best config is timed again, so that its luck among the others does not count."""
    pair = Pair(name, None)
    fitting = dict(pair.measured(lambda work: work()))
    works = {_label(x): partial(pair.triton, x) for x in pair.module.CONFIGS if _label(x) in fitting}

    def medians(works: Mapping[str, Callable[[], None]], rounds: int) -> dict[str, float]:
        samples = clock.race(works, "memory" if pair.problem.is_memory_bound else "compute", rounds, budget=0.3)
        return {label: 1e6 * statistics.median(seconds) for label, seconds in samples.items()}

    best = min((first := medians(works, 3)), key=first.__getitem__)
    return medians({"ckdsl": pair.ours, best: works[best]}, 9), ""


def main() -> None:
    names = sorted(path.stem for path in FOLDER.glob("*.ckd"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--arch", choices=[arch for arch in ckdsl.ARCHS if arch.startswith("gfx")])
    options, ratios = parser.parse_args(), []
    if options.arch:
        measure, unit = partial(modelled, arch=options.arch), "modelled cycles"
    else:
        with ProcessPoolExecutor(min(os.cpu_count() or 1, 12), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(build, options.names))
        measure, unit = partial(timed, clock=Clock("cuda")), "us"
    for name in options.names:
        try:
            costs, remark = measure(name)
        except ckdsl.Error as error:
            print(f"{name:18} failed: {error}")
            continue
        ours, (label, theirs) = costs.pop("ckdsl"), min(costs.items(), key=lambda item: item[1])
        ratios.append(theirs / ours)
        print(f"{name:18} {ratios[-1]:5.2f}   ckdsl {ours:9.1f}, Triton {theirs:9.1f} {unit} ({label}){remark}")
    print(f"Triton's over ours, as a geometric mean: {statistics.geometric_mean(ratios or [np.nan]):.2f}")
    sys.exit(len(ratios) < len(options.names))


if __name__ == "__main__":
    main()
