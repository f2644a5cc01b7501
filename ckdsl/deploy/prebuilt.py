"""Kernels that are already built, and how a call finds the one that serves it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ckdsl.builds.build import Build
from ckdsl.deploy.origins import Origin, spell
from ckdsl.errors import ArgumentError
from ckdsl.ir.signature import Signature
from ckdsl.ir.types import Shape
from ckdsl.ir.variants import TileExtents, Variant
from ckdsl.library.sources import library_file
from ckdsl.runtime import devices
from ckdsl.runtime.binding import example_arrays
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.driver import find_gpu
from ckdsl.runtime.entries import KernelEntry
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.plan import Step
from ckdsl.runtime.specialization import Axes, Specialization


class MissingKernel(ArgumentError):
    """A library holds no build that can serve a call."""


@dataclass(frozen=True)
class SavedKernel:
    """A kernel with its constants, schedule, target and optional arguments fixed, and some of its variants."""

    declaration: Declaration
    arch: str
    schedule: str
    constants: Mapping[str, str]  # each as `spell` writes it
    present: tuple[str, ...]
    signature: Signature
    tile_extents: TileExtents
    builds: dict[Axes, Build] = field(default_factory=dict, compare=False, repr=False)
    origin: Origin | None = None  # ckdsl 0.1 saved none

    @staticmethod
    def of(kernel: Kernel, general: bool) -> SavedKernel:
        """Takes the variants that it has built, its own, and with `general` the one for any strides."""
        if kernel.arch == "cpu":
            raise ArgumentError("this takes binaries, and the interpreter has none; choose a GPU target with 'arch'")
        specialization = kernel.specialization
        specialization.build(kernel.variant)
        if general:
            specialization.build(dict.fromkeys(specialization.signature.tensors))
        return SavedKernel(
            kernel.declaration,
            kernel.arch,
            kernel.schedule.name,
            {name: spell(value) for name, value in sorted(kernel.constants.items())},
            tuple(sorted(kernel.present)),
            specialization.signature,
            specialization.tile_extents,
            dict(specialization.builds),
            Origin.of(kernel),
        )

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self.constants.items())
        tensors = ", ".join(
            f"{name}: {tensor.dtype}[{', '.join(str(x) if isinstance(x, int) else '_' for x in tensor.shape)}]"
            for name, tensor in self.signature.tensors.items()
        )
        optional = ", ".join(name for name in self.present if name in self.signature.scalars)
        return f"{self.declaration.name}[{constants}]({tensors}{optional and ', '}{optional}) for {self.arch}"

    def has(self, constants: Mapping[str, str]) -> bool:
        return constants.items() <= {**(self.origin.defaults if self.origin else {}), **self.constants}.items()

    def unmeant(self, call: Call) -> list[str]:
        """Its constants that are not at their defaults, though the call neither names them nor implies them."""
        passed = {*call.constants, *map(_short, call.values)}
        implied_by = self.origin.implied_by if self.origin else {}
        return [name for name, arguments in implied_by.items() if passed.isdisjoint([name, *arguments])]

    def meaning(self, constants: Mapping[str, str]) -> dict[str, str]:
        """The constants that bear on results. The others, like the schedule, bear on speed alone."""
        return {name: value for name, value in constants.items() if name not in self.declaration.tunable}

    def takes(self, names: Collection[str], arrays: Mapping[str, tuple[np.dtype, Shape]]) -> bool:
        """Whether it was built for these optional arguments, types and constant extents."""
        signature, declaration = self.signature, self.declaration
        known = {_short(name) for name in [*self.present, *signature.tensors, *signature.scalars, *signature.sizes]}
        if {*declaration.optional} & {*names} != {*declaration.optional} & {*self.present}:
            return False
        if any("." in name and _short(name) not in known for name in names):
            return False
        for name, tensor in signature.tensors.items():
            if (given := arrays.get(name)) is not None:
                dtype, shape = given
                fixed = [(want, have) for want, have in zip(tensor.shape, shape, strict=False) if isinstance(want, int)]
                if dtype != tensor.dtype.numpy or any(want != have for want, have in fixed):
                    return False
        return True


class SavedSpecialization(Specialization):
    def __init__(self, kernel: SavedKernel) -> None:
        super().__init__(kernel.signature, kernel.declaration.span, kernel.arch, kernel.tile_extents)
        self.kernel = kernel

    def nearest(self, variant: Variant) -> Axes | None:
        """The saved variant that assumes the most, and nothing that is untrue of this one."""
        wanted = [variant[name] for name in self.signature.tensors]
        able = [x for x in self.kernel.builds if all(a in (None, b) for a, b in zip(x, wanted, strict=True))]
        return min(able, key=lambda axes: axes.count(None), default=None)

    def build(self, variant: Variant) -> Build:
        if (axes := self.nearest(variant)) is None:
            names, usual = self.signature.tensors, next(iter(self.kernel.builds))
            odd = [f"'{name}'" for name, axis in zip(names, usual, strict=True) if axis not in (None, variant[name])]
            error = MissingKernel(f"the library has no build for the strides or alignment of {' and '.join(odd)}")
            error.notes.append("add it with arrays like these as examples, or with general=True")
            raise error
        return self.kernel.builds[axes]


# Gives a kernel like a saved one but with some constants at their defaults, if its source is still at hand.
WithDefaults = Callable[[SavedKernel, Collection[str]], SavedKernel | None]


class Prebuilt(KernelEntry):
    """Saved kernels of one name. Call it as the kernel itself is called."""

    def __init__(self, kernels: Sequence[SavedKernel], with_defaults: WithDefaults = lambda *_: None) -> None:
        """Of those that serve a call equally well, the first is used."""
        super().__init__(kernels[0].declaration)
        self.kernels, self._with_defaults = list(kernels), with_defaults

    def __repr__(self) -> str:
        return f"<ckdsl prebuilt kernel {self.name}>"

    def place(self, call: Call) -> tuple[str, str]:
        if building := call.options.keys() & {"general", "present"}:
            raise ArgumentError(f"'{min(building)}' is for building a kernel, and this one is already built")
        arch = call.options.get("arch") or choose_arch({kernel.arch for kernel in self.kernels}, call.gpu)
        if all(kernel.arch != arch for kernel in self.kernels):
            raise missing(f"'{self.name}' for {arch} that takes these arguments", self.kernels)
        return arch, devices.requested_device(call.options.get("device"))

    def specialization_for(self, call: Call) -> SavedSpecialization:
        arch = call.options["arch"]
        constants = {name: spell(value) for name, value in call.constants.items()}
        arrays = {name: (array.dtype, array.shape) for name, array in call.arrays.items()}
        fitting = [
            kernel
            for kernel in self.kernels
            if kernel.arch == arch and call.options.get("schedule") in (None, kernel.schedule)
            if kernel.has(constants) and kernel.takes(call.values, arrays)
        ]
        meant = [kernel for kernel in fitting if not kernel.unmeant(call)]
        if fitting and not meant and (usual := self._with_defaults(fitting[0], fitting[0].unmeant(call))):
            self.kernels.append(usual)
            meant = [usual]
        if not meant:
            error = missing(f"'{self.name}' for {arch} that takes these arguments", self.kernels)
            unmeant = fitting[0].unmeant(call) if fitting else []
            error.notes += [f"the call leaves out {name}, and so means its default" for name in unmeant]
            raise error
        # Without its origin, only the kernel that was built with the fewest constants can be taken for the default.
        settings = [set() if x.origin else {*x.meaning(x.constants).items()} for x in meant]
        least = set.intersection(*settings)
        if least not in settings:
            names = sorted({name for name, _ in set.union(*settings) - least})
            raise ArgumentError(f"several kernels in the library take these arguments; pass {' and '.join(names)}")
        return _best([kernel for kernel, setting in zip(meant, settings, strict=True) if setting == least], call)


class StepKernels(Prebuilt):
    """The saved kernels that can serve one step of a library function's plan, whatever its schedule and tile."""

    def __init__(self, kernels: Sequence[SavedKernel], step: Step) -> None:
        super().__init__(kernels)
        self._step = step

    def kernel_for(self, call: Call) -> Kernel:
        kernel: Kernel = library_file(self._step.file)[self._step.kernel].kernel_for(call)
        return kernel

    def specialization_for(self, call: Call) -> SavedSpecialization:
        return _best(self.kernels, call)


def _best(kernels: Sequence[SavedKernel], call: Call) -> SavedSpecialization:
    """The one whose build for these arrays assumes the most."""

    def generality(saved: SavedSpecialization) -> float:
        axes = saved.nearest(saved.variant(example_arrays(saved.signature, call, call.present)))
        return float("inf") if axes is None else axes.count(None)

    return min(map(SavedSpecialization, kernels), key=generality)


def choose_arch(archs: Collection[str], ordinal: int | None) -> str:
    """The target of the GPU that holds the arrays, or the only one there is, or that of the machine's GPU."""
    if ordinal is None and len(archs) == 1:
        return min(archs)
    gpu = find_gpu(ordinal or 0)
    if gpu is None or (ordinal is None and gpu.arch not in archs):
        raise ArgumentError(f"the library is for {', '.join(sorted(archs))}; choose one with 'arch'")
    return gpu.arch


def missing(what: str, kernels: Sequence[SavedKernel]) -> MissingKernel:
    error = MissingKernel(f"the library has no {what}")
    error.notes += [f"it has {kernel}" for kernel in kernels[:8]]
    return error


def _short(name: str) -> str:
    return name.rpartition(".")[2]
