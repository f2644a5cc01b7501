"""The AMD backend: CK-tile C++, built by hipcc."""

from __future__ import annotations

from ckdsl.backends.backend import Backend
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.builds.plan import LaunchPlan, Resources
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant
from ckdsl.targets import Target

_FLAGS = (
    "-fno-slp-vectorize",  # the emitter makes its own pairs; LLVM's reach across branches, and then copy whole tiles
    # Otherwise both sides of a scalar branch are laid end to end, and what either needs is held through the other.
    *("-mllvm", "-structurizecfg-skip-uniform-regions"),
)
# With 16-bit registers, which are its default on gfx11, clang 21 packs the high halves of two registers wrongly.
_GFX11_FLAGS = ("-Xclang", "-target-feature", "-Xclang", "-real-true16")


def flags(arch: str) -> tuple[str, ...]:
    return (*_FLAGS, *_GFX11_FLAGS * (arch == "gfx1100"))


def _emit(function: Function, target: Target, variant: Variant) -> tuple[str, LaunchPlan]:
    from ckdsl.backends.ck.emitter import CkEmitter  # not needed for a cached kernel

    return CkEmitter(function, target, variant).emit()


def _compile(source: str, plan: LaunchPlan, target: Target) -> tuple[bytes, Resources]:
    from ckdsl.backends.emulator.code_object import CodeObject

    binary = find_toolchain().compile(source, target.name, flags=flags(target.name))
    kernel = CodeObject(binary).kernels[plan.symbol]
    waves = plan.threads // target.lanes
    return binary, Resources(kernel.vgprs, kernel.sgprs, kernel.scratch_bytes, plan.dynamic_shared_bytes, waves)


def _disassemble(binary: bytes) -> str:
    from ckdsl.backends.emulator.code_object import CodeObject

    return CodeObject(binary).disassembly()


BACKEND = Backend(_emit, _compile, _disassemble, lambda: find_toolchain().identity)
