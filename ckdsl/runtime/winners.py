"""The file of tuned schedules. It is read only when a call is first planned, so a warm call pays nothing for it."""

from __future__ import annotations

import functools
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import platformdirs

from ckdsl.builds import cache
from ckdsl.errors import ArgumentError, Error
from ckdsl.frontend import SourceModule, amendments, syntax
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.schedules import reachable
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.calls import Call
from ckdsl.runtime.program import SourceProgram

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Winner:
    call: str  # what was tuned, for people
    arch: str
    device: str  # what ranked the candidates
    is_timed: bool  # false if it was the emulator's counts
    gain: float  # the untuned cost over the winner's
    schedules: dict[str, str]  # by `kernel_key`
    options: dict[str, int]  # of a library function
    shapes: list[list[int]] | None = None  # set if it serves these shapes alone, and not all in their class

    def __str__(self) -> str:
        return f"{self.call}, {'timed' if self.is_timed else 'ranked by counts, not times,'} on {self.device}"

    def choices(self) -> list[str]:
        schedules = [f"{key.partition(' ')[0]}: schedule='{text}'" for key, text in self.schedules.items()]
        return [*schedules, *(f"{name}={value}" for name, value in self.options.items())]


def path() -> Path:
    return Path(os.environ.get("CKDSL_TUNING") or platformdirs.user_data_path("ckdsl") / "tuning.json")


def read(file: Path) -> dict[str, Winner]:
    """Every winner by its key. A file that is damaged, or from a newer ckdsl, is an error."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] > FORMAT:
            raise ArgumentError(
                f"{file} has format {content['format']}, and this ckdsl reads up to {FORMAT}; "
                "upgrade ckdsl, or set CKDSL_TUNING to another file"
            )
        return {key: _checked(Winner(**entry)) for key, entry in content["winners"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as cause:
        raise ArgumentError(f"{file} is not a file of tuning results ({cause!r:.100}); mend it or move it") from None


def _checked(winner: Winner) -> Winner:
    kinds = (str, str, str, bool, int | float, dict, dict, list | None)
    for field, kind in zip(fields(winner), kinds, strict=True):
        if not isinstance(getattr(winner, field.name), kind):
            raise TypeError(f"'{field.name}' has the wrong type")
    if not all(isinstance(text, str) for text in winner.schedules.values()):
        raise TypeError("a schedule is not text")
    return winner


def store(key: str, winner: Winner) -> bool:
    """Adds a winner to the file, unless it would put counts in place of a timing."""
    from filelock import FileLock

    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        winners = read(file)
        if key in winners and winners[key].is_timed and not winner.is_timed:
            return False
        entries = {name: asdict(each) for name, each in (winners | {key: winner}).items()}
        with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
            with (partial := Path(folder, file.name)).open("w", encoding="utf-8") as stream:
                json.dump({"format": FORMAT, "winners": entries}, stream, indent=1)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(file)
    return True


def current() -> Mapping[str, Winner]:
    """The winners that calls use. A fault in the file costs speed, never a result."""
    try:
        status = (file := path()).stat()
    except OSError:
        return {}
    return _read_once(file, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=1)
def _read_once(file: Path, state: tuple[int, ...]) -> Mapping[str, Winner]:
    try:
        return read(file)
    except (ArgumentError, OSError) as error:
        log.warning("ckdsl: kernels run untuned, because %s", error)
        return {}


def find(key: str, arrays: Mapping[str, Array]) -> Winner | None:
    winner = current().get(key)
    return winner if winner and winner.shapes in (None, exact_shapes(arrays)) else None


def exact_shapes(arrays: Mapping[str, Array]) -> list[list[int]]:
    return [list(arrays[name].shape) for name in sorted(arrays)]


def call_key(name: str, arch: str, facts: Iterable[str], arrays: Mapping[str, Array]) -> str:
    """Equal for calls whose extents round up to the same powers of two. Stored files depend on its exact form."""
    classes = [f"{key} {x.dtype.name} {[(n - 1).bit_length() for n in x.shape]}" for key, x in arrays.items()]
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


def inputs_of(module: SourceModule, name: str, call: Call) -> dict[str, Array]:
    outputs = {parameter.name for parameter in module.kernel(name)[0].outputs}
    return {key: array for key, array in call.arrays.items() if key not in outputs}


def schedule_for(
    module: SourceModule, name: str, schedule: str | None, arch: str, constants: Mapping[str, object], call: Call
) -> str | None:
    """The schedule for a direct call of a kernel: the one that won for such calls, or else the caller's."""
    if amendments.is_amended(schedule) or not current():
        return schedule
    key, inputs = kernel_key(module, name, schedule, constants), inputs_of(module, name, call)
    winner = find(call_key(key, arch, (), inputs), inputs)
    if winner is None or (text := winner.schedules.get(key)) is None:
        return schedule
    try:
        tuned = amendments.resolve(module, name, text, arch, constants)
        program = SourceProgram(module.specialize(name, constants, schedule=tuned, present=call.values), tuned, arch)
        program.build(program.variant(call.arrays))
    except Error as error:
        report_stale(winner, error)
        return schedule
    return text


def report_stale(winner: Winner, error: Error) -> None:
    log.warning("ckdsl: %s runs untuned, because its entry in %s fails: %s", winner.call, path(), error.message)
