"""The Hopper backend: CUDA C++, built by NVRTC."""

from __future__ import annotations

import logging

from ckdsl.backends.backend import Backend
from ckdsl.backends.cuda import nvrtc
from ckdsl.builds.build import LaunchConfig, Resources
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant
from ckdsl.targets import Target

log = logging.getLogger(__name__)


def _emit(function: Function, target: Target, variant: Variant) -> tuple[str, LaunchConfig]:
    from ckdsl.backends.cuda.emitter import CudaEmitter  # not needed for a cached kernel

    return CudaEmitter(function, target, variant).emit()


def _compile(source: str, config: LaunchConfig, target: Target) -> tuple[bytes, Resources]:
    compiled = nvrtc.compile_cuda(source)
    for remark in compiled.remarks:
        log.warning("ptxas had to slow %s down: %s", config.symbol, remark)
    waves = config.threads // target.lanes
    return compiled.binary, Resources(compiled.registers, 0, compiled.stack_bytes, config.dynamic_shared_bytes, waves)


BACKEND = Backend(_emit, _compile, nvrtc.disassemble, nvrtc.nvrtc_identity)
