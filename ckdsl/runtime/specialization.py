"""A kernel with its constants, schedule, target and optional arguments fixed, and the builds of its variants."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from ckdsl.builds.build import STATUS, Build, LaunchConfig
from ckdsl.errors import ArgumentError, KernelError, Span
from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.signature import Signature
from ckdsl.ir.types import I32, DType, Shape
from ckdsl.ir.variants import TileExtents, Variant, classify, tile_extents, usual_variant
from ckdsl.runtime.arrays import Array
from ckdsl.targets import TARGETS

Axes = tuple[int | None, ...]  # a variant, in the order of the signature's tensors


class Specialization(ABC):
    def __init__(self, signature: Signature, span: Span | None, arch: str, extents: TileExtents) -> None:
        self.signature, self.span, self.arch, self.tile_extents = signature, span, arch, extents

    @abstractmethod
    def build(self, variant: Variant) -> Build:
        """A build that can take tensors of this variant."""

    def variant(self, arrays: Mapping[str, Array]) -> Variant:
        """The variant of these arrays. Any that are left out are taken to be contiguous, with round sizes."""
        usual = {
            name: axis if name in self.tile_extents else None for name, axis in usual_variant(self.signature).items()
        }
        return usual | self._classify(arrays)[0]

    def choose(self, arrays: Mapping[str, Array], programs: int) -> tuple[Build, dict[str, Shape]]:
        """The build that serves these arrays, and the strides that it is to be given."""
        variant, strides = self._classify(arrays)
        build = self.build(variant)
        if TARGETS[self.arch].vendor == "amd" and programs * build.config.threads >= 2**32:
            raise ArgumentError(
                f"{programs} programs of {build.config.threads} threads are over {self.arch}'s limit of 2**32 - 1",
                self.span,
            )
        return build, strides | {STATUS: (1,)}

    def dtype_of(self, number: str) -> DType:
        """The type of a scalar argument or of a size."""
        scalars = self.signature.scalars
        return scalars[number].dtype if number in scalars else I32

    def _classify(self, arrays: Mapping[str, Array]) -> tuple[dict[str, int | None], dict[str, Shape]]:
        variant, strides = {}, {}
        for name, tensor in self.signature.tensors.items():
            if (array := arrays.get(name)) is not None:
                variant[name], strides[name] = classify(
                    tensor, self.tile_extents.get(name), array.address, array.shape, array.strides
                )
        return variant, strides


class SourceSpecialization(Specialization):
    """Builds each variant when it is first needed."""

    def __init__(self, function: Function, schedule: Schedule, arch: str, general: Collection[str] = ()) -> None:
        """The tensors in `general` take the general variant, whatever their strides."""
        super().__init__(function.signature, function.span, arch, tile_extents(function, general))
        self.function, self.schedule = function, schedule
        self.builds: dict[Axes, Build] = {}

    def build(self, variant: Variant) -> Build:
        key = tuple(variant[name] for name in self.signature.tensors)
        if key not in self.builds:
            from ckdsl import compiler  # slow to import, and the interpreter has no need of it

            self.builds[key] = compiler.build(self.function, self.schedule, self.arch, variant)
        return self.builds[key]


def check_status(config: LaunchConfig, status: int) -> None:
    """Raises the failure of the `assert` whose number a kernel left in its status word."""
    if status:
        assertion = config.assertions[status - 1]
        raise KernelError(f"assertion failed: {assertion.message}", assertion.span)
