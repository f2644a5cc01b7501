"""A kernel or a planned call as one header for C and C++: its binaries, and a function that checks and launches it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator

from ckdsl.backends.cxx.text import comment, identifier
from ckdsl.deploy.c_calls import CCall
from ckdsl.deploy.c_functions import RUNTIME, type_of
from ckdsl.deploy.c_kernels import CKernel
from ckdsl.deploy.prebuilt import SavedKernel
from ckdsl.errors import ArgumentError
from ckdsl.library.function import LibraryFunction
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel


def export_header(kernel: Kernel | SavedKernel | PlannedCall, name: str | None = None, *, general: bool = True) -> str:
    """The text of a header with `name`_load, `name`_launch and `name`_unload.

    It holds every variant that a kernel has built and, with `general`, the one for any strides.
    """
    if isinstance(kernel, PlannedCall) and isinstance(kernel.invocation.entry, LibraryFunction):
        call = CCall(_prefix(name, kernel.invocation.entry.name), kernel, general)
        return "\n".join(_lines(call, call.steps, kernel.invocation.entry.name)) + "\n"
    if not isinstance(kernel, Kernel | SavedKernel):
        made_of = "what module[name].compile(...) gives, or ckdsl.attention.plan(...) and its kin"
        raise ArgumentError(f"a header is made of {made_of}, not {kernel!r:.60}")
    saved = kernel if isinstance(kernel, SavedKernel) else SavedKernel.of(kernel, general)
    function = CKernel(_prefix(name, saved.declaration.name), saved)
    constants = ", ".join(f"{name} = {value}" for name, value in saved.constants.items())
    return "\n".join(_lines(function, [function], saved.declaration.name + f"[{constants}]" * bool(constants))) + "\n"


def _prefix(name: str | None, default: str) -> str:
    prefix = identifier(default) if name is None else name
    if not isinstance(prefix, str) or not re.fullmatch(r"(?!ckdsl(_|$))[A-Za-z]\w*", prefix, re.ASCII):
        raise ArgumentError(
            f"a header's name must be a C identifier that does not start with ckdsl_, not {prefix!r:.60}"
        )
    return prefix


def _lines(function: CKernel | CCall, kernels: list[CKernel], title: str) -> Iterator[str]:
    prefix, is_cuda = function.prefix, kernels[0].is_cuda
    requirements = [f"It requires {x.message}." for x in function.signature.requirements] * isinstance(function, CCall)
    introduction = [
        f"{title} for {kernels[0].kernel.arch}, built by ckdsl.",
        f"It is C99 and C++11, for GCC or Clang. Link with {'-lcudart' if is_cuda else '-lamdhip64'}.",
        "",
        f"{prefix}_load(&kernel): loads it on the current device.",
        f"{prefix}_launch(&kernel, stream, ...): checks the arguments and queues the work. It does not wait.",
        f"{prefix}_unload(&kernel): frees it, once its launches have ended and its graphs are gone.",
        "",
        "The first two return NULL, or a message. A tensor is {data, {shape}, strides}. Strides count elements,",
        "and NULL means C order. After the stream come:",
        "",
        *function.described_parameters(),
        *requirements,
    ]
    yield from (comment(line.replace("??", "? ?")).rstrip() for line in introduction)  # ??/ is a backslash in C
    # The shared part is compiled once in a file, so all the headers there must agree on it.
    edition = f"0x{hashlib.sha256(f'{is_cuda}{RUNTIME}'.encode()).hexdigest()[:7]}"
    yield from ["", f"#ifndef CKDSL_KERNEL_{prefix}", f"#define CKDSL_KERNEL_{prefix}", ""]
    yield from ["#ifndef CKDSL_EDITION", f"#define CKDSL_EDITION {edition}", f"#define CKDSL_CUDA {is_cuda:d}"]
    yield from [RUNTIME, f"#elif CKDSL_EDITION != {edition}"]
    yield '#error "headers from different releases of ckdsl, or for different vendors, need separate source files"'
    yield from ["#endif", ""]
    types = {type_of(tensor): tensor for each in [function, *kernels] for tensor in each.signature.tensors.values()}
    for name, tensor in types.items():
        axes = f" int64_t shape[{len(tensor.shape)}]; const int64_t* strides;" if tensor.shape else ""
        yield from [f"#ifndef {name.upper()}", f"#define {name.upper()}"]
        yield from [f"typedef struct {{ {'const ' * (not tensor.writable)}void* data;{axes} }} {name};", "#endif"]
    yield from [*function.lines(), "", "#endif"]
