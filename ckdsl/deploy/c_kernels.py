"""The C functions that load one kernel's binaries, and check and launch a call of it."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ckdsl.builds.build import CHECKING, STATUS, Argument, LaunchConfig
from ckdsl.deploy.c_functions import CFunction, c_string, check_limit
from ckdsl.deploy.prebuilt import SavedKernel
from ckdsl.targets import TARGETS

_MOST_BUILDS, _MOST_ARGUMENT_WORDS = 16, 512  # as in launch.h


class CKernel(CFunction):
    def __init__(self, prefix: str, kernel: SavedKernel, is_step: bool = False) -> None:
        """A step of a planned call can also be asked only to check its arguments."""
        super().__init__(prefix, kernel.signature, [*kernel.declaration.parameters], kernel.declaration.outputs)
        self.kernel, self.is_step, self.is_cuda = kernel, is_step, TARGETS[kernel.arch].vendor == "nvidia"
        self.builds = sorted(kernel.builds.items(), key=lambda item: item[0].count(None))
        words = max(len(build.config.arguments) + 15 * len(build.config.tensor_maps) for _, build in self.builds)
        check_limit("stride variants", len(self.builds), _MOST_BUILDS)
        check_limit("words of arguments", words, _MOST_ARGUMENT_WORDS)

    def lines(self) -> Iterator[str]:
        prefix, kernel, parameters = self.prefix, self.kernel, self.parameter_list(*["bool only_checks"] * self.is_step)
        yield from ["", f"typedef struct {{ ckdsl_kernel loaded; }} {prefix}_kernel;", ""]
        yield f"static inline ckdsl_error {prefix}_launch({parameters}) {{"
        yield from (f"  {line}" for line in [*self.checks(), *self._choice(), *self._launch()])
        yield from ["}", ""]
        yield f"static inline void {prefix}_unload({prefix}_kernel* kernel) {{ ckdsl_unload(&kernel->loaded); }}\n"
        yield f"static inline ckdsl_error {prefix}_load({prefix}_kernel* kernel) {{"
        for index, (_, build) in enumerate(self.builds):
            yield from [f"  static const uint64_t binary_{index}[] = {{", *_words(build.binary), "  };"]
        yield "  const ckdsl_build builds[] = {"
        for index, (_, build) in enumerate(self.builds):
            yield f"      {{binary_{index}, {c_string(build.config.symbol)}, {build.config.dynamic_shared_bytes}}},"
        yield from ["  };", f"  return ckdsl_load(&kernel->loaded, builds, {len(kernel.builds)});", "}"]

    def _choice(self) -> Iterator[str]:
        yield "ckdsl_int programs = 1;"
        yield from (f"programs = ckdsl_mul(programs, {self.text(count)}, &fault);" for count in self.signature.grid)
        in_range = "!fault && programs >= 0 && programs <= INT32_MAX"
        yield self.require(in_range, "the grid is undefined, or over 2**31 - 1 programs")
        for name, extents in self.kernel.tile_extents.items():
            if shape := self.signature.tensors[name].shape:
                constant = sum(isinstance(extent, int) << axis for axis, extent in enumerate(shape))
                table = f"static const int64_t extents[] = {{{', '.join(map(str, extents))}}};"
                yield f"{{ {table} ckdsl_classify(&{self.tensors[name]}, extents, {constant}); }}"
        yield "int build = -1;"
        for index, (axes, _) in enumerate(self.builds):
            pairs = zip(self.tensors.values(), axes, strict=True)
            needs = [f"{tensor}.dense_axis == {axis}" for tensor, axis in pairs if axis is not None]
            yield f"if ({' && '.join(['build < 0', *needs])}) build = {index};"
        yield self.require("build >= 0 || !programs", "the header has no build for these strides or this alignment")
        for index, (_, build) in enumerate(self.builds):
            if not self.is_cuda:
                fits = f"build != {index} || programs * {build.config.threads} <= UINT32_MAX"
                yield self.require(fits, "the grid is over the limit of 2**32 - 1 threads")

    def _launch(self) -> Iterator[str]:
        yield "CKDSL_TRY(ckdsl_enter(&kernel->loaded));"
        yield from ["if (only_checks) return NULL;"] * self.is_step
        yield from self.fills("&kernel->loaded")
        yield from ["if (!programs) return NULL;", "ckdsl_arguments arguments;"]
        yield "arguments.size = 0, arguments.count = 0, arguments.borrowed = NULL;"
        for index, (_, build) in enumerate(self.builds):
            config = build.config
            yield f"if (build == {index}) {{" if index < len(self.builds) - 1 else "{"
            yield from (f"  {self._put(argument, config)}" for argument in config.arguments)
            shape = f"{config.persistent_workgroups}, {config.threads}, {config.dynamic_shared_bytes}"
            yield f"  return ckdsl_launch(&kernel->loaded, {index}, (int64_t)programs, {shape}, &arguments, stream);"
            yield "}"

    def _put(self, argument: Argument, config: LaunchConfig) -> str:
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
        wanted = config.tensor_maps[argument.index]
        axes, box = (", ".join(map(str, numbers)) for numbers in (wanted.axes, wanted.box))
        return (
            f"{{ static const int axes[] = {{{axes}}}; static const cuuint32_t box[] = {{{box}}};\n"
            f"      CKDSL_TRY(ckdsl_put_map(&arguments, {tensor}, axes, box, {wanted.swizzle_bytes})); }}"
        )


def _words(binary: bytes) -> Iterator[str]:
    """In words, a binary is aligned for its loader, and compiles several times faster than in bytes."""
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", binary + bytes(-len(binary) % 8))]
    return (f"      {','.join(words[start : start + 6])}," for start in range(0, len(words), 6))
