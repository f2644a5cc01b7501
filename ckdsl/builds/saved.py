"""Builds, signatures and plans as JSON, for the cache and for libraries.

A record is an object whose "@" names its class. Users keep libraries, so a record's names are part of that format:
a new field needs a default, a new name needs an entry in `_STORED`, and any other change needs a new version.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ckdsl.builds import build as build_records
from ckdsl.builds.build import Build
from ckdsl.errors import Span
from ckdsl.ir.types import DTYPES, DType

_BUILD_RECORDS: list[type] = [
    x for x in vars(build_records).values() if isinstance(x, type) and dataclasses.is_dataclass(x)
]
_BUILD_RECORDS.append(Span)
# Names in the code, and the names that files have for them.
_STORED = {
    "LaunchConfig": "LaunchPlan",
    "LaunchConfig.persistent_workgroups": "resident",
    "LaunchConfig.dependent_launch": "starts_early",
    "Build.config": "plan",
    "SavedKernel.tile_extents": "reach",
}


def _stored(record: type, field: str = "") -> str:
    return _STORED.get(f"{record.__name__}.{field}", field) if field else _STORED.get(record.__name__, record.__name__)


def _fields(record: Any) -> dict[str, str]:
    """Each field by its stored name."""
    names = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
    return {_stored(record, name): name for name in names}


def to_data(thing: Any) -> Any:
    """What `json` can write, but for bytes, which are left to the caller."""
    if isinstance(thing, DType):
        return {"@": "DType", "name": thing.name}
    if dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
        fields = {key: to_data(getattr(thing, name)) for key, name in _fields(type(thing)).items()}
        return {"@": _stored(type(thing)), **fields}
    if isinstance(thing, Mapping):
        return {name: to_data(value) for name, value in thing.items()}
    return [to_data(item) for item in thing] if isinstance(thing, tuple | list) else thing


def from_data(data: Any, records: Iterable[type] = ()) -> Any:
    """Lists become tuples. No class is made but those of a build and `records`."""
    classes = {_stored(record): record for record in [*_BUILD_RECORDS, *records]}

    def read(item: Any) -> Any:
        if isinstance(item, dict):
            fields = {name: read(value) for name, value in item.items() if name != "@"}
            if item.get("@") in (None, "DType"):
                return DTYPES[fields["name"]] if "@" in item else fields
            names = _fields(record := classes[item["@"]])
            return record(**{names[key]: value for key, value in fields.items()})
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
