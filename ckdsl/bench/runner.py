"""Builds, checks and times cases. Whatever goes wrong belongs to one implementation in one case."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ckdsl.bench.case import Case, Trial, Work
from ckdsl.bench.clock import Clock
from ckdsl.bench.results import Entry, Result
from ckdsl.errors import Error, KernelError
from ckdsl.frontend.overrides import override
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel
from ckdsl.tuning.building import build_all

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    device: str  # as torch names it
    implementations: Mapping[str, Mapping[str, Any]]  # the options that each adds to our call
    has_baselines: bool = True

    def build(self, cases: Collection[Case], executor: Executor, compiles_baselines: bool) -> None:
        """Fills the caches. A failure here is met again, and reported, when its case runs."""
        slow = [case for case in cases if case.compiles_baseline and self.has_baselines and compiles_baselines]
        compiling = [executor.submit(_compile_baseline, case, self.device) for case in slow]
        build_all(self._kernels(cases), executor)
        wait(compiling)

    def run(self, name: str, case: Case, clock: Clock | None, rounds: int, budget: float) -> Result:
        result = Result(name, case.limit, case.goals, {label: Entry() for label in self.implementations})
        with _blaming(*result.ours.values()):
            torch.manual_seed(0)
            trial = case.trial(self.device)
            result.amount, result.baseline_name = trial.amount, trial.baseline_name if self.has_baselines else ""
            works = self._checked(trial, result)
            if clock is not None:
                for label, samples in clock.race(works, case.limit, rounds, budget).items():
                    result.ours.get(label, result.baseline).samples = samples
        return result

    def _kernels(self, cases: Iterable[Case]) -> Iterator[Kernel]:
        for case in cases:
            with _blaming():
                trial = case.trial(self.device)
                for call in trial.before:
                    yield from _kernels_of(call)
                for options in self.implementations.values():
                    with _blaming():
                        yield from _kernels_of(_implementation(trial.call, **options))

    def _checked(self, trial: Trial, result: Result) -> dict[str, Work]:
        """The implementations whose results are right. The baseline is checked too: it must do the same work."""
        works: dict[str, Work] = {}
        for call in trial.before:
            call()
        for label, options in self.implementations.items():
            with _blaming(result.ours[label]):
                call = _implementation(trial.call, **options)
                for output in trial.outputs:
                    output.fill_(math.nan)
                call()
                if count := sum(int((~output.isfinite()).sum()) for output in trial.outputs):
                    raise KernelError(f"{count} elements are not finite, or were not written")
                result.ours[label].error = trial.check(*trial.outputs)
                if trial.make_operator and not options:
                    result.ours[label].error = trial.check(*_several((work := trial.make_operator())()))
                works[label] = work if trial.make_operator and not options else call
        if self.has_baselines and trial.make_baseline:
            with _blaming(result.baseline):
                work = trial.make_baseline()
                if (got := work()) is not None and trial.checks_baseline:
                    result.baseline.error = (trial.check_baseline or trial.check)(*_several(got))
                result.baseline_name += getattr(work, "variant", "")
                works[""] = work
        return works


def _several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _implementation(call: partial[Any], /, schedule: str | None = None, **options: Any) -> partial[Any]:
    """The call with more options. `schedule` overrides that of the launch with the most dots."""
    function: Any = call.func
    if schedule is None:
        return partial(call, **options)
    planned = function.untuned_plan(*call.args, **call.keywords | options)
    dots = [sum(op.code == "dot" for op in kernel.function.body.walk()) for kernel in planned.kernels()]
    main = dots.index(max(dots))
    plan = planned.plan.with_schedule(main, override(planned.plan.steps[main].schedule, schedule))
    return partial(PlannedCall.run, replace(planned, plan=plan))


def _kernels_of(call: partial[Any]) -> list[Kernel]:
    function: Any = call.func
    if function is PlannedCall.run:
        return PlannedCall.kernels(*call.args)
    return list(function.plan(*call.args, **call.keywords).kernels())


def _compile_baseline(case: Case, device: str) -> None:
    """Leaves the baseline in torch's own cache."""
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1  # or each of our processes would start a pool of its own
    if make_baseline := case.trial(device).make_baseline:
        make_baseline()()


@contextlib.contextmanager
def _blaming(*entries: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.debug("an implementation failed", exc_info=True)
        for entry in entries:
            entry.failure = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
