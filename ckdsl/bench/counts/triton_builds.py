"""Builds a Triton kernel for an AMD target with no GPU, and runs it in the emulator."""

from __future__ import annotations

import importlib.metadata
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ckdsl.backends.emulator import CodeObject, launch
from ckdsl.builds import cache
from ckdsl.targets import TARGETS

_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i8", "uint8": "u8", "int32": "i32"}
_TYPES |= {"int64": "i64", "float8_e4m3fn": "fp8e4nv", "float8_e4m3fnuz": "fp8e4b8"}


class DoesNotFit(Exception):
    """The setting needs more shared memory than the target has."""


def version() -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name="triton")), None)


def emulate(kernel: Any, arch: str, grid: Sequence[int], arguments: list[Any], options: Mapping[str, Any]) -> None:
    """`arguments` are numpy arrays and scalars. `options` has the constants, and `num_warps` and the like."""
    types = ["*" * isinstance(x, np.ndarray) + _TYPES[x.dtype.name] for x in arguments]
    # As Triton's launcher would find, for small and aligned tensors.
    are_round = [isinstance(x, np.ndarray) or (x.dtype.kind == "i" and bool(x % 16 == 0)) for x in arguments]
    key = cache.digest(repr((version(), kernel.cache_key, arch, types, are_round, options)))
    built = cache.get_or_build(key, lambda: _compile(kernel, arch, types, are_round, options))
    if (shared := json.loads(built["shared"])) > TARGETS[arch].shared_bytes:
        raise DoesNotFit
    x, y, z = (*grid, 1, 1)[:3]
    block, code = (options["num_warps"] * TARGETS[arch].lanes, 1, 1), CodeObject(built["binary"])
    # Triton appends two pointers, to workspaces that these kernels do not use.
    arguments = [*arguments, None, None]
    launch(code, kernel.__name__, (x, y, z), block, arguments, shared_bytes=shared, check=False, progress=None)


def _compile(
    kernel: Any, arch: str, types: list[str], are_round: list[bool], options: Mapping[str, Any]
) -> cache.Blobs:
    import triton  # type: ignore[import-untyped]
    from triton.backends.compiler import GPUTarget  # type: ignore[import-untyped]

    constants = {name: value for name, value in options.items() if name in kernel.arg_names}
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    hints = {
        (number,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * type_.startswith("*")]
        for number, type_ in enumerate(types)
        if are_round[number]
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    settings = {name: value for name, value in options.items() if name not in constants}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about defaults that a later Triton will change
        compiled = triton.compile(source, target=GPUTarget("hip", arch, TARGETS[arch].lanes), options=settings)
    return {"binary": compiled.asm["hsaco"], "shared": json.dumps(compiled.metadata.shared).encode()}
