"""Lets a pool stop the builds in its threads, which no signal reaches."""

from __future__ import annotations

import threading

_thread = threading.local()


def follow(abandoned: threading.Event) -> None:
    """From now on, this thread's builds stop when the event is set."""
    _thread.abandoned = abandoned


def is_cancelled() -> bool:
    return hasattr(_thread, "abandoned") and _thread.abandoned.is_set()
