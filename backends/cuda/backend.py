"""The Hopper backend: CUDA C++, built by NVRTC."""

from __future__ import annotations

import logging

from ckdsl.backends.backend import Backend
from ckdsl.backends.cuda import nvrtc
from ckdsl.builds.build import Build, LaunchConfig, Resources
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant
from ckdsl.targets import Target

log = logging.getLogger(__name__)


def _emit(function: Function, target: Target, variant: Variant) -> tuple[str, LaunchConfig]:
    from ckdsl.backends.cuda.emitter import CudaEmitter  # not needed for a cached kernel

    return CudaEmitter(function, target, variant).emit()


def _compile(source: str, config: LaunchConfig, target: Target) -> Build:
    compiled = nvrtc.compile_cuda(source)
    for remark in compiled.remarks:
        log.warning("ptxas had to slow %s down: %s", config.symbol, remark)
    waves = config.threads // target.lanes
    resources = Resources(compiled.registers, 0, compiled.stack_bytes, config.dynamic_shared_bytes, waves)
    return Build(target.name, source, compiled.binary, config, resources, tuple(compiled.remarks))


BACKEND = Backend(_emit, _compile, nvrtc.disassemble, nvrtc.nvrtc_identity)
