"""The dispatcher's config JSON, its kernel names and its profiles."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.fmha.config import ALGORITHM, PADDING, SIGNATURE, TILE, WARP, WAVE, FmhaKernelConfig
from ckdsl.fmha.features import Features, canonical, switch
from ckdsl.fmha.profiles import find_profile
from ckdsl.library.planner import integer

_KEYS = ("arch", "signature", "algorithm", "profile", "receipt")
_SIGNATURE_KEYS = (*SIGNATURE, "fp8_static_quant", "store_randval")
# These are not FmhaKernelConfig's defaults.
_ALGORITHM: Mapping[str, Any] = {
    "pipeline": "qr",
    "tile": [128, 64, 32, 128, 32, 128],
    "wave": [2, 2, 1, 2, 2, 1, 1, 1, 1],
    "warp": [32, 32, 16, 32, 32, 16, 16, 16, 16],
    "padding": [True] * 4,
    "block_per_cu": 1,
    "num_wave_groups": 1,
    "use_trload": False,
}
# The fields that each list fills, and how many values it may have.
_LISTS = {"tile": (TILE, (6, 9)), "wave": (WAVE, (9,)), "warp": (WARP, (9,)), "padding": (PADDING, (4,))}
_ALGORITHM_KEYS = (
    *_ALGORITHM,
    *("max_splits_log2", "max_seq_len_q", "selection_rank", "constraint_tag", "hdim_q_alignment", "hdim_v_alignment"),
)


@dataclass(frozen=True)
class Entry:
    """One config of a file."""

    name: str
    config: FmhaKernelConfig
    excluded_by: str | None  # the profile that leaves it out


def read_configs(path: Path, archs: Collection[str] = ()) -> list[Entry]:
    """The configs of a file, all checked. With `archs`, each comes once for each of those, in place of its own."""
    found = parse_json(path.read_bytes(), str(path))
    documents = found if isinstance(found, list) else [found]
    if not documents:
        raise ArgumentError(f"{path} lists no config")
    entries = []
    for number, document in enumerate(documents, 1):
        try:
            entries += [_entry(document, arch) for arch in archs or [""]]
        except ArgumentError as error:
            where = f"{path}, config {number}" if documents is found else path
            raise ArgumentError(f"{where}: {error.message}") from None
    return entries


def parse_json(data: bytes, source: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as cause:
        raise ArgumentError(f"{source} is not JSON: {cause}") from None


def as_object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ArgumentError(f"{name} must be a JSON object, not {json.dumps(value):.60}")
    return value


def config_from_json(document: object) -> FmhaKernelConfig:
    """The config that one JSON object describes. Its values are checked by `Features.of`."""
    document = _known("the config", document, _KEYS, is_closed=False)
    if "signature" not in document:
        raise ArgumentError("the config has no 'signature'")
    signature = _known("'signature'", document["signature"], _SIGNATURE_KEYS, is_closed=True)
    algorithm = {**_ALGORITHM, **_known("'algorithm'", document.get("algorithm", {}), _ALGORITHM_KEYS, is_closed=False)}

    fields = {key: signature[key] for key in SIGNATURE if key in signature} | {key: algorithm[key] for key in ALGORITHM}
    for key in _LISTS:
        fields |= _spread(key, algorithm)
    config = FmhaKernelConfig(**fields)
    config.gfx_arch, config.hdim_v = document.get("arch", config.gfx_arch), signature.get("hdim_v", config.hdim_q)
    if switch("store_randval", signature.get("store_randval", False)):
        config.dropout_variant = "dropout_wg16_storerandval"
    if switch("fp8_static_quant", signature.get("fp8_static_quant", False)) and Features(config).qscale == "no":
        config.qscale = "pertensor"
    return config


def kernel_name_from_config(config: dict[str, Any]) -> str:
    """The dispatcher's name for the kernel of one JSON object."""
    given = config_from_json(config)
    features, signature = Features(given), config["signature"]
    described = {
        "family": given.family,
        "dtype": given.data_type,
        "mode": given.mode,
        "vlayout": given.vlayout,
        "mask": features.mask,
        "bias": features.bias,
        "rope": features.rope,
        "qscale": canonical("qscale", signature.get("qscale", "no")),
        "kv_memory": features.kv_memory_layout,
        "kv_lookup": features.kv_lookup_table,
        "sig": signature,
        "alg": config.get("algorithm", {}),
    }
    digest = hashlib.sha1(json.dumps(described, sort_keys=True).encode(), usedforsecurity=False).hexdigest()[:12]
    sizes = f"h{given.hdim_q}x{given.hdim_v}"
    return f"fmha_{given.family}_{given.data_type}_{given.mode}_{sizes}_{given.pipeline}_{digest}"


def _entry(document: object, arch: str) -> Entry:
    document = as_object("a config", document) | ({"arch": arch} if arch else {})
    config = config_from_json(document)
    name = kernel_name_from_config(document)
    profile, allows = find_profile(document.get("profile") or document.get("receipt"))
    return Entry(name, config, None if allows(Features(config)) else profile)


def _known(name: str, value: object, keys: Collection[str], is_closed: bool) -> dict[str, Any]:
    """Where a key cannot bear on results, one that is unknown passes, unless it looks like a slip for a known one."""
    found = as_object(name, value)
    for key in sorted(found.keys() - set(keys)):
        if (hint := did_you_mean(key.lower(), keys)) or is_closed:
            raise ArgumentError(f"{name} has no key {key!r:.60}{hint}")
    return found


def _spread(key: str, algorithm: Mapping[str, Any]) -> dict[str, int]:
    """One of the algorithm's lists, as the config's fields."""
    fields, counts = _LISTS[key]
    values = algorithm[key]
    if not isinstance(values, list | tuple) or len(values) not in counts:
        raise ArgumentError(f"'{key}' must list {' or '.join(map(str, counts))} values, not {values!r:.60}")
    if key == "padding":
        return {field: 8 if pad == 8 else int(switch(key, pad)) for field, pad in zip(fields, values, strict=True)}
    return {field: integer(key, value) for field, value in zip(fields, values, strict=False)}
