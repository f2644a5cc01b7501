"""Source files: their definitions, their imports, and the kernels that can be made from them."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from weakref import WeakValueDictionary

from ckdsl import bugs, kernels
from ckdsl.errors import ArgumentError, CompileError, Span, did_you_mean
from ckdsl.frontend import limits, origin, syntax
from ckdsl.frontend.elaborator import Elaborator
from ckdsl.frontend.objects import Closure, File, Object
from ckdsl.frontend.parser import parse
from ckdsl.frontend.schedules import Schedules, Written
from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.verifier import verify

LIBRARY = Path(kernels.__file__).parent


class SourceModule(File):
    """A parsed file, with the kernels and schedules that can be made from it."""

    @functools.cached_property
    def kernels(self) -> list[str]:
        """The kernels that the file defines or imports."""
        closures = {name: thing for name, thing in self.variables.items() if isinstance(thing, Closure)}
        return [name for name, closure in closures.items() if isinstance(closure.definition, syntax.Kernel)]

    def kernel(self, name: str) -> tuple[syntax.Kernel, Closure]:
        thing = self.variables.get(name)
        if not isinstance(thing, Closure) or not isinstance(thing.definition, syntax.Kernel):
            hint = did_you_mean(name, self.kernels) or f"; it has {', '.join(self.kernels) or 'none'}"
            raise ArgumentError(f"{self.path} has no kernel '{name}'{hint}")
        return thing.definition, thing

    def schedules(self, constants: Mapping[str, object] = {}) -> Schedules:
        """Every schedule in this file, in those that it imports, and beside the functions among `constants`."""
        scopes = [thing.scope for thing in constants.values() if isinstance(thing, Closure)]
        files = self.with_imports(*(scope for scope in scopes if isinstance(scope, File)))
        nodes = [(item, file) for file in files for item in file.items if isinstance(item, syntax.Schedule)]
        return Schedules([Written.resolve(node, file) for node, file in nodes])

    def schedule(self, kernel: str, name: str | None, arch: str, constants: Mapping[str, object] = {}) -> Schedule:
        """The kernel's schedule of that name for one target. Its expressions may read `constants`."""
        return self.schedules(constants).resolve(self.kernel(kernel)[1], name, arch, constants)

    def specialize(
        self,
        kernel: str,
        constants: Mapping[str, object] = {},
        *,
        schedule: Schedule | None = None,
        present: Collection[str] = (),
    ) -> Function:
        """The kernel's IR. `present` names the optional arguments that are passed."""
        definition, closure = self.kernel(kernel)
        tuned = {name: setting.value for name, setting in schedule.constants.items()} if schedule else {}
        given = {**tuned, **constants}
        made_from = functools.partial(origin.of_kernel, self, kernel, given, present)
        with bugs.reported(made_from):
            elaborator = Elaborator(closure.scope, definition, present)
            elaborator.fix_constants(definition, given)
            function = elaborator.elaborate(definition)
            verify(function)
        bugs.ORIGINS[function] = made_from
        return function


def load_file(path: str | os.PathLike[str]) -> SourceModule:
    return _interned(_Loader().file(Path(path), None))


def load_text(text: str, path: str = "<string>") -> SourceModule:
    """Imports are looked for beside `path`: by default, in the current folder."""
    return _interned(_Loader().text(text.removeprefix("\ufeff"), path))


_LIVE: WeakValueDictionary[tuple[tuple[str, str], ...], SourceModule] = WeakValueDictionary()


def _interned(module: SourceModule) -> SourceModule:
    """Loading the same texts again gives the same functions, so kernels that were made with them still serve."""
    return _LIVE.setdefault(tuple((file.path, file.text) for file in module.with_imports()), module)


class _Loader:
    """Loads one file, and once each the files that it imports."""

    def __init__(self) -> None:
        self._loaded: dict[Path, SourceModule] = {}
        self._loading: list[Path] = []

    def file(self, path: Path, importer: Span | None) -> SourceModule:
        identity = Path(os.path.realpath(path))
        if identity in self._loading:
            cycle = [*self._loading[self._loading.index(identity) :], identity]
            raise CompileError(f"these imports form a cycle: {' -> '.join(file.name for file in cycle)}", importer)
        if len(self._loading) > limits.IMPORT_DEPTH:
            raise CompileError(f"imports nest more than {limits.IMPORT_DEPTH} deep", importer)
        if identity not in self._loaded:
            self._loading.append(identity)
            self._loaded[identity] = self.text(_read(path, importer), str(path))
            self._loading.pop()
        return self._loaded[identity]

    def text(self, text: str, path: str) -> SourceModule:
        if len(text) > limits.FILE_BYTES:
            raise CompileError(f"{path} is larger than the limit of {limits.FILE_BYTES // 1024} KiB")
        module = SourceModule(path, text)
        with bugs.reported(functools.partial(origin.of_text, text)):
            module.items = parse(text, path)
        evaluator = Elaborator(module)
        for item in module.items:
            match item:
                case syntax.Import():
                    _define(module, item.alias, self._import(module, item), item.name.span)
                case syntax.Definition():
                    _define(module, item.name, Closure(item, module), item.span)
                case syntax.Constant(default=syntax.Node() as value):
                    _define(module, item.name, evaluator.constant(value, f"'{item.name}'"), item.span)
        module.schedules()  # checks what each is written for
        return module

    def _import(self, module: SourceModule, node: syntax.Import) -> Object:
        dotted = node.module.lstrip(".")
        dots = len(node.module) - len(dotted)
        relative = Path(*[".."] * (dots - 1), *dotted.split(".")).with_suffix(".ckd")
        beside = Path(module.path).parent
        candidates = [folder / relative for folder in ([beside] if dots else [beside, LIBRARY])]
        found = [path for path in candidates if os.path.isfile(path)]
        if not found:
            known = [path.stem for candidate in candidates for path in candidate.parent.glob("*.ckd")]
            raise CompileError(
                f"there is no {relative} beside this file or in ckdsl's library{did_you_mean(relative.stem, known)}",
                node.span,
            )
        # A file may share its name with the library file that it builds on.
        others = [path for path in found if Path(os.path.realpath(path)) not in self._loading[-1:]]
        chosen = (others or found)[0]
        imported = self.file(chosen, node.span)
        imported.from_library = chosen != candidates[0]
        module.imports.append(imported)
        name = node.name.name
        if name not in imported.variables:
            raise CompileError(
                f"{relative} defines no '{name}'{did_you_mean(name, imported.variables)}", node.name.span
            )
        return imported.variables[name]


def _define(module: SourceModule, name: str, thing: Object, span: Span) -> None:
    if module.variables.setdefault(name, thing) is not thing:
        raise CompileError(f"'{name}' is already defined in this file", span)


def _read(path: Path, importer: Span | None) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}", importer) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CompileError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8", importer) from None
