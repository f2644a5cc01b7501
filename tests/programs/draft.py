"""A kernel while it is being written: its lines, its tensors with their data, and the source of its choices."""

import contextlib
import itertools
import random

import ml_dtypes
import numpy as np

KINDS = 3  # of program, along the grid's first axis. Each has its own data, and the second axis repeats them.
UNWRITTEN = 0.8125  # what an output holds before the launch
NUMPY = {
    "i32": np.int32,
    "u8": np.uint8,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


class Draft:
    """Values stay near 1, which the tolerance in `reference` counts on."""

    def __init__(self, seed, arch):
        self.arch, self.is_hopper = arch, arch == "sm_90"
        self.random, self.data, self.numbers = random.Random(seed), np.random.default_rng(seed), itertools.count(1)
        self.parameters, self.arguments, self.outputs, self.lines, self.placements = [], {}, {}, [], []
        self.heads = []  # the loops and branches around the next line
        fp8 = self.pick("e4m3", "e4m3", "e5m2") + "fnuz" * self.chance(0.85 if arch == "gfx942" else 0.1)
        self.operand = self.pick("f16", "f16", "bf16", "bf16", fp8)  # the type that dots take
        self.is_fp8 = self.operand == fp8
        self.other = self.pick("f32", "f16", "bf16")  # the type of biases and outputs
        # Most optimizations need several things to be usual at once, so some kernels seldom stray.
        self.oddness = self.pick(0.15, 0.5, 1)
        self.is_tidy = not self.oddly(0.5)  # every tensor is aligned, as the fast copies need
        # Most of hipcc's time goes to CK's tile windows, which only dense tensors get. So often only streams are dense.
        self.spacing = 2 if not self.is_hopper and self.chance(0.6) else 1
        self.has_special_values = self.chance(0.3)
        self.wants_ping_pong, self.can_ping_pong = self.chance(0.3), False
        self.has_whiles = seed % 7 >= 5

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def oddly(self, probability):
        return self.chance(probability * self.oddness)

    def usually(self, usual, *others):
        return self.pick(*others) if self.oddly(0.6) else usual

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def emit(self, line):
        self.lines.append("    " * (len(self.heads) + 1) + line)

    def bind(self, stem, expression):
        name = self.name(stem)
        self.emit(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, head):
        self.emit(f"{head}:")
        self.heads.append(head)
        yield
        self.heads.pop()

    @contextlib.contextmanager
    def counting(self, variable, end):
        """A `while` over 0 to `end`, which may stop early or skip an iteration."""
        self.emit(f"{variable} = -1")
        with self.block(f"while {variable} + 1 < {end}"):
            self.emit(f"{variable} += 1")
            for word in ("break", "continue"):
                if self.chance(0.4):
                    with self.block(f"if {variable} + kind == {self.pick(1, 2, 3)}"):
                        self.emit(word)
            yield

    @property
    def runs_every_iteration(self):
        return bool(self.heads) and self.heads[-1].startswith("for ")

    def narrowed(self, expression, dtype=None):
        """A cast of a computed value. Its last place may differ between targets, and tip the rounding."""
        return f"{dtype or self.operand}(inexact({expression}))"

    def scalar(self, stem, value):
        name = self.name(stem)
        self.parameters.append(f"{name}: {'i32' if isinstance(value, int) else 'f32'}")
        self.arguments[name] = value
        return name

    def values(self, shape, dtype):
        """For each kind of program."""
        if dtype == "u8":
            return self.data.integers(0, 256, (KINDS, *shape)).astype(np.float32)
        values = self.data.standard_normal((KINDS, *shape), np.float32)
        if self.has_special_values and self.chance(0.5):
            for special in (self.pick(np.nan, np.inf, -np.inf), *[-0.0] * 8):
                values.flat[self.data.integers(values.size)] = special
        return values

    def tensor(self, stem, values, dtype, is_streamed=False):
        """This kind's part of a new input. Unless the kernel is tidy, it has any order and alignment."""
        name, sizes = self.name(stem), values.shape[1:]
        is_tidy = self.is_tidy or self.chance(0.5)
        order, start = (1, 0) if is_tidy else (self.pick(1, -1), self.pick(0, 0, 1))
        padded = [n // 16 * 16 + 32 if axis >= len(sizes) - 2 else n + 1 for axis, n in enumerate(sizes[::order])]
        poison = {"i32": -(2**20), "u8": 255}.get(dtype, np.nan)
        backing = np.full((KINDS, *padded, 1 if is_streamed else self.spacing), poison, NUMPY[dtype])[..., 0]
        backing = backing.transpose(0, *range(1, len(sizes) + 1)[::order])
        self.arguments[name] = backing[:, *(slice(start, start + n) for n in sizes)]
        self.arguments[name][...] = values
        dimensions = [str(n) if self.chance(0.6) else f"_{name}_{axis}" for axis, n in enumerate(sizes)]
        self.parameters.append(f"{name}: {dtype}[{KINDS}, {', '.join(dimensions)}]")
        return f"{name}[kind]"

    def integers(self, stem, values):
        return self.tensor(stem, np.asarray(values), "i32")

    def output(self, shape, dtype="f32", is_shared=False):
        """This program's part of a new output. All kinds add to a shared one."""
        name = self.name("y")
        self.parameters.append(f"inout {name}: {dtype}[COPIES, {KINDS}, {', '.join(map(str, shape))}]")
        self.outputs[name] = (KINDS, *shape), NUMPY[dtype]
        return f"{name}[copy, {0 if is_shared else 'kind'}]"

    def fresh_outputs(self, copies):
        return {
            name: np.full((copies, *shape, self.spacing), UNWRITTEN, dtype)[..., 0]
            for name, (shape, dtype) in self.outputs.items()
        }

    def store(self, tile, shape):
        """Of an f32 tile: whole, or cut by its tensor's end or by a view."""
        rows = shape[0]
        sizes = (max(1, rows - self.pick(0, 0, 3)), *shape[1:])
        if self.chance(0.12):
            return self.emit(f"atomic_add({self.output(sizes, is_shared=True)}[0:{rows}], {tile})")
        place = self.pick(*[f"[0:{rows}]"] * 3, f"[kind:{rows} - kind * 2][-kind:{rows} - kind]")
        dtype = self.pick("f32", self.other)
        return self.emit(f"{self.output(sizes, dtype)}{place} = {dtype}({tile})")
