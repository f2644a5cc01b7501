"""Pools of threads and of processes for builds. Leaving one by an exception, such as Ctrl-C, ends its compilers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import Connection

from ckdsl.builds import cancellation


class ThreadPool(ThreadPoolExecutor):
    def __init__(self) -> None:
        self._abandoned = threading.Event()
        super().__init__(os.cpu_count(), initializer=cancellation.follow, initargs=(self._abandoned,))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._abandoned.set()
        self.shutdown(cancel_futures=error is not None)


class ProcessPool(ProcessPoolExecutor):
    """Its workers also end when this process does, however it dies. A forked one cannot use the GPU."""

    def __init__(self, workers: int | None, method: str = "spawn") -> None:
        self._ends = multiprocessing.Pipe(duplex=False)
        super().__init__(workers, multiprocessing.get_context(method), _end_with_the_parent, self._ends)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._ends[1].close()
        self.shutdown(cancel_futures=error is not None)


def _end_with_the_parent(reader: Connection, writer: Connection) -> None:
    """The parent holds the pipe's only writer, and never writes."""

    def watch() -> None:
        reader.poll(None)
        os._exit(1)

    writer.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent too
    threading.Thread(target=watch, daemon=True).start()
