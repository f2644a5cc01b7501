"""Hill climbing: from the untuned plan, takes the best neighbour until none is better."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Literal

from ckdsl.errors import ArgumentError, CompileError, Error
from ckdsl.frontend.schedules import DEFAULT
from ckdsl.ir.signature import Signature
from ckdsl.runtime.plan import Plan
from ckdsl.tuning.building import build_all, packed
from ckdsl.tuning.harness import Harness, Run
from ckdsl.tuning.screening import screen
from ckdsl.tuning.space import BASE, Point, Space

MARGIN = 0.02  # a smaller gain may be noise
LEAST_SHARE = 0.1  # of a call's cost, for a launch to be worth tuning

Status = Literal["measured", "pruned", "failed", "wrong"]


@dataclass
class Candidate:
    kernel: str  # or the library function, for one of its options
    schedule: str  # or that option
    status: Status = "measured"
    cost: float | None = None  # of the whole call
    reason: str = ""

    def reject(self, status: Status, cause: Exception) -> Candidate:
        self.status, self.reason = status, cause.message if isinstance(cause, Error) else repr(cause)
        return self


Batch = list[tuple[Candidate, Plan]]


@dataclass
class Search:
    harness: Harness
    executor: Executor
    limit: int  # of candidates that are built
    progress: Callable[[Candidate], None]
    best: Run
    options: dict[str, int] = field(default_factory=dict)
    schedules: dict[str, str] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    fits_other_shapes: bool = True
    _waves: dict[str, int] = field(default_factory=dict)  # by schedule

    def tune_splits(self) -> None:
        workload = self.harness.workload
        if workload.splits is None:
            return
        option, tried = workload.splits[0], set[int]()
        while self.limit > 0:
            tried.add(splits := self._splits())
            batch, counts = [], []
            near = {splits // 2, splits * 3 // 4, splits * 3 // 2, splits * 2}
            for count in sorted(near - tried - {0}):
                tried.add(count)
                try:
                    plan = workload.plan(**{option: count})
                except ArgumentError:
                    continue  # more than the function allows, or than its workspace holds
                batch.append((Candidate(workload.name, f"{option}={count}"), plan))
                counts.append(count)
            if (winner := self._contest(batch[: self.limit])) is None:
                return
            self.options = {option: counts[winner]}

    def pin_choices(self) -> None:
        """Makes a plan for any number of processors come to the one that was measured."""
        workload = self.harness.workload
        if workload.splits and (workload.assumes_processors or self.schedules):
            self.options = {workload.splits[0]: self._splits()}
        step = self.best.plan.steps[0]
        if step.schedule and self.options:
            self.schedules[workload.key.of_step(step)] = step.schedule

    def tune_launches(self, choices: Mapping[str, Collection[object]] | None) -> None:
        shares = self.harness.shares(self.best)
        order = sorted(range(len(shares)), key=lambda index: -shares[index])
        indices = [index for index in order if shares[index] >= LEAST_SHARE]
        if choices:
            fitting = launches_with(self.harness, self.best.plan, choices, self.limit)
            indices = [next(index for index in order if index in fitting)]
        for done, index in enumerate(indices):
            kept = self.limit - self.limit // (len(indices) - done)  # for the launches after this one
            self.limit -= kept
            self._tune_launch(index, choices)
            self.limit += kept

    def _splits(self) -> int:
        splits, buffers = self.harness.workload.splits, self.best.plan.buffers
        return max(buffers[splits[1]].shape[0], 1) if splits and splits[1] in buffers else 1

    def _tune_launch(self, index: int, choices: Mapping[str, Collection[object]] | None) -> None:
        workload, step, untuned = self.harness.workload, self.best.plan.steps[index], self.best.call.kernels()[index]
        space = Space(untuned)
        point: Point = {BASE: step.schedule or DEFAULT}
        first = self.executor.submit(screen, packed(untuned)).result()
        if choices:
            points = space.product(point, choices, self.limit)
        else:
            others = [] if step.schedule else workload.template(step).schedules
            points = [*(point | {BASE: name} for name in others), *space.neighbours(point, untuned, first.waves)]
        texts, seen_irs = {space.text(point)}, {first.ir}
        while self.limit > 0:
            fresh = {text: each for each in points if (text := space.text(each)) not in texts}
            texts |= fresh.keys()
            batch = self._screened(index, list(fresh), untuned.function.signature, seen_irs)
            if (winner := self._contest(batch)) is None:
                return
            text, kernel = batch[winner][0].schedule, self.best.call.kernels()[index]
            self.schedules[workload.key.of_step(step)] = text
            if _conditions(kernel.function.signature) != _conditions(untuned.function.signature):
                self.fits_other_shapes = False
            points = [] if choices else list(space.neighbours(fresh[text], kernel, self._waves[text]))

    def _screened(self, index: int, texts: Sequence[str], signature: Signature, seen_irs: set[str]) -> Batch:
        """The schedules for one launch that fit the target, and differ from all before them."""
        pending, batch = [], Batch()
        for text in texts:
            plan = self.best.plan.with_schedule(index, text)
            candidate = Candidate(plan.steps[index].kernel, text)
            try:
                kernel = self.harness.kernels(plan)[index]
                if kernel.function.signature.tensors != signature.tensors:
                    raise CompileError("it changes the kernel's tensors")
                pending.append((candidate, plan, self.executor.submit(screen, packed(kernel))))
            except Error as error:
                self._record(candidate.reject("pruned", error))
        for candidate, plan, future in pending:
            if len(batch) >= self.limit:
                future.cancel()
                continue
            try:
                ir, self._waves[candidate.schedule], registers, most = future.result()
                if registers > most:
                    raise CompileError(f"its tiles take {registers} registers, and a lane has {most}")
            except Exception as error:
                self._record(candidate.reject("pruned" if isinstance(error, CompileError) else "failed", error))
                continue
            if ir not in seen_irs:
                seen_irs.add(ir)
                batch.append((candidate, plan))
        return batch

    def _contest(self, batch: Batch) -> int | None:
        """Builds, checks and measures the plans. Gives the place of the one that beat the best so far, if any did."""
        self.limit -= len(batch)
        kernels = [self.harness.kernels(plan) for _, plan in batch]
        errors = iter(build_all([kernel for each in kernels for kernel in each], self.executor))
        runs = {}
        for place, (candidate, plan) in enumerate(batch):
            if failures := [error for _ in kernels[place] if (error := next(errors))]:
                candidate.reject("failed", failures[0])
                continue
            try:
                runs[place] = self.harness.checked(plan)
            except Error as error:
                candidate.reject("pruned" if isinstance(error, ArgumentError) else "wrong", error)
        to_beat, *costs = self.harness.costs([self.best, *runs.values()])
        for place, cost in zip(runs, costs, strict=True):
            batch[place][0].cost = cost
        for candidate, _ in batch:
            self._record(candidate)
        if not costs or min(costs) > (1 - MARGIN) * to_beat:
            return None
        winner = list(runs)[costs.index(min(costs))]
        self.best = runs[winner]
        return winner

    def _record(self, candidate: Candidate) -> None:
        self.candidates.append(candidate)
        self.progress(candidate)


def launches_with(harness: Harness, plan: Plan, choices: Mapping[str, Collection[object]], limit: int) -> list[int]:
    """The places of the launches that have all these knobs. If none has, the error is that of the first."""
    fitting, errors = [], []
    for index, kernel in enumerate(harness.kernels(plan)):
        try:
            Space(kernel).product({}, choices, limit)
            fitting.append(index)
        except ArgumentError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    return fitting


def _conditions(signature: Signature) -> list[object]:
    return [requirement.condition for requirement in signature.requirements]
