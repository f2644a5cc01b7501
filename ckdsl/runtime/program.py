"""One kernel with all of its constants fixed, and the builds of its stride variants."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckdsl.errors import ArgumentError, KernelError
from ckdsl.ir.nodes import Function
from ckdsl.ir.types import I32, DType
from ckdsl.ir.variants import Classifier, Variant
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.plan import STATUS, Build, LaunchPlan
from ckdsl.schedule.directives import Schedule
from ckdsl.targets import TARGETS


@dataclass(frozen=True)
class Choice:
    """The build that serves a call, and the strides that it is to be given."""

    build: Build
    strides: Mapping[str, tuple[int, ...]]


class Program:
    def __init__(self, function: Function, schedule: Schedule, arch: str, general: Collection[str] = ()) -> None:
        """The tensors in `general` take the general variant, whatever their strides."""
        self.function, self.schedule, self.arch = function, schedule, arch
        self._classifier = Classifier(function, general)
        self._builds: dict[tuple[int | None, ...], Build] = {}

    def variant(self, arrays: Mapping[str, Array]) -> Variant:
        """The variant of these arrays. Any that are left out are taken to be contiguous, with round sizes."""
        return {**self._classifier.usual(self.function.signature), **self._classify(arrays)[0]}

    def build(self, variant: Variant) -> Build:
        from ckdsl import compiler  # slow to import, and the interpreter has no need of it

        key = tuple(variant[name] for name in self.function.signature.tensors)
        if key not in self._builds:
            self._builds[key] = compiler.build(self.function, self.schedule, self.arch, variant)
        return self._builds[key]

    def choose(self, arrays: Mapping[str, Array], cells: int) -> Choice:
        variant, strides = self._classify(arrays)
        build = self.build(variant)
        if TARGETS[self.arch].vendor == "amd" and cells * build.plan.threads >= 2**32:
            raise ArgumentError(
                f"{cells} grid cells of {build.plan.threads} threads are over {self.arch}'s limit of 2**32 - 1 threads",
                self.function.span,
            )
        return Choice(build, {**strides, STATUS: (1,)})

    def dtype_of(self, number: str) -> DType:
        """The type of a scalar argument or of a size."""
        scalars = self.function.signature.scalars
        return scalars[number].dtype if number in scalars else I32

    def _classify(self, arrays: Mapping[str, Array]) -> tuple[Variant, dict[str, tuple[int, ...]]]:
        variant, strides = {}, {}
        for name, tensor in self.function.signature.tensors.items():
            if (array := arrays.get(name)) is not None:
                variant[name], strides[name] = self._classifier.classify(
                    tensor, array.address, array.shape, array.strides
                )
        return variant, strides


def check_status(plan: LaunchPlan, status: int) -> None:
    """Raises the failure of the `assert` whose number a kernel left in its status word."""
    if status:
        assertion = plan.assertions[status - 1]
        raise KernelError(f"assertion failed: {assertion.message}", assertion.span)
