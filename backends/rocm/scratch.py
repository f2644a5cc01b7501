"""A temporary folder and the command that runs in it. Neither outlives this process, even after SIGKILL."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckdsl.builds.cancellation import is_cancelled
from ckdsl.errors import ToolchainError

_POLL_SECONDS = 0.1
# Its input is a pipe from this process, so it ends if the process dies. The last line is the running command's group.
_WATCHDOG = 'while read line; do group=$line; done; [ -z "$group" ] || kill -9 "-$group"; rm -rf "$1"'
# The command holds that pipe open until it has named its own group, so it is never running unwatched.
_ANNOUNCE = 'echo $$ >&0; exec "$@" </dev/null'

_start = functools.partial(subprocess.Popen, stderr=subprocess.STDOUT, errors="replace", start_new_session=True)


@dataclass(frozen=True)
class Scratch:
    path: Path
    _watchdog: int  # the pipe to it

    def run(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], seconds: float
    ) -> subprocess.CompletedProcess[str]:
        """Its stdout and stderr come back together, as `stdout`."""
        words, variables = ["/bin/sh", "-c", _ANNOUNCE, name, *command], {**environment, "TMPDIR": str(self.path)}
        with _start(words, cwd=self.path, env=variables, stdin=self._watchdog, stdout=subprocess.PIPE) as process:
            try:
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline:
                    if is_cancelled():
                        raise ToolchainError("the build was cancelled")
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        output, _ = process.communicate(timeout=_POLL_SECONDS)
                        return subprocess.CompletedProcess(command, process.returncode, output)
                raise ToolchainError(f"{name} did not finish in {seconds:g} s")
            finally:
                if process.returncode is None:  # the work may be done by a grandchild, so end the whole group
                    os.killpg(process.pid, signal.SIGKILL)
                os.write(self._watchdog, b"\n")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Scratch]:
    # The watchdog starts before the folder exists, and ends after it is gone.
    path = Path(tempfile.gettempdir(), f"ckdsl-{uuid.uuid4().hex}")
    words = ["/bin/sh", "-c", _WATCHDOG, "sh", str(path)]
    with _start(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as watchdog:
        assert watchdog.stdin is not None
        try:
            path.mkdir(mode=0o700)
            yield Scratch(path, watchdog.stdin.fileno())
        finally:
            shutil.rmtree(path, ignore_errors=True)
            watchdog.kill()  # closing its pipe would not end it while a forked worker holds a copy
