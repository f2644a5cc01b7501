"""The on-disk cache of built kernels. A fault in it can cost a build, never a result."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgpack  # type: ignore[import-untyped, unused-ignore]
import platformdirs

from ckdsl.builds.files import replace_file

log = logging.getLogger(__name__)

Blobs = dict[str, bytes]

# An entry is this line, the SHA-256 of the rest, and the blobs as a msgpack map.
_FORMAT = b"ckdsl cache 1\n"
_NAME = "[0-9a-f]" * 64


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float  # seconds since the epoch

    def peek(self) -> Blobs | None:
        """What it holds, unless it is damaged. This does not count as a use."""
        return _read(self.path)


def folder() -> Path:
    return Path(os.environ.get("CKDSL_CACHE") or platformdirs.user_cache_path("ckdsl") / "kernels")


def digest(*parts: str) -> str:
    """A key that changes with any of `parts`, and with where one ends and the next begins."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def has(key: str) -> bool:
    return _read(folder() / f"{digest(key)}.entry") is not None


def get_or_build(key: str, build: Callable[[], Blobs]) -> Blobs:
    """The blobs stored under `key`, else those of `build()`. Of racing callers one builds and the others wait."""
    path = folder() / f"{digest(key)}.entry"
    if (blobs := _read(path)) is not None:
        log.info("found %s", path)
        with contextlib.suppress(OSError):
            os.utime(path)
        return blobs

    from filelock import FileLock

    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The system releases this lock when its holder dies, so it cannot go stale.
            held.enter_context(FileLock(path.with_suffix(".lock"), mode=0o600))
        except OSError as cause:
            log.debug("building without a lock: %s", cause)
        if (blobs := _read(path)) is None:
            payload = msgpack.packb(blobs := build())
            try:
                replace_file(path, _FORMAT + hashlib.sha256(payload).digest() + payload, 0o600)
            except OSError as cause:
                _warn_once(path.parent, cause.strerror)
    return blobs


def entries() -> list[Entry]:
    """Every entry, the most recently used first."""
    found = []
    for path in folder().glob(f"{_NAME}.entry"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found.append(Entry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def prune(*, max_bytes: float = math.inf, max_age_seconds: float = math.inf) -> list[Entry]:
    """Removes the least recently used entries until both limits hold, and returns them."""
    removed, total, now = [], 0, time.time()
    for entry in entries():
        total += entry.size
        if total > max_bytes or now - entry.last_used > max_age_seconds:
            entry.path.unlink(missing_ok=True)
            removed.append(entry)
    _remove_leftovers()
    return removed


def _remove_leftovers() -> None:
    """Removes the locks and half-written files of builds that are no longer running."""
    from filelock import FileLock, Timeout

    for lock in folder().glob(f"{_NAME}.lock"):
        with contextlib.suppress(Timeout), FileLock(lock, timeout=0, mode=0o600):
            for leftover in [*folder().glob(f"{lock.stem}.*.partial"), lock]:
                leftover.unlink(missing_ok=True)


def _read(path: Path) -> Blobs | None:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():  # entries are code that we will run
                return None
            header, checksum, payload = file.read(len(_FORMAT)), file.read(32), file.read()
    except OSError:
        return None
    if header != _FORMAT or checksum != hashlib.sha256(payload).digest():
        log.info("%s is damaged or of another format", path)
        return None
    blobs: Blobs = msgpack.unpackb(payload)
    return blobs


@functools.cache
def _warn_once(where: Path, reason: str) -> None:
    log.warning("ckdsl: cannot save built kernels in %s (%s); set CKDSL_CACHE to another folder", where, reason)
