"""Runs ckdsl and its baselines on a problem, checks their results, and counts what their main kernels did."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ckdsl
from ckdsl.backends.emulator import Launch, watch
from ckdsl.backends.emulator.counts import COLUMNS, Counts, count, main_launch
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts import aiter, stock_ck, triton_baseline
from ckdsl.bench.counts.problems import Arrays, Backward, Decode, Forward, Problem
from ckdsl.builds import cache

COUNTING_VERSION = 1  # of the rules in emulator/counts.py; baselines' counts are cached under it


class Entry(NamedTuple):
    implementation: str
    setting: str
    counts: Counts


def our_launch(problem: Problem, arch: str, *, check: bool = False, **options: Any) -> Launch:
    """Through the library's functions, as a user calls them. `check` also looks for hazards."""
    return _watched(problem, "ckdsl", partial(_call_library, problem, arch=arch, device="emulator", **options), check)


def ours(problem: Problem, arch: str, pipeline: str | None) -> Entry:
    options: dict[str, Any] = {} if pipeline is None else {"pipeline": pipeline}
    return Entry("ckdsl", pipeline or "default", count(our_launch(problem, arch, **options)))


def baselines(problem: Problem, arch: str) -> list[Entry]:
    """Stock CK if it has an instance, and Triton if installed, in its setting with the fewest other instructions."""
    stock, triton = [], []
    if chosen := stock_ck.instance(problem, arch):
        key = repr((chosen, stock_ck.OPTIONS, find_toolchain().identity))
        stock.append(_cached(problem, "stock CK", chosen.name, key, partial(stock_ck.run, problem, chosen)))
    for setting in triton_baseline.settings(problem, arch) if triton_baseline.version() else ():
        key = repr((arch, setting, triton_baseline.identity()))
        run = partial(triton_baseline.run, problem, arch, setting)
        with contextlib.suppress(triton_baseline.DoesNotFit):
            triton.append(_cached(problem, "Triton", str(setting), key, run))
    return stock + sorted(triton, key=lambda entry: entry.counts.non_matrix)[:1]


def assembly(problem: Problem, arch: str) -> dict[str, int] | None:
    """AITER's instructions by column, if it has a kernel."""
    if (chosen := aiter.instance(problem, arch)) is None:
        return None
    entry = _cached(problem, "aiter", chosen.name, repr(chosen), partial(aiter.run, problem, chosen))
    return {column: getattr(entry.counts, column) for column in COLUMNS}


def _cached(problem: Problem, implementation: str, setting: str, key: str, run: Callable[[], Arrays]) -> Entry:
    def measure() -> dict[str, bytes]:
        return {"counts": json.dumps(dataclasses.asdict(count(_watched(problem, implementation, run)))).encode()}

    stored = cache.get_or_build(cache.digest(f"counts {COUNTING_VERSION}", repr(problem), key), measure)
    return Entry(implementation, setting, Counts(**json.loads(stored["counts"])))


def _watched(problem: Problem, implementation: str, run: Callable[[], Arrays], check: bool = False) -> Launch:
    with watch(check=check) as launches:
        problem.check(implementation, run())
    return main_launch(launches)


def _call_library(problem: Problem, **options: Any) -> Arrays:
    given = problem.arrays
    match problem:
        case Forward(causal=causal):
            return {"o": ckdsl.attention(*given("q k v"), mask="top_left" if causal else None, **options)}
        case Backward(causal=causal):
            mask = "top_left" if causal else None
            dq, dk, dv = ckdsl.attention_backward(*given("do q k v o lse"), mask=mask, **options)
            return {"dq": dq, "dk": dk, "dv": dv}
        case Decode(page=None, splits=splits):
            return {"o": ckdsl.attention(*given("q k v"), num_splits=splits, **options)}
        case Decode(splits=splits):
            return {"o": ckdsl.attention_paged(*given("q k_pool v_pool table lengths"), num_splits=splits, **options)}
    a, b = given("a b")
    return {"c": ckdsl.gemm(a, b.T, **options)}
