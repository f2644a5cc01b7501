"""One kernel with all of its constants fixed, and the builds of its stride variants."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckdsl.builds.plan import STATUS, Build, LaunchPlan
from ckdsl.errors import ArgumentError, KernelError, Span
from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.signature import Signature
from ckdsl.ir.types import I32, DType
from ckdsl.ir.variants import Classifier, Variant
from ckdsl.runtime.arrays import Array
from ckdsl.targets import TARGETS

# For each tensor that is accessed in tiles and may be dense, how far one tile reaches along each of its axes.
Reach = Mapping[str, tuple[int, ...]]
Axes = tuple[int | None, ...]  # a variant, in the order of the signature's tensors


@dataclass(frozen=True)
class Choice:
    """The build that serves a call, and the strides that it is to be given."""

    build: Build
    strides: Mapping[str, tuple[int, ...]]


class Program(ABC):
    def __init__(self, signature: Signature, span: Span | None, arch: str, reach: Reach) -> None:
        self.signature, self.span, self.arch, self.reach = signature, span, arch, reach
        self._classifier = _KnownClassifier(reach)

    @abstractmethod
    def build(self, variant: Variant) -> Build:
        """A build that can take tensors of this variant."""

    def variant(self, arrays: Mapping[str, Array]) -> Variant:
        """The variant of these arrays. Any that are left out are taken to be contiguous, with round sizes."""
        return {**self._classifier.usual(self.signature), **self._classify(arrays)[0]}

    def choose(self, arrays: Mapping[str, Array], cells: int) -> Choice:
        variant, strides = self._classify(arrays)
        build = self.build(variant)
        if TARGETS[self.arch].vendor == "amd" and cells * build.plan.threads >= 2**32:
            raise ArgumentError(
                f"{cells} grid cells of {build.plan.threads} threads are over {self.arch}'s limit of 2**32 - 1 threads",
                self.span,
            )
        return Choice(build, {**strides, STATUS: (1,)})

    def dtype_of(self, number: str) -> DType:
        """The type of a scalar argument or of a size."""
        scalars = self.signature.scalars
        return scalars[number].dtype if number in scalars else I32

    def _classify(self, arrays: Mapping[str, Array]) -> tuple[Variant, dict[str, tuple[int, ...]]]:
        variant, strides = {}, {}
        for name, tensor in self.signature.tensors.items():
            if (array := arrays.get(name)) is not None:
                variant[name], strides[name] = self._classifier.classify(
                    tensor, array.address, array.shape, array.strides
                )
        return variant, strides


class SourceProgram(Program):
    """Builds each variant when it is first needed."""

    def __init__(self, function: Function, schedule: Schedule, arch: str, general: Collection[str] = ()) -> None:
        """The tensors in `general` take the general variant, whatever their strides."""
        super().__init__(function.signature, function.span, arch, _KnownClassifier.reach_in(function, general))
        self.function, self.schedule = function, schedule
        self.builds: dict[Axes, Build] = {}

    def build(self, variant: Variant) -> Build:
        key = tuple(variant[name] for name in self.signature.tensors)
        if key not in self.builds:
            from ckdsl import compiler  # slow to import, and the interpreter has no need of it

            self.builds[key] = compiler.build(self.function, self.schedule, self.arch, variant)
        return self.builds[key]


class _KnownClassifier(Classifier):
    """Needs no IR, which a saved kernel lacks."""

    def __init__(self, reach: Reach) -> None:
        self._reach = {name: list(extents) for name, extents in reach.items()}

    @staticmethod
    def reach_in(function: Function, general: Collection[str]) -> Reach:
        return {name: tuple(extents) for name, extents in Classifier(function, general)._reach.items()}


def check_status(plan: LaunchPlan, status: int) -> None:
    """Raises the failure of the `assert` whose number a kernel left in its status word."""
    if status:
        assertion = plan.assertions[status - 1]
        raise KernelError(f"assertion failed: {assertion.message}", assertion.span)
