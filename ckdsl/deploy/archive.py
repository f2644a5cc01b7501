"""A library's file: a ZIP archive of one manifest, and each build's binary and source. docs/deploying.md has more."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckdsl.builds import saved
from ckdsl.deploy.functions import SavedPlan
from ckdsl.deploy.origins import Origin
from ckdsl.deploy.prebuilt import SavedKernel
from ckdsl.errors import ArgumentError
from ckdsl.ir.signature import Requirement, Scalar, Signature, Tensor
from ckdsl.runtime.calls import Declaration
from ckdsl.runtime.plan import Buffer, Plan, Step, View

FORMAT, VERSION = "ckdsl library", 1
_MANIFEST = "manifest.json"
_RECORDS = (SavedKernel, Declaration, Signature, Tensor, Scalar, Requirement, SavedPlan, Plan, Step, View, Buffer)


@dataclass
class Contents:
    metadata: dict[str, Any] = field(default_factory=dict)
    kernels: list[SavedKernel] = field(default_factory=list)
    names: dict[str, list[int]] = field(default_factory=dict)  # places in `kernels`
    plans: list[SavedPlan] = field(default_factory=list)


def to_bytes(contents: Contents) -> bytes:
    """Equal contents give equal bytes."""
    members: dict[str, bytes] = {}
    builds: list[dict[str, object]] = []
    for index, kernel in enumerate(contents.kernels):
        for axes, build in kernel.builds.items():
            folder = f"builds/{hashlib.sha256(build.source.encode() + build.binary).hexdigest()[:16]}-{len(builds)}"
            members |= {f"{folder}/{name}": blob for name, blob in saved.to_blobs(build).items()}
            builds.append({"kernel": index, "variant": axes, "folder": folder})
    kernels = saved.to_data([replace(kernel, builds={}) for kernel in contents.kernels])
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "metadata": contents.metadata,
        "names": contents.names,
        "kernels": kernels,
        # Origins have a table of their own, which a release that knows nothing of them passes over.
        "origins": [kernel.pop("origin") for kernel in kernels],
        "builds": builds,
        "plans": saved.to_data(contents.plans),
    }
    try:
        members = {_MANIFEST: json.dumps(manifest).encode()} | members
    except (TypeError, ValueError) as cause:
        raise ArgumentError(f"a library's metadata must be JSON: {cause}") from None
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, blob in members.items():
            archive.writestr(zipfile.ZipInfo(name), blob, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def read(path: Path) -> Contents:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r:.60}")
            if manifest["version"] > VERSION:
                raise ArgumentError(
                    f"{path} is a library of version {manifest['version']}, and this ckdsl reads versions up to "
                    f"{VERSION}; upgrade ckdsl"
                )
            return _contents(manifest, archive)
    except OSError as cause:
        raise ArgumentError(f"cannot read {path}: {cause.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, LookupError, TypeError, ValueError) as cause:
        raise ArgumentError(f"{path} is damaged, or is not a ckdsl library: {cause}") from None


def _contents(manifest: dict[str, Any], archive: zipfile.ZipFile) -> Contents:
    kernels = list(saved.from_data(manifest["kernels"], _RECORDS))
    for place, origin in enumerate(saved.from_data(manifest.get("origins", []), [Origin])):
        kernels[place] = replace(kernels[place], origin=origin)
    for entry in manifest["builds"]:
        blobs = {name: archive.read(f"{entry['folder']}/{name}") for name in ("facts", "source", "binary")}
        kernels[entry["kernel"]].builds[tuple(entry["variant"])] = saved.from_blobs(blobs)
    plans = list(saved.from_data(manifest["plans"], _RECORDS))
    return Contents(manifest["metadata"], kernels, manifest["names"], plans)
