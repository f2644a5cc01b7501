"""Syntax trees kept on disk. Importing lark and parsing would be half the time that a cached kernel takes to load."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from pathlib import Path

import platformdirs

from ckdsl import errors, grammar
from ckdsl.frontend import syntax

_MOST_TREES = 512


def parse(text: str, path: str) -> list[syntax.Node]:
    """As `parser.parse`. A fault in what is kept costs a parse, never a result."""
    key = hashlib.sha256(_reader() + ascii((path, text)).encode()).hexdigest()
    file = platformdirs.user_cache_path("ckdsl") / "trees" / key
    with contextlib.suppress(OSError, RecursionError), file.open("rb") as stream:
        checksum, payload = stream.read(32), stream.read()
        # A pickle is code, so it must be our own.
        if os.fstat(stream.fileno()).st_uid == os.geteuid() and checksum == hashlib.sha256(payload).digest():
            items: list[syntax.Node] = pickle.loads(payload)
            return items

    from ckdsl.frontend import parser

    items = parser.parse(text, path)
    with contextlib.suppress(OSError, RecursionError):
        _keep(file, pickle.dumps(items))
    return items


def _keep(file: Path, payload: bytes) -> None:
    for folder in (file.parent.parent, file.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if len(names := os.listdir(file.parent)) >= _MOST_TREES:
        for old in sorted((file.parent / name for name in names), key=os.path.getmtime)[: len(names) // 2]:
            old.unlink()
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
        partial.write(hashlib.sha256(payload).digest() + payload)
    os.replace(partial.name, file)


@functools.cache
def _reader() -> bytes:
    """A digest of all that decides a tree, besides its text."""
    files = [*Path(grammar.__file__).parent.glob("*.lark"), Path(errors.__file__), *Path(__file__).parent.glob("*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()
