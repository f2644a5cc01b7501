"""Runs ckdsl and its baselines on a problem, checks their results, and models and counts their main kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import resources
from typing import Any

import ckdsl
from ckdsl.backends.emulator import Launch, Stall, watch
from ckdsl.backends.emulator.counts import Counts, count_together, main_launches
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts import aiter, stock_ck, triton_baseline, triton_builds
from ckdsl.bench.counts.problems import Arrays, Backward, Decode, Forward, Problem
from ckdsl.builds import cache
from ckdsl.library.planner import scaled_down


@dataclass(frozen=True)
class Entry:
    implementation: str
    setting: str
    cycles: int  # modelled, for one compute unit that is kept full to do all the work
    busy: Mapping[str, float]
    stalls: Mapping[str, int]
    counts: Counts

    @staticmethod
    def of(implementation: str, setting: str, launches: list[Launch]) -> Entry:
        timings = [launch.report.timing for launch in launches if launch.report.timing]
        cycles = sum(x.work for x in timings)
        busy = {part: sum(x.busy[part] * x.work for x in timings) / cycles for part in timings[0].busy}
        stalls = {str(cause): n for cause, n in sum((x.stalls for x in timings), Counter[Stall]()).most_common()}
        return Entry(implementation, setting, cycles, busy, stalls, count_together(launches))


@scaled_down()
def our_launches(problem: Problem, arch: str, *, check: bool = False, **options: Any) -> list[Launch]:
    """Through the library's functions, as a user calls them. `check` also looks for hazards."""
    return _watched(problem, "ckdsl", partial(_call_library, problem, arch=arch, device="emulator", **options), check)


def ours(problem: Problem, arch: str, pipeline: str | None) -> Entry:
    options: dict[str, Any] = {} if pipeline is None else {"pipeline": pipeline}
    return Entry.of("ckdsl", pipeline or "default", our_launches(problem, arch, **options))


def stock(problem: Problem, arch: str, pipeline: str | None = None) -> list[Entry]:
    """Stock CK's own choice, or its pipeline of that name, if it has an instance."""
    if (chosen := stock_ck.instance(problem, arch, pipeline)) is None:
        return []
    key = repr((chosen, stock_ck.OPTIONS, find_toolchain().identity))
    return [_cached(problem, "stock CK", chosen.name, key, partial(stock_ck.run, problem, chosen))]


def triton(problem: Problem, arch: str) -> list[Entry]:
    """In its fastest setting, if it is installed."""
    found = []
    for setting in triton_baseline.settings(problem, arch) if triton_builds.version() else ():
        key = repr((arch, setting, triton_baseline.identity()))
        run = partial(triton_baseline.run, problem, arch, setting)
        with contextlib.suppress(triton_builds.DoesNotFit):
            found.append(_cached(problem, "Triton", str(setting), key, run))
    return sorted(found, key=lambda entry: entry.cycles)[:1]


def assembly(problem: Problem, arch: str) -> list[Entry]:
    """AITER's, if it has a kernel."""
    chosen = aiter.instance(problem, arch)
    return [_cached(problem, "AITER", chosen.name, repr(chosen), partial(aiter.run, problem, chosen))] if chosen else []


def _cached(problem: Problem, implementation: str, setting: str, key: str, run: Callable[[], Arrays]) -> Entry:
    def measure() -> dict[str, bytes]:
        entry = Entry.of(implementation, setting, _watched(problem, implementation, run))
        return {"entry": json.dumps(dataclasses.asdict(entry)).encode()}

    stored = json.loads(cache.get_or_build(cache.digest(_model_identity(), repr(problem), key), measure)["entry"])
    return Entry(**stored | {"counts": Counts(**stored["counts"])})


@functools.cache
def _model_identity() -> str:
    emulator = resources.files("ckdsl.backends.emulator")
    files = [emulator / "counts.py", emulator / "core" / "banks.py", *(emulator / "timing").iterdir()]
    return cache.digest(*sorted(file.read_text(encoding="utf-8") for file in files if file.is_file()))


def _watched(problem: Problem, implementation: str, run: Callable[[], Arrays], check: bool = False) -> list[Launch]:
    with watch(check=check, timing=True) as launches:
        problem.check(implementation, run())
    return main_launches(launches)


def _call_library(problem: Problem, **options: Any) -> Arrays:
    given = problem.arrays
    match problem:
        case Forward(causal=causal):
            operands = problem.operands(options["arch"])
            options |= {"mask": "top_left" if causal else None, "bias": problem.inputs.get("bias")}
            if problem.is_fp8:
                options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), problem.descale)
            if problem.page is None:
                return {"o": ckdsl.attention(*operands, **options)}
            return {"o": ckdsl.attention_paged(*operands, *given("table lengths"), **options)}
        case Backward(causal=causal):
            mask = "top_left" if causal else None
            # The figure is for a full card, where the library splits no walk.
            dq, dk, dv = ckdsl.attention_backward(*given("do q k v o lse"), mask=mask, num_splits=1, **options)
            return {"dq": dq, "dk": dk, "dv": dv}
        case Decode(page=None, splits=splits):
            return {"o": ckdsl.attention(*given("q k v"), num_splits=splits, **options)}
        case Decode(splits=splits):
            return {"o": ckdsl.attention_paged(*given("q k_pool v_pool table lengths"), num_splits=splits, **options)}
    a, b = given("a b")
    return {"c": ckdsl.gemm(a, b.T, **options)}
