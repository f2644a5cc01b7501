"""The interface of Composable Kernel's FMHA dispatcher, `fmha_utils`, over ckdsl's library. See docs/fmha.md."""

from ckdsl.fmha.building import FmhaRegistry, FmhaSetupResult, setup_fmha_dispatcher, setup_multiple_fmha_dispatchers
from ckdsl.fmha.config import FmhaKernelConfig, FmhaKernelSpec, spec_to_config
from ckdsl.fmha.config_json import kernel_name_from_config
from ckdsl.fmha.library import FmhaDispatcherLib
from ckdsl.fmha.machine import detect_gpu_arch, fmha_compile_flags, get_dispatcher_root
from ckdsl.fmha.records import FmhaProblem, FmhaResult
from ckdsl.fmha.reference import (
    FmhaValidator,
    _bf16_to_float32,
    _float32_to_bf16,
    cpu_attention_bwd,
    cpu_attention_fwd,
    cpu_attention_fwd_with_intermediates,
)
from ckdsl.fmha.runner import FmhaRunner

__all__ = [
    "FmhaDispatcherLib",
    "FmhaKernelConfig",
    "FmhaKernelSpec",
    "FmhaProblem",
    "FmhaRegistry",
    "FmhaResult",
    "FmhaRunner",
    "FmhaSetupResult",
    "FmhaValidator",
    "_bf16_to_float32",
    "_float32_to_bf16",
    "cpu_attention_bwd",
    "cpu_attention_fwd",
    "cpu_attention_fwd_with_intermediates",
    "detect_gpu_arch",
    "fmha_compile_flags",
    "get_dispatcher_root",
    "kernel_name_from_config",
    "setup_fmha_dispatcher",
    "setup_multiple_fmha_dispatchers",
    "spec_to_config",
]
