"""The part of a header that kernels and planned calls share: a C function's parameters, and its checks of them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from importlib import resources

import numpy as np

from ckdsl.backends.cxx.text import Names, bare
from ckdsl.deploy.expressions import Code, translate
from ckdsl.errors import ArgumentError
from ckdsl.ir.host import Expr, Number, names_in, show, solve
from ckdsl.ir.signature import Signature, Tensor
from ckdsl.ir.types import BOOL, DType

RUNTIME = resources.files("ckdsl.deploy").joinpath("launch.h").read_text(encoding="utf-8")
_MOST_AXES = 16  # as in launch.h
_LOCALS = "kernel stream tensors fault programs build arguments extents axes box only_checks scratch I complex"


class CFunction:
    def __init__(self, prefix: str, signature: Signature, order: Sequence[str], outputs: Collection[str]) -> None:
        """Its parameters come in this `order`, then any others, and the `outputs` last."""
        self.prefix, self.signature = prefix, signature
        self.tensors = {name: f"tensors[{place}]" for place, name in enumerate(signature.tensors)}
        check_limit("axes in a tensor", max((len(x.shape) for x in signature.tensors.values()), default=0), _MOST_AXES)
        for requirement in signature.requirements:
            for name in names_in(requirement.condition) & signature.scalars.keys():
                if signature.scalars[name].dtype.is_narrow:
                    raise ArgumentError(f"a header passes '{name}' as bits, so it cannot check this", requirement.span)

        self.extents: dict[str, Expr] = {
            f"{self.tensors[name]}.shape[{axis}]": expr
            for name, tensor in signature.tensors.items()
            for axis, expr in enumerate(tensor.shape)
        }
        self.free: list[str] = []  # sizes that no shape determines, which the caller passes
        while True:
            known = dict.fromkeys([*signature.scalars, *self.free], "")
            equations = [x for tensor in signature.tensors.values() for x in tensor.equations]
            solved = solve(zip(equations, self.extents, equations, strict=True), known, lambda expr, _: expr)
            self.solved: dict[str, Expr] = {size: known[size] for size in solved}
            if not (unknown := [size for size in signature.sizes if size not in known]):
                break
            self.free.append(unknown[0])
        order = [*order, *signature.tensors, *signature.scalars, *self.free]
        given = [name for name in dict.fromkeys(order) if name in {*signature.tensors, *signature.scalars, *self.free}]
        self.parameters = sorted(given, key=lambda name: name in outputs)

        types = map(type_of, signature.tensors.values())
        names = Names([*_LOCALS.split(), *re.findall(r"\bckdsl_\w+|\w+_t\b", RUNTIME), *types])
        self.names = {name: names.fresh(name) for name in [*self.parameters, *self.solved]}
        self.numbers = {name: Code(f"(ckdsl_int){name}", int) for name in self.extents}
        self.numbers |= {size: Code(self.names[size], int) for size in self.solved}
        self.numbers |= {size: Code(f"(ckdsl_int){self.names[size]}", int) for size in self.free}
        for name, scalar in signature.scalars.items():
            kind = bool if scalar.dtype is BOOL else float if scalar.dtype.is_float else int
            self.numbers[name] = Code({bool: "", int: "(ckdsl_int)", float: "(double)"}[kind] + self.names[name], kind)

    def described_parameters(self) -> Iterator[str]:
        for name in self.parameters:
            if (tensor := self.signature.tensors.get(name)) is not None:
                role = {"in": "", "inout": ", read and written", "out": ", written"}[tensor.role]
                kind = f"{tensor.dtype}[{', '.join(map(show, tensor.shape))}]{role}"
            elif (scalar := self.signature.scalars.get(name)) is not None:
                usual = "" if scalar.default is None else f", by default {scalar.default}"
                kind = f"{scalar.dtype}{', as its bits' * scalar.dtype.is_narrow}{usual}"
            else:
                kind = "a size"
            yield f"- {self.names[name]}: {kind}"

    def parameter_list(self, *extra: str) -> str:
        def c_type(name: str) -> str:
            if name in self.signature.tensors:
                return type_of(self.signature.tensors[name])
            return scalar_type(self.signature.scalars[name].dtype) if name in self.signature.scalars else "int32_t"

        own = [f"{c_type(name)} {self.names[name]}" for name in self.parameters]
        return "\n    " + ",\n    ".join([f"{self.prefix}_kernel* kernel", "ckdsl_stream stream", *extra, *own])

    def checks(self) -> Iterator[str]:
        signature, tensors = self.signature, self.tensors
        yield from [f"ckdsl_array tensors[{max(len(tensors), 1)}];", "bool fault = false;"]
        yield " ".join(f"(void){name};" for name in ["tensors", *(self.names[name] for name in signature.scalars)])
        for name, tensor in signature.tensors.items():
            given, rank = self.names[name], len(tensor.shape)
            axes = f"{given}.shape, {given}.strides" if rank else "NULL, NULL"
            taken = f"ckdsl_take(&{tensors[name]}, {given}.data, {tensor.dtype.size}, {rank}, {axes})"
            yield self.require(taken, f"'{name}' has a null or misaligned address, or an extent or stride out of range")
        for size, expr in self.solved.items():
            yield f"const ckdsl_int {self.names[size]} = {self.text(expr)};"
        for size in signature.sizes:
            value = self.numbers[size].text
            yield self.require(f"{value} >= 0 && {value} <= INT32_MAX && !fault", f"the size {size} is out of range")
        for name, tensor in signature.tensors.items():
            for axis, expr in enumerate(tensor.shape):
                if self.solved.get(expr) != (extent := f"{tensors[name]}.shape[{axis}]"):  # type: ignore[arg-type]
                    yield self._holds(("eq", extent, expr), f"axis {axis} of '{name}' should be {show(expr)}")
        for requirement in signature.requirements:
            yield self._holds(requirement.condition, f"requirement not met: {requirement.message}")
        written = [name for name, tensor in signature.tensors.items() if tensor.writable]
        for place, name in enumerate(written):
            own = f"&{tensors[name]}"
            yield self.require(f"!ckdsl_overlaps_itself({own})", f"'{name}' is written, but its elements overlap")
            for other in [other for other in tensors if other not in written[: place + 1]]:
                message = f"'{name}' is written, and shares memory with '{other}'"
                yield self.require(f"!ckdsl_overlap({own}, &{tensors[other]})", message)
            if signature.tensors[name].fill is not None:
                yield self.require(f"ckdsl_is_gapless({own})", f"'{name}' is filled first, so it must have no gaps")

    def fills(self, loaded: str) -> Iterator[str]:
        for name, tensor in self.signature.tensors.items():
            if tensor.fill is not None:
                pattern = bits(tensor.fill, tensor.dtype)
                yield f"CKDSL_TRY(ckdsl_fill({loaded}, &{self.tensors[name]}, {pattern}, stream));"

    def text(self, expr: Expr) -> str:
        return bare(translate(expr, self.numbers).text)

    def _holds(self, condition: Expr, message: str) -> str:
        text = translate(condition, self.numbers).text
        return self.require(f"{text} && !fault" if "&fault" in text else bare(text), message)

    def require(self, condition: str, message: str) -> str:
        return f"CKDSL_REQUIRE({condition}, {c_string(f'{self.prefix}: {message}')});"


def type_of(tensor: Tensor) -> str:
    return f"ckdsl_{'const_' * (not tensor.writable)}{tensor.dtype}_{len(tensor.shape)}d"


def scalar_type(dtype: DType) -> str:
    if dtype is BOOL or (dtype.is_float and not dtype.is_narrow):
        return "bool" if dtype is BOOL else "float"
    return f"{'u' * (dtype.kind != 'signed')}int{8 * dtype.size}_t"


def c_string(text: str) -> str:
    plain = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode()]
    return f'"{"".join(plain)}"'


def bits(number: Number, dtype: DType) -> str:
    return f"{int.from_bytes(np.array(number, dtype.numpy).tobytes(), 'little'):#x}u"


def check_limit(what: str, count: int, most: int) -> None:
    if count > most:
        raise ArgumentError(f"a header takes at most {most} {what}, and this kernel has {count}")
