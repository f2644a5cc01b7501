"""A build as named blobs, for the cache."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from ckdsl.errors import Span
from ckdsl.runtime.plan import Argument, Assertion, Build, LaunchPlan, Resources, TensorMap


def to_blobs(build: Build) -> dict[str, bytes]:
    facts = {"arch": build.arch, "plan": asdict(build.plan), "resources": asdict(build.resources)}
    return {"source": build.source.encode(), "binary": build.binary, "facts": json.dumps(facts).encode()}


def from_blobs(blobs: dict[str, bytes]) -> Build:
    facts = json.loads(blobs["facts"], object_hook=lambda fields: {k: _frozen(v) for k, v in fields.items()})
    plan = facts["plan"]
    plan["arguments"] = tuple(Argument(**fields) for fields in plan["arguments"])
    plan["tensor_maps"] = tuple(TensorMap(**fields) for fields in plan["tensor_maps"])
    plan["assertions"] = tuple(Assertion(x["message"], x["span"] and Span(**x["span"])) for x in plan["assertions"])
    plan["lines"] = tuple((line, Span(**span)) for line, span in plan["lines"])
    resources = Resources(**facts["resources"])
    return Build(facts["arch"], blobs["source"].decode(), blobs["binary"], LaunchPlan(**plan), resources)


def _frozen(item: Any) -> Any:
    return tuple(map(_frozen, item)) if isinstance(item, list) else item
