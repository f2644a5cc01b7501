"""tuning.json, which holds the best config of each autotuned call. It is read only when a call is planned."""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import platformdirs

from ckdsl.builds import cache
from ckdsl.builds.files import replace_file
from ckdsl.errors import ArgumentError, Error
from ckdsl.frontend import SourceModule, syntax
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.schedules import reachable
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import Step
from ckdsl.runtime.symbols import estimate

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class BestConfig:
    call: str  # what was tuned, for people
    arch: str
    device: str  # what ranked the candidates
    is_timed: bool  # false if it was the cycle model, or in ckdsl 0.1 the emulator's counts
    gain: float  # the untuned cost over the winner's
    schedules: dict[str, str]  # by `kernel_key`
    options: dict[str, int]  # of a library function
    shapes: list[list[int]] | None = None  # set if it serves these shapes alone, and not all in their class

    def __str__(self) -> str:
        return f"{self.call}, {'timed on' if self.is_timed else 'not timed, but ranked by'} {self.device}"

    def choices(self) -> list[str]:
        schedules = [f"{key.partition(' ')[0]}: schedule='{text}'" for key, text in self.schedules.items()]
        return [*dict.fromkeys(schedules), *(f"{name}={value}" for name, value in self.options.items())]


def path() -> Path:
    return Path(os.environ.get("CKDSL_TUNING") or platformdirs.user_data_path("ckdsl") / "tuning.json")


def read(file: Path) -> dict[str, BestConfig]:
    """Every winner by its key. A file that is damaged, or from a newer ckdsl, is an error."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] > FORMAT:
            raise ArgumentError(
                f"{file} has format {content['format']}, and this ckdsl reads up to {FORMAT}; "
                "upgrade ckdsl, or set CKDSL_TUNING to another file"
            )
        return {key: _checked(BestConfig(**entry)) for key, entry in content["winners"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as cause:
        raise ArgumentError(f"{file} is not a file of tuning results ({cause!r:.100}); mend it or move it") from None


def _checked(winner: BestConfig) -> BestConfig:
    kinds = (str, str, str, bool, int | float, dict, dict, list | None)
    for field, kind in zip(fields(winner), kinds, strict=True):
        if not isinstance(getattr(winner, field.name), kind):
            raise TypeError(f"'{field.name}' has the wrong type")
    if not all(isinstance(text, str) for text in winner.schedules.values()):
        raise TypeError("a schedule is not text")
    return winner


def store(key: str, winner: BestConfig) -> bool:
    """Adds a winner to the file, unless it would put a modelled one in place of one that was timed."""
    from filelock import FileLock

    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        winners = read(file)
        if key in winners and winners[key].is_timed and not winner.is_timed:
            return False
        entries = {name: asdict(each) for name, each in (winners | {key: winner}).items()}
        replace_file(file, json.dumps({"format": FORMAT, "winners": entries}, indent=1).encode())
    return True


def current() -> Mapping[str, BestConfig]:
    """The winners that calls use. A fault in the file costs speed, never a result."""
    try:
        status = (file := path()).stat()
    except OSError:
        return {}
    return _read_once(file, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=1)
def _read_once(file: Path, state: tuple[int, ...]) -> Mapping[str, BestConfig]:
    try:
        return read(file)
    except (ArgumentError, OSError) as error:
        log.warning("ckdsl: kernels run untuned, because %s", error)
        return {}


@dataclass(frozen=True)
class TuningKey:
    """Where the file keeps the winner for a call."""

    call: str
    inputs: Mapping[str, Array]  # the arrays that the key covers
    of_step: Callable[[Step], str]

    def schedule_for(self, step: Step, schedules: Mapping[str, str]) -> str | None:
        return schedules.get(self.of_step(step), step.schedule)


def tuned(call: PlannedCall, key: TuningKey) -> PlannedCall:
    """The call as its winner would have it, if it has one that still builds."""
    winner = current().get(key.call)
    if winner is None or winner.shapes not in (None, exact_shapes(key.inputs)):
        return call
    try:
        better = call.replanned(**winner.options) if winner.options else call
        steps = tuple(replace(step, schedule=key.schedule_for(step, winner.schedules)) for step in better.plan.steps)
        better = replace(better, plan=replace(better.plan, steps=steps))
        for kernel in better.kernels():
            _ = kernel.build
    except Error as error:
        log.warning("ckdsl: %s runs untuned, because its entry in %s fails: %s", winner.call, path(), error.message)
        return call
    return better


def exact_shapes(arrays: Mapping[str, Array]) -> list[list[int]]:
    return [list(map(estimate, arrays[name].shape)) for name in sorted(arrays)]


def call_key(name: str, arch: str, facts: Iterable[str], arrays: Mapping[str, Array]) -> str:
    """Equal for calls whose extents round up to the same powers of two. Stored files depend on its exact form."""
    classes = [f"{key} {x.dtype.name} {[(estimate(n) - 1).bit_length() for n in x.shape]}" for key, x in arrays.items()]
    return cache.digest(name, arch, *sorted(facts), *sorted(classes))[:32]


def kernel_key(module: SourceModule, name: str, schedule: str | None, constants: Mapping[str, object]) -> str:
    """Changes with the text of the kernel or of its helpers, and not with where they stand."""
    nodes = syntax.walk(reachable(module.kernel(name)[1], constants))
    lines = dict.fromkeys(node.span.text.strip() for node in nodes)
    return f"{name} {constants_key([*lines, schedule or ''], constants)}"


def constants_key(texts: Iterable[str], constants: Mapping[str, object]) -> str:
    return cache.digest(*texts, *sorted(f"{key}={_spelling(value)}" for key, value in constants.items()))[:16]


def _spelling(constant: Any) -> str:
    if isinstance(constant, tuple | list):
        return str([_spelling(item) for item in constant])
    return constant.definition.name if isinstance(constant, Closure) else str(as_dtype(constant) or constant)
