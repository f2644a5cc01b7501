"""Builds, signatures and plans as JSON, for the cache and for libraries.

A record is an object whose "@" names its class. Users keep libraries, so a record's names are part of that format:
a new field needs a default, and any other change needs a new version in deploy/archive.py.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ckdsl.builds import plan
from ckdsl.builds.plan import Build
from ckdsl.errors import Span
from ckdsl.ir.types import DTYPES, DType

_BUILD_RECORDS: list[type] = [x for x in vars(plan).values() if isinstance(x, type) and dataclasses.is_dataclass(x)]
_BUILD_RECORDS.append(Span)


def to_data(thing: Any) -> Any:
    """What `json` can write, but for bytes, which are left to the caller."""
    if isinstance(thing, DType):
        return {"@": "DType", "name": thing.name}
    if dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
        names = getattr(thing, "_fields", None) or [field.name for field in dataclasses.fields(thing)]
        return {"@": type(thing).__name__, **{name: to_data(getattr(thing, name)) for name in names}}
    if isinstance(thing, Mapping):
        return {name: to_data(value) for name, value in thing.items()}
    return [to_data(item) for item in thing] if isinstance(thing, tuple | list) else thing


def from_data(data: Any, records: Iterable[type] = ()) -> Any:
    """Lists become tuples. No class is made but those of a build and `records`."""
    classes: dict[str, Any] = {record.__name__: record for record in [*_BUILD_RECORDS, *records]}
    classes["DType"] = lambda name: DTYPES[name]

    def read(item: Any) -> Any:
        if isinstance(item, dict):
            fields = {name: read(value) for name, value in item.items() if name != "@"}
            return classes[item["@"]](**fields) if "@" in item else fields
        return tuple(map(read, item)) if isinstance(item, list) else item

    return read(data)


def to_blobs(build: Build) -> dict[str, bytes]:
    facts = {name: value for name, value in to_data(build).items() if name not in ("source", "binary")}
    return {"source": build.source.encode(), "binary": build.binary, "facts": json.dumps(facts).encode()}


def from_blobs(blobs: Mapping[str, bytes]) -> Build:
    build: Build = from_data(
        json.loads(blobs["facts"]) | {"source": blobs["source"].decode(), "binary": blobs["binary"]}
    )
    return build
