"""ckdsl.tune"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckdsl.builds.pools import ThreadPool
from ckdsl.errors import ArgumentError, KernelError, one_of
from ckdsl.library.planner import integer
from ckdsl.runtime import autotune_cache
from ckdsl.tuning.building import build_all
from ckdsl.tuning.harness import Harness
from ckdsl.tuning.search import MARGIN, Candidate, Search, launches_with
from ckdsl.tuning.workload import Workload

REFERENCES = ("auto", "interpreter", "untuned")
# The interpreter takes about a minute over what a GPU does in this time.
MOST_INTERPRETED_SECONDS = 200e-6
DEFAULT_LIMIT = 64


@dataclass(frozen=True)
class Tuning:
    """What a search found. Costs are seconds if `is_timed`, and otherwise modelled cycles."""

    winner: autotune_cache.BestConfig
    untuned_cost: float
    cost: float
    reference: str  # what the candidates were checked against
    candidates: Sequence[Candidate]
    path: Path | None  # where the winner was saved

    def __str__(self) -> str:
        winner, lines = self.winner, self.winner.choices()
        costs = f"{show_cost(self.cost, winner.is_timed)} against {show_cost(self.untuned_cost, winner.is_timed)}"
        verdict = f"{costs} untuned, a ratio of {winner.gain:.2f}" if lines else "nothing beat the untuned schedule"
        against = "the interpreter" if self.reference == "interpreter" else "the untuned schedule's result"
        place = f"saved in {self.path}" if self.path else "not saved"
        return "\n  ".join([str(winner), verdict, *lines, f"checked against {against}", place])


def show_cost(cost: float, is_timed: bool) -> str:
    return f"{cost * 1e6:.1f} us" if is_timed else f"{cost:,.0f} modelled cycles"


def tune(
    function: Any,
    arguments: Sequence[Any] = (),
    keywords: Mapping[str, Any] | None = None,
    *,
    space: Mapping[str, Collection[object]] | None = None,
    limit: int = DEFAULT_LIMIT,
    executor: Executor | None = None,
    reference: str = "auto",
    save: bool = True,
    progress: Callable[[Candidate], None] = lambda _: None,
) -> Tuning:
    """Finds the best schedule for `function(*arguments, **keywords)`, which later calls like it then use.

    `function` is a kernel or a library function. The arrays are left as they are. docs/tuning.md has the options.
    """
    if not isinstance(arguments, tuple | list):
        raise ArgumentError("the call's arguments go in a tuple, as in tune(kernel, (a, b), {'arch': 'gfx942'})")
    for name, values in (space or {}).items():
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise ArgumentError(f"space['{name}'] must list some values, not {values!r:.60}")
    limit, reference = integer("limit", limit, 1), one_of("reference", reference, REFERENCES)
    if save:
        autotune_cache.read(autotune_cache.path())  # so that a file which cannot be added to is refused before the work
    workload = Workload(function, tuple(arguments), keywords or {})
    plan = workload.plan()
    if plan.arch == "cpu":
        raise ArgumentError("the interpreter has nothing to tune; with no GPU, name an AMD target such as gfx942")
    harness = Harness(workload, plan)
    if space:
        launches_with(harness, plan, space, limit)  # to refuse a mistake before any work

    with contextlib.nullcontext(executor) if executor else ThreadPool() as pool:
        for error in filter(None, build_all(harness.kernels(plan), pool)):
            raise error
        if reference == "auto":
            reference = "untuned" if harness.seconds(plan) > MOST_INTERPRETED_SECONDS else "interpreter"
        harness.set_reference(plan, reference == "interpreter")
        try:
            untuned = harness.checked(plan)
        except KernelError as error:
            error.notes.append("this is the untuned schedule's result, so no other was tried")
            raise
        search = Search(harness, pool, limit, progress, untuned)
        if not space:
            search.tune_splits()
        search.tune_launches(space)
        if not space:
            search.pin_choices()

    # The best of many noisy figures flatters itself, so the winner is measured once more.
    before, after = harness.costs([untuned, search.best])
    has_won = search.best is not untuned and after <= (1 - MARGIN / 2) * before
    winner = autotune_cache.BestConfig(
        call=str(workload),
        arch=plan.arch,
        device=harness.runner,
        is_timed=harness.timer is not None,
        gain=round(before / after, 3) if has_won else 1.0,
        schedules=search.schedules if has_won else {},
        options=search.options if has_won else {},
        shapes=None if search.fits_other_shapes else autotune_cache.exact_shapes(workload.key.inputs),
    )
    path = autotune_cache.path() if save and autotune_cache.store(workload.key.call, winner) else None
    function.forget_calls()
    return Tuning(winner, before, after if has_won else before, reference, search.candidates, path)
