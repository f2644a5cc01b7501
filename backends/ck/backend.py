"""The AMD backend: CK-tile C++, built by hipcc."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ckdsl.backends.backend import Backend
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.builds.build import Build, LaunchConfig, Resources
from ckdsl.errors import CompilerBug
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant
from ckdsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from ckdsl.backends.emulator.code_object import CodeObject

# A lambda that is not inlined needs scratch.
_INLINE = ("-mllvm", "-inline-threshold=1000000")
# So does a tile that a rolled loop indexes, and by default LLVM ignores `#pragma unroll` on a long one.
_UNROLL = ("-mllvm", "-pragma-unroll-threshold=1000000")
# Otherwise both sides of a scalar branch are laid end to end, and what either needs is held through the other. LLVM
# leaves it off for the miscompiles that it has had, so it is given only to the release that we fuzz under it.
PINNED_FLAGS = ("-mllvm", "-structurizecfg-skip-uniform-regions")
PACKED_F32, NO_HOISTING = "packed_f32", "no_hoisting"  # a kernel's `LaunchConfig.options`
_SCRATCH_ACCESS = re.compile(r"\b(scratch_|flat_|buffer_store\w* \S+, off,)")  # the last on gfx90a


def flags(arch: str, is_pinned: bool = False, options: tuple[str, ...] = ()) -> tuple[str, ...]:
    found, off = [*_INLINE, *_UNROLL], list(TARGETS[arch].features_off)
    if PACKED_F32 not in options:
        # We make our own pairs. The SLP vectorizer's reach across branches, and copy whole tiles.
        found.insert(0, "-fno-slp-vectorize")
        off += ["packed-fp32-ops"] * (TARGETS[arch].architecture == "CDNA")
    if NO_HOISTING in options:
        found += ["-mllvm", "-disable-machine-licm"]
    features = [x for name in off for x in ("-Xclang", "-target-feature", "-Xclang", f"-{name}")]
    return (*found, *features, *PINNED_FLAGS * is_pinned)


def _emit(function: Function, target: Target, variant: Variant) -> tuple[str, LaunchConfig]:
    from ckdsl.backends.ck.emitter import CkEmitter  # not needed for a cached kernel

    return CkEmitter(function, target, variant).emit()


def _compile(source: str, config: LaunchConfig, target: Target) -> Build:
    from ckdsl.backends.ck.wait_states import compile_safely

    options, warnings = flags(target.name, find_toolchain().hipcc.is_pinned, config.options), list[str]()
    code = compile_safely(source, target.name, options, warnings.append)
    kernel = code.kernels[config.symbol]
    if kernel.shared_bytes:
        raise CompilerBug(
            f"{config.symbol} has {kernel.shared_bytes} bytes of static LDS, so `unknown()` changes values"
        )
    waves = config.threads // target.lanes
    resources = Resources(kernel.vgprs, kernel.sgprs, spilled_bytes(code), config.dynamic_shared_bytes, waves)
    return Build(target.name, source, code.binary, config, resources, tuple(warnings))


def spilled_bytes(code: CodeObject) -> int:
    """Its one kernel's scratch, if that is touched. LLVM may reserve some for a spill that it then does without."""
    (kernel,) = code.kernels.values()
    is_touched = kernel.scratch_bytes and (kernel.vgpr_spills or _SCRATCH_ACCESS.search(code.disassembly()))
    return kernel.scratch_bytes if is_touched else 0


def _disassemble(binary: bytes) -> str:
    from ckdsl.backends.emulator.code_object import CodeObject

    return CodeObject(binary).disassembly()


BACKEND = Backend(_emit, _compile, _disassemble, lambda: find_toolchain().identity)
