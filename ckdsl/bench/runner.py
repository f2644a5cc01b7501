"""Builds, checks and times cases. Whatever goes wrong belongs to one contender in one case."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ckdsl.bench.case import Case, Trial, Work, poison, require_finite
from ckdsl.bench.clock import Clock
from ckdsl.bench.results import Entry, Result
from ckdsl.bench.variants import Variant
from ckdsl.errors import Error
from ckdsl.frontend.amendments import amend
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel
from ckdsl.tuning.building import build_all

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    device: str  # as torch names it
    contenders: Mapping[str, Mapping[str, Any]]  # the options that each adds to our call
    has_rivals: bool = True

    def build(self, cases: Iterable[Case], executor: Executor, compiles_rivals: bool) -> None:
        """Fills the caches. A failure here is met again, and reported, when its case runs."""
        cases = list(cases)
        slow_rivals = [case for case in cases if isinstance(case, Variant) and self.has_rivals and compiles_rivals]
        compiling = [executor.submit(_compile_rival, case, self.device) for case in slow_rivals]
        build_all(self._kernels(cases), executor)
        wait(compiling)

    def run(self, name: str, case: Case, clock: Clock | None, rounds: int, budget: float) -> Result:
        result = Result(name, case.limit, case.goals, {label: Entry() for label in self.contenders})
        with _blaming(*result.ours.values()):
            torch.manual_seed(0)
            trial = case.trial(self.device)
            result.amount, result.rival_name = trial.amount, trial.rival_name if self.has_rivals else ""
            works = self._checked(trial, result)
            if clock is not None:
                for label, samples in clock.race(works, case.limit, rounds, budget).items():
                    result.ours.get(label, result.rival).samples = samples
        return result

    def _kernels(self, cases: Iterable[Case]) -> Iterator[Kernel]:
        for case in cases:
            with _blaming():
                trial = case.trial(self.device)
                for call in trial.before:
                    yield from _kernels_of(call)
                for options in self.contenders.values():
                    with _blaming():
                        yield from _kernels_of(_contender(trial.call, **options))

    def _checked(self, trial: Trial, result: Result) -> dict[str, Work]:
        """The contenders whose results are right. The rival is checked too, to show that it does the same work."""
        works: dict[str, Work] = {}
        for call in trial.before:
            call()
        for label, options in self.contenders.items():
            with _blaming(result.ours[label]):
                call = _contender(trial.call, **options)
                poison(trial.outputs)
                call()
                require_finite(trial.outputs)
                result.ours[label].error = trial.check(*trial.outputs)
                works[label] = call
        if self.has_rivals:
            with _blaming(result.rival):
                work = trial.make_rival()
                if (got := work()) is not None:
                    check = trial.check_rival or trial.check
                    result.rival.error = check(*got) if isinstance(got, tuple) else check(got)
                works[""] = work
        return works


def _contender(call: partial[Any], /, schedule: str | None = None, **options: Any) -> partial[Any]:
    """The call with more options. `schedule` amends that of the launch with the most dots."""
    function: Any = call.func
    if schedule is None:
        return partial(call, **options)
    planned = function.untuned_plan(*call.args, **call.keywords | options)
    dots = [sum(op.code == "dot" for op in kernel.function.body.walk()) for kernel in planned.kernels()]
    main = planned.plan.steps[dots.index(max(dots))]
    steps = tuple(replace(x, schedule=amend(x.schedule, schedule)) if x is main else x for x in planned.plan.steps)
    return partial(PlannedCall.run, replace(planned, plan=replace(planned.plan, steps=steps)))


def _kernels_of(call: partial[Any]) -> list[Kernel]:
    function: Any = call.func
    if function is PlannedCall.run:
        return PlannedCall.kernels(*call.args)
    return list(function.plan(*call.args, **call.keywords).kernels())


def _compile_rival(case: Case, device: str) -> None:
    """Leaves the rival in torch's own cache."""
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1  # or each of our processes would start a pool of its own
    case.trial(device).make_rival()()


@contextlib.contextmanager
def _blaming(*entries: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.debug("a contender failed", exc_info=True)
        for entry in entries:
            entry.failure = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
