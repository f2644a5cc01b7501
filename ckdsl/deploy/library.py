"""A set of kernels that is built once, on a machine with no GPU, and used on machines with no compiler."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckdsl.builds import saved
from ckdsl.builds.files import replace_file
from ckdsl.deploy import archive
from ckdsl.deploy.functions import PrebuiltFunction, SavedPlan
from ckdsl.deploy.origins import Origin
from ckdsl.deploy.prebuilt import MissingKernel, Prebuilt, SavedKernel
from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.library.function import LibraryFunction
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel


class Library:
    def __init__(self, metadata: Mapping[str, Any] | None = None) -> None:
        """`metadata` is any JSON of the caller's own, to be kept in the file."""
        self._contents = archive.Contents(dict(metadata or {}))
        self._named: dict[str, Prebuilt] = {}
        self._sources: list[tuple[SavedKernel, Kernel]] = []  # of those that were added since it was opened
        self._functions: dict[object, LibraryFunction] = {}

    @staticmethod
    def open(path: str | os.PathLike[str]) -> Library:
        """Reads the whole file. It holds GPU code, so open only what you would run."""
        library = Library()
        library._contents = archive.read(Path(path))
        return library

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            replace_file(Path(path), bytes(self))
        except OSError as cause:
            raise ArgumentError(f"cannot write {path}: {cause.strerror}") from None

    def __bytes__(self) -> bytes:
        return archive.to_bytes(self._contents)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._contents.metadata

    @property
    def kernels(self) -> list[SavedKernel]:
        """Every kernel, those of plans included."""
        return list(self._contents.kernels)

    @property
    def archs(self) -> list[str]:
        return sorted({kernel.arch for kernel in self.kernels})

    def add(self, item: Kernel | PlannedCall, name: str | None = None, *, general: bool = True) -> None:
        """Builds and keeps a kernel, or the kernels of a call such as `ckdsl.attention.plan(q, k, v, arch=...)`.

        A kernel brings every variant that it has built. With `general`, each also gets the one for any strides.
        """
        contents = self._contents
        if isinstance(item, Kernel) and isinstance(name, str | None):
            name, kernel = name or item.name, SavedKernel.of(item, general)
            places = contents.names.get(name, [])
            for other in map(contents.kernels.__getitem__, places):
                if other.origin is None:
                    raise ArgumentError(
                        f"an earlier ckdsl saved '{name}' without its source; give this one its own name"
                    )
                if not _can_share_a_name(kernel, other):
                    raise ArgumentError(f"the library has another kernel called '{name}'; give this one its own name")
            contents.names[name] = [*dict.fromkeys([*places, place := self._keep(kernel)])]
            self._sources.append((contents.kernels[place], item))
        elif isinstance(item, PlannedCall) and isinstance(item.invocation.entry, LibraryFunction) and name is None:
            for call in (item, *_unsplit(item)):
                kernels = [SavedKernel.of(kernel, general) for kernel in call.kernels()]
                if (plan := SavedPlan.of(call, [self._keep(kernel) for kernel in kernels])) not in contents.plans:
                    contents.plans.append(plan)
        else:
            raise ArgumentError(
                "a library takes what module[name].compile(...) gives, with an optional name, or what "
                f"ckdsl.attention.plan(...) and its kin give; not {item!r:.60}" + f" with {name!r:.60}" * bool(name)
            )
        self._named.clear()
        self._functions.clear()

    def function(self, function: LibraryFunction) -> LibraryFunction:
        """One of ckdsl's functions, such as `ckdsl.attention`, that launches this library's kernels and builds none."""
        if not isinstance(function, LibraryFunction):
            raise ArgumentError(f"expected a function such as ckdsl.attention or ckdsl.gemm, not {function!r:.60}")
        if function not in self._functions:
            self._functions[function] = PrebuiltFunction(function, self._contents.plans, self._contents.kernels)
        return self._functions[function]

    def __getitem__(self, name: str) -> Prebuilt:
        if name not in self._named:
            names = self._contents.names
            if name not in names:
                hint = did_you_mean(str(name), names) or f"; it has {', '.join(names) or 'none'}"
                if any(plan.function == name for plan in self._contents.plans):
                    hint = f"; its calls of that function are served by library.function(ckdsl.{name})"
                raise MissingKernel(f"the library has no kernel '{name}'{hint}")
            kernels = [self._contents.kernels[place] for place in names[name]]
            if name != kernels[0].declaration.name:
                kernels = _with_shared_constants(kernels)
            self._named[name] = Prebuilt(kernels, functools.partial(self._with_defaults, name))
        return self._named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.names)

    def __repr__(self) -> str:
        return f"<ckdsl library of {len(self.kernels)} kernels for {', '.join(self.archs) or 'no target'}>"

    def _with_defaults(self, name: str, like: SavedKernel, constants: Collection[str]) -> SavedKernel | None:
        source = next((kernel for each, kernel in self._sources if each.builds is like.builds), None)
        if source is None:
            return None
        self.add(source.without(constants), name, general=any(axes.count(None) == len(axes) for axes in like.builds))
        return self._sources[-1][0]

    def _keep(self, kernel: SavedKernel) -> int:
        kernels = self._contents.kernels
        for place, other in enumerate(kernels):
            if _is_alike(kernel, other) and _agree(kernel, other):
                other.builds.update(kernel.builds)
                return place
        kernels.append(kernel)
        return len(kernels) - 1


def _with_shared_constants(kernels: list[SavedKernel]) -> list[SavedKernel]:
    """A name of the user's own stands for the constants that all its kernels have, so a call need not repeat those."""
    shared = dict(set.intersection(*({*kernel.constants.items()} for kernel in kernels)))

    def of(origin: Origin) -> Origin:
        return replace(origin, implied_by={name: x for name, x in origin.implied_by.items() if name not in shared})

    return [replace(kernel, origin=kernel.origin and of(kernel.origin)) for kernel in kernels]


def _is_alike(a: SavedKernel, b: SavedKernel) -> bool:
    def facts(kernel: SavedKernel) -> object:
        return saved.to_data([getattr(kernel, name) for name in vars(kernel) if name != "builds"])

    return a.constants == b.constants and facts(a) == facts(b)


def _agree(a: SavedKernel, b: SavedKernel) -> bool:
    """Whether their code is the same, as far as the variants that both have can show."""
    return all(a.builds[axes].source == b.builds[axes].source for axes in a.builds.keys() & b.builds.keys())


def _unsplit(call: PlannedCall) -> Iterator[PlannedCall]:
    """The call with no split, if the planner chose one. Larger calls than the example want its kernels."""
    for option in ("num_splits", "split_k"):
        with contextlib.suppress(ArgumentError, TypeError):  # the function may have no such option, or refuse it
            whole = call if call.invocation.keywords.get(option) else call.replanned(**{option: 1})
            if len(whole.plan.steps) < len(call.plan.steps):
                yield whole


def _can_share_a_name(a: SavedKernel, b: SavedKernel) -> bool:
    is_one_source = a.origin is not None and b.origin is not None and a.origin.source == b.origin.source
    return is_one_source and (not _is_alike(a, b) or _agree(a, b))
