"""What the compiler needs from a vendor's backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ckdsl.builds.build import Build, LaunchConfig
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant
from ckdsl.targets import Target

BUILD_SECONDS = 300.0  # after which a vendor's compiler is stopped


@dataclass(frozen=True)
class Backend:
    emit: Callable[[Function, Target, Variant], tuple[str, LaunchConfig]]  # scheduled IR to C++
    compile: Callable[[str, LaunchConfig, Target], Build]
    disassemble: Callable[[bytes], str]
    identity: Callable[[], str]  # of the vendor's compiler, for cache keys
