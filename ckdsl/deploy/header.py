"""A kernel as one header for C and C++: its binaries, and a function that checks a call and launches it."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Iterator
from importlib import resources

import numpy as np

from ckdsl.backends.cxx.text import Names, bare, comment, identifier
from ckdsl.builds.plan import CHECKING, STATUS, Argument, LaunchPlan
from ckdsl.deploy.expressions import Code, solutions, translate
from ckdsl.deploy.prebuilt import SavedKernel
from ckdsl.errors import ArgumentError
from ckdsl.ir.host import Expr, names_in, show
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import BOOL, DType
from ckdsl.runtime.kernel import Kernel
from ckdsl.targets import TARGETS

# As in launch.h.
_MOST_AXES, _MOST_BUILDS, _MOST_ARGUMENT_WORDS = 16, 16, 512
_LOCALS = (
    "kernel",
    "stream",
    "tensors",
    "fault",
    "cells",
    "build",
    "arguments",
    "reach",
    "axes",
    "box",
    "I",
    "complex",
)


def export_header(kernel: Kernel | SavedKernel, name: str | None = None, *, general: bool = True) -> str:
    """The text of a header with `name`_load, `name`_launch and `name`_unload.

    It holds every variant that the kernel has built and, with `general`, the one for any strides.
    """
    if not isinstance(kernel, Kernel | SavedKernel):
        raise ArgumentError(f"a header is made of what module[name].compile(...) gives, not {kernel!r:.60}")
    saved = kernel if isinstance(kernel, SavedKernel) else SavedKernel.of(kernel, general)
    prefix = identifier(saved.declaration.name) if name is None else name
    if not isinstance(prefix, str) or not re.fullmatch(r"(?!ckdsl(_|$))[A-Za-z]\w*", prefix, re.ASCII):
        raise ArgumentError(
            f"a header's name must be a C identifier that does not start with ckdsl_, not {prefix!r:.60}"
        )
    return "\n".join(_Header(saved, prefix).lines()) + "\n"


class _Header:
    def __init__(self, kernel: SavedKernel, prefix: str) -> None:
        self.kernel, self.prefix, self.signature = kernel, prefix, kernel.signature
        self.is_cuda = TARGETS[kernel.arch].vendor == "nvidia"
        self.shared = resources.files("ckdsl.deploy").joinpath("launch.h").read_text(encoding="utf-8")
        self.tensors = {name: f"tensors[{place}]" for place, name in enumerate(self.signature.tensors)}
        self.builds = sorted(kernel.builds.items(), key=lambda item: item[0].count(None))
        self._check_limits()

        signature = self.signature
        self.extents: dict[str, Expr] = {
            f"{self.tensors[name]}.shape[{axis}]": expr
            for name, tensor in signature.tensors.items()
            for axis, expr in enumerate(tensor.shape)
        }
        self.free: list[str] = []  # sizes that no shape determines, which the caller passes
        while True:
            self.solved = solutions([(x, name) for name, x in self.extents.items()], [*signature.scalars, *self.free])
            if not (unknown := [size for size in signature.sizes if size not in {*self.solved, *self.free}]):
                break
            self.free.append(unknown[0])
        order = [*kernel.declaration.parameters, *signature.tensors, *signature.scalars, *self.free]
        given = [name for name in dict.fromkeys(order) if name in {*signature.tensors, *signature.scalars, *self.free}]
        self.parameters = sorted(given, key=lambda name: name in kernel.declaration.outputs)

        names = Names(
            [*_LOCALS, *re.findall(r"\bckdsl_\w+|\w+_t\b", self.shared), *map(_type_of, signature.tensors.values())]
        )
        self.names = {name: names.fresh(name) for name in [*self.parameters, *self.solved]}
        self.numbers = {name: Code(f"(ckdsl_int){name}", int) for name in self.extents}
        self.numbers |= {size: Code(self.names[size], int) for size in self.solved}
        self.numbers |= {size: Code(f"(ckdsl_int){self.names[size]}", int) for size in self.free}
        for name, scalar in signature.scalars.items():
            kind = bool if scalar.dtype is BOOL else float if scalar.dtype.is_float else int
            self.numbers[name] = Code({bool: "", int: "(ckdsl_int)", float: "(double)"}[kind] + self.names[name], kind)

    def _check_limits(self) -> None:
        signature = self.signature
        words = max(len(build.plan.arguments) + 15 * len(build.plan.tensor_maps) for _, build in self.builds)
        for what, count, most in [
            (
                "axes in a tensor",
                max((len(tensor.shape) for tensor in signature.tensors.values()), default=0),
                _MOST_AXES,
            ),
            ("stride variants", len(self.builds), _MOST_BUILDS),
            ("words of arguments", words, _MOST_ARGUMENT_WORDS),
        ]:
            if count > most:
                raise ArgumentError(f"a header takes at most {most} {what}, and this kernel has {count}")
        for requirement in signature.requirements:
            for name in names_in(requirement.condition) & signature.scalars.keys():
                if signature.scalars[name].dtype.is_narrow:
                    raise ArgumentError(f"a header passes '{name}' as bits, so it cannot check this", requirement.span)

    def lines(self) -> Iterator[str]:
        prefix, kernel = self.prefix, self.kernel
        # The shared part is compiled once in a file, so all the headers there must agree on it.
        edition = f"0x{hashlib.sha256(f'{self.is_cuda}{self.shared}'.encode()).hexdigest()[:7]}"
        yield from self._introduction()
        yield from [f"#ifndef CKDSL_KERNEL_{prefix}", f"#define CKDSL_KERNEL_{prefix}", ""]
        yield from ["#ifndef CKDSL_EDITION", f"#define CKDSL_EDITION {edition}", f"#define CKDSL_CUDA {self.is_cuda:d}"]
        yield from [self.shared, f"#elif CKDSL_EDITION != {edition}"]
        yield '#error "headers from different releases of ckdsl, or for different vendors, need separate source files"'
        yield from ["#endif", ""]
        for name, tensor in {_type_of(tensor): tensor for tensor in self.signature.tensors.values()}.items():
            axes = f" int64_t shape[{len(tensor.shape)}]; const int64_t* strides;" if tensor.shape else ""
            yield from [f"#ifndef {name.upper()}", f"#define {name.upper()}"]
            yield from [f"typedef struct {{ {'const ' * (not tensor.writable)}void* data;{axes} }} {name};", "#endif"]

        yield from ["", f"typedef struct {{ ckdsl_kernel loaded; }} {prefix}_kernel;", ""]
        yield f"static inline ckdsl_error {prefix}_launch({self._parameter_list()}) {{"
        yield from (f"  {line}" for line in [*self._checks(), *self._choice(), *self._launch()])
        yield from ["}", ""]
        yield f"static inline void {prefix}_unload({prefix}_kernel* kernel) {{ ckdsl_unload(&kernel->loaded); }}\n"
        yield f"static inline ckdsl_error {prefix}_load({prefix}_kernel* kernel) {{"
        for index, (_, build) in enumerate(self.builds):
            yield from [f"  static const uint64_t binary_{index}[] = {{", *_words(build.binary), "  };"]
        yield "  const ckdsl_build builds[] = {"
        for index, (_, build) in enumerate(self.builds):
            yield f"      {{binary_{index}, {_string(build.plan.symbol)}, {build.plan.dynamic_shared_bytes}}},"
        yield from ["  };", f"  return ckdsl_load(&kernel->loaded, builds, {len(kernel.builds)});", "}", "", "#endif"]

    def _introduction(self) -> Iterator[str]:
        prefix, kernel = self.prefix, self.kernel
        constants = ", ".join(f"{name} = {value}" for name, value in kernel.constants.items())
        lines = [
            f"{kernel.declaration.name}{f'[{constants}]' * bool(constants)} for {kernel.arch}, built by ckdsl.",
            f"It is C99 and C++11, for GCC or Clang. Link with {'-lcudart' if self.is_cuda else '-lamdhip64'}.",
            "",
            f"{prefix}_load(&kernel): loads it on the current device.",
            f"{prefix}_launch(&kernel, stream, ...): checks the arguments and queues the work. It does not wait.",
            f"{prefix}_unload(&kernel): frees it, once its launches have ended and its graphs are gone.",
            "",
            "The first two return NULL, or a message. A tensor is {data, {shape}, strides}. Strides count elements,",
            "and NULL means C order. After the stream come:",
            "",
        ]
        for name in self.parameters:
            if (tensor := self.signature.tensors.get(name)) is not None:
                role = {"in": "", "inout": ", read and written", "out": ", written"}[tensor.role]
                kind = f"{tensor.dtype}[{', '.join(map(show, tensor.shape))}]{role}"
            elif (scalar := self.signature.scalars.get(name)) is not None:
                usual = "" if scalar.default is None else f", by default {scalar.default}"
                kind = f"{scalar.dtype}{', as its bits' * scalar.dtype.is_narrow}{usual}"
            else:
                kind = "a size"
            lines.append(f"- {self.names[name]}: {kind}")
        yield from (comment(line.replace("??", "? ?")).rstrip() for line in lines)  # ??/ is a backslash in C
        yield ""

    def _parameter_list(self) -> str:
        def c_type(name: str) -> str:
            if name in self.signature.tensors:
                return _type_of(self.signature.tensors[name])
            return _scalar_type(self.signature.scalars[name].dtype) if name in self.signature.scalars else "int32_t"

        own = [f"{c_type(name)} {self.names[name]}" for name in self.parameters]
        return "\n    " + ",\n    ".join([f"{self.prefix}_kernel* kernel", "ckdsl_stream stream", *own])

    def _checks(self) -> Iterator[str]:
        signature, tensors = self.signature, self.tensors
        yield from [f"ckdsl_array tensors[{max(len(tensors), 1)}];", "bool fault = false;"]
        yield " ".join(f"(void){name};" for name in ["tensors", *(self.names[name] for name in signature.scalars)])
        for name, tensor in signature.tensors.items():
            given, rank = self.names[name], len(tensor.shape)
            axes = f"{given}.shape, {given}.strides" if rank else "NULL, NULL"
            taken = f"ckdsl_take(&{tensors[name]}, {given}.data, {tensor.dtype.size}, {rank}, {axes})"
            yield self._require(
                taken, f"'{name}' has a null or misaligned address, or an extent or stride out of range"
            )
        for size, expr in self.solved.items():
            yield f"const ckdsl_int {self.names[size]} = {self._text(expr)};"
        for size in signature.sizes:
            value = self.numbers[size].text
            yield self._require(f"{value} >= 0 && {value} <= INT32_MAX && !fault", f"the size {size} is out of range")
        for name, tensor in signature.tensors.items():
            for axis, expr in enumerate(tensor.shape):
                if self.solved.get(expr) != (extent := f"{tensors[name]}.shape[{axis}]"):  # type: ignore[arg-type]
                    yield self._holds(("eq", extent, expr), f"axis {axis} of '{name}' should be {show(expr)}")
        for requirement in signature.requirements:
            yield self._holds(requirement.condition, f"requirement not met: {requirement.message}")
        written = [name for name, tensor in signature.tensors.items() if tensor.writable]
        for place, name in enumerate(written):
            own = f"&{tensors[name]}"
            yield self._require(f"!ckdsl_overlaps_itself({own})", f"'{name}' is written, but its elements overlap")
            for other in [other for other in tensors if other not in written[: place + 1]]:
                message = f"'{name}' is written, and shares memory with '{other}'"
                yield self._require(f"!ckdsl_overlap({own}, &{tensors[other]})", message)
            if signature.tensors[name].fill is not None:
                yield self._require(f"ckdsl_is_gapless({own})", f"'{name}' is filled first, so it must have no gaps")
        yield "ckdsl_int cells = 1;"
        yield from (f"cells = ckdsl_mul(cells, {self._text(count)}, &fault);" for count in signature.grid)
        yield self._require(
            "!fault && cells >= 0 && cells <= INT32_MAX", "the grid is undefined, or over 2**31 - 1 cells"
        )

    def _choice(self) -> Iterator[str]:
        for name, reach in self.kernel.reach.items():
            if shape := self.signature.tensors[name].shape:
                constant = sum(isinstance(extent, int) << axis for axis, extent in enumerate(shape))
                table = f"static const int64_t reach[] = {{{', '.join(map(str, reach))}}};"
                yield f"{{ {table} ckdsl_classify(&{self.tensors[name]}, reach, {constant}); }}"
        yield "int build = -1;"
        for index, (axes, _) in enumerate(self.builds):
            pairs = zip(self.tensors.values(), axes, strict=True)
            needs = [f"{tensor}.dense_axis == {axis}" for tensor, axis in pairs if axis is not None]
            yield f"if ({' && '.join(['build < 0', *needs])}) build = {index};"
        yield self._require("build >= 0 || !cells", "the header has no build for these strides or this alignment")
        for index, (_, build) in enumerate(self.builds):
            if not self.is_cuda:
                fits = f"build != {index} || cells * {build.plan.threads} <= UINT32_MAX"
                yield self._require(fits, "the grid is over the limit of 2**32 - 1 threads")

    def _launch(self) -> Iterator[str]:
        yield "CKDSL_TRY(ckdsl_enter(&kernel->loaded));"
        for name, tensor in self.signature.tensors.items():
            if tensor.fill is not None:
                pattern = int.from_bytes(np.array(tensor.fill, tensor.dtype.numpy).tobytes(), "little")
                yield f"CKDSL_TRY(ckdsl_fill(&kernel->loaded, &{self.tensors[name]}, {pattern:#x}u, stream));"
        yield from ["if (!cells) return NULL;", "ckdsl_arguments arguments;"]
        yield "arguments.size = 0, arguments.count = 0, arguments.borrowed = NULL;"
        for index, (_, build) in enumerate(self.builds):
            plan = build.plan
            yield f"if (build == {index}) {{" if index < len(self.builds) - 1 else "{"
            yield from (f"  {self._put(argument, plan)}" for argument in plan.arguments)
            shape = f"{plan.resident}, {plan.threads}, {plan.dynamic_shared_bytes}"
            yield f"  return ckdsl_launch(&kernel->loaded, {index}, (int64_t)cells, {shape}, &arguments, stream);"
            yield "}"

    def _put(self, argument: Argument, plan: LaunchPlan) -> str:
        name, kind = argument.name, argument.kind
        if kind == "counter":
            return "CKDSL_TRY(ckdsl_put_counter(&arguments, &kernel->loaded, stream));"
        if name == STATUS:  # it has no elements, so asserts are skipped
            return f"ckdsl_put_64(&arguments, {'1' if kind == 'stride' else '(uintptr_t)kernel->loaded.memory'});"
        if kind == "value" and name in self.signature.scalars:
            return f"ckdsl_put(&arguments, &{self.names[name]}, sizeof {self.names[name]});"
        if kind == "value":
            return f"ckdsl_put_32(&arguments, (int32_t){0 if name == CHECKING else self.names[name]});"
        if kind == "stride":
            return f"ckdsl_put_64(&arguments, (uint64_t){self.tensors[name]}.passed[{argument.index}]);"
        tensor = f"&kernel->loaded, &{self.tensors[name]}, {str(self.signature.tensors[name].writable).lower()}"
        if kind == "address":
            return f"ckdsl_put_64(&arguments, ckdsl_address({tensor}));"
        wanted = plan.tensor_maps[argument.index]
        axes, box = (", ".join(map(str, numbers)) for numbers in (wanted.axes, wanted.box))
        return (
            f"{{ static const int axes[] = {{{axes}}}; static const cuuint32_t box[] = {{{box}}};\n"
            f"      CKDSL_TRY(ckdsl_put_map(&arguments, {tensor}, axes, box, {wanted.swizzle_bytes})); }}"
        )

    def _text(self, expr: Expr) -> str:
        return bare(translate(expr, self.numbers).text)

    def _holds(self, condition: Expr, message: str) -> str:
        text = translate(condition, self.numbers).text
        return self._require(f"{text} && !fault" if "&fault" in text else bare(text), message)

    def _require(self, condition: str, message: str) -> str:
        return f"CKDSL_REQUIRE({condition}, {_string(f'{self.prefix}: {message}')});"


def _type_of(tensor: Tensor) -> str:
    return f"ckdsl_{'const_' * (not tensor.writable)}{tensor.dtype}_{len(tensor.shape)}d"


def _scalar_type(dtype: DType) -> str:
    if dtype is BOOL or (dtype.is_float and not dtype.is_narrow):
        return "bool" if dtype is BOOL else "float"
    return f"{'u' * (dtype.kind != 'signed')}int{8 * dtype.size}_t"


def _string(text: str) -> str:
    plain = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode()]
    return f'"{"".join(plain)}"'


def _words(binary: bytes) -> Iterator[str]:
    """In words, a binary is aligned for its loader, and compiles several times faster than in bytes."""
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", binary + bytes(-len(binary) % 8))]
    return (f"      {','.join(words[start : start + 6])}," for start in range(0, len(words), 6))
