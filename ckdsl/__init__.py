"""A tile language for GPU kernels, compiled to AMD CK-tile and NVIDIA Hopper, or interpreted on numpy."""

import importlib
from typing import TYPE_CHECKING, Any

from ckdsl.errors import ArgumentError, CompileError, CompilerBug, DeviceError, Error, KernelError, ToolchainError

if TYPE_CHECKING:
    from ckdsl.deploy.library import Library as Library
    from ckdsl.runtime.devices import ARCHS as ARCHS
    from ckdsl.runtime.kernel import Kernel as Kernel
    from ckdsl.runtime.module import Module as Module
    from ckdsl.runtime.module import load as load
    from ckdsl.runtime.module import loads as loads

# The module that defines each name. It is imported when the name is first used.
_EXPORTS = {
    "ARCHS": "ckdsl.runtime.devices",
    "BlockMask": "ckdsl.library.blocks",
    "Helper": "ckdsl.runtime.helper",
    "Kernel": "ckdsl.runtime.kernel",
    "KernelTemplate": "ckdsl.runtime.module",
    "Library": "ckdsl.deploy.library",
    "MissingKernel": "ckdsl.deploy.prebuilt",
    "Module": "ckdsl.runtime.module",
    "SourceWarning": "ckdsl.runtime.module",
    "export_header": "ckdsl.deploy.header",
    "load": "ckdsl.runtime.module",
    "loads": "ckdsl.runtime.module",
    "alibi_slopes": "ckdsl.library.scores",
    "append_kv": "ckdsl.library.append",
    "attention": "ckdsl.library.attention",
    "attention_backward": "ckdsl.library.backward",
    "attention_paged": "ckdsl.library.attention",
    "attention_varlen": "ckdsl.library.attention",
    "attention_varlen_backward": "ckdsl.library.backward",
    "block_mask": "ckdsl.library.blocks",
    "gemm": "ckdsl.library.gemm",
    "merge_attention": "ckdsl.library.merge",
    "quantize": "ckdsl.library.quantization",
    "build_all": "ckdsl.tuning.building",
    "trap": "ckdsl.interpreter.traps",
    "tune": "ckdsl.tuning.tuner",
}

__all__ = ["ArgumentError", "CompileError", "CompilerBug", "DeviceError", "Error", "KernelError", "ToolchainError"]
__all__ += _EXPORTS


def __getattr__(name: str) -> Any:
    if name == "torch":  # not in __all__, as it needs an extra
        return importlib.import_module("ckdsl.torch")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'ckdsl' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(_EXPORTS[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
