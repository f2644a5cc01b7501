"""Random well-typed kernels, with schedules and arguments.

Floats only ever pass through continuous, bounded steps, so rounding cannot grow: any large difference is a bug.
"""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import ckdsl

EXTENTS = [1, 3, 8, 16, 16, 24, 32, 32, 40, 59, 64, 64, 64, 80, 128]
NUMPY = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
}
PROGRAMS = 2


@dataclass
class Tile:
    name: str
    shape: tuple


class Program:
    def __init__(self, seed):
        self.random, self.data = random.Random(seed), np.random.default_rng(seed)
        self.extents = self.random.sample(EXTENTS, 3)
        self.operand = self.random.choice(["f16", "f16", "bf16", "bf16", "f32", "e4m3", "e4m3fnuz", "e5m2"])
        self.parameters, self.outputs, self.lines, self.placements = [], [], [], []
        self.arguments, self.output_shapes = {"iterations": self.random.randrange(6)}, {}
        self.tiles, self.depth, self.counter, self.positions, self.rounds = [], 1, 0, ["0", "program"], False
        for _ in range(self.random.randint(2, 5)):
            self.statement()
        for tile in self.tiles[-3:]:
            self.store(tile)
        self.source = "\n".join(
            [
                f"kernel random({', '.join(self.parameters)}, iterations: i32) -> ({', '.join(self.outputs)}):",
                f"    grid program in range({PROGRAMS})",
                *self.lines,
                *self.schedule(),
                "",
            ]
        )

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self):
        return self.random.choice(self.extents)

    def name(self, stem):
        self.counter += 1
        return f"{stem}{self.counter}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def bind(self, expression, shape):
        self.tiles.append(Tile(self.name("t"), shape))
        self.emit(f"{self.tiles[-1].name} = {expression}")
        return self.tiles[-1]

    def tensor(self, shape, dtype, stem="x"):
        """A tensor with ragged or round sizes, in any order and alignment, with NaN all around it."""
        name = self.name(stem)
        sizes = [n * self.random.randint(1, 3) + self.random.choice([0, 0, 0, 16, 5]) for n in shape]
        sizes = [-(-n // 16) * 16 if self.chance(0.6) else n for n in sizes]
        order = self.random.choice([1, 1, -1])
        start = self.random.choice([0, 0, 0, 0, 1])
        backing = np.full((PROGRAMS, *[n + 16 for n in sizes][::order]), np.nan, np.float32).astype(NUMPY[dtype])
        array = backing.transpose(0, *range(1, len(sizes) + 1)[::order])[
            (slice(None), *(slice(start, start + n) for n in sizes))
        ]
        array[...] = self.data.standard_normal(array.shape)
        self.parameters.append(
            f"{name}: {dtype}[{PROGRAMS}, {', '.join(f'_{name}_{axis}' for axis in range(len(shape)))}]"
        )
        self.arguments[name] = array
        return name

    def index(self, extent):
        start = f"{self.random.choice(self.positions)} * {self.random.choice([extent, extent, 16, 1])}"
        start += self.random.choice(["", "", "", "", " - 3", " + 8"])
        step = self.random.choice([1] * 8 + [2])
        return f"{start}:{start} + {extent * step}:{step}"

    def load(self, shape, dtype):
        """The name of a tile of that type."""
        tensor, indices, name = self.tensor(shape, dtype), [self.index(n) for n in shape], self.name("m")
        if self.chance(0.12):
            indices[0] = f"(arange({shape[0]}) * 7 + {self.random.choice(self.positions)}) % {shape[0] + 3} - 1"
        view = f"{tensor}[program{self.random.choice(['', '', '', ', :iterations * 9'])}][{', '.join(indices)}]"
        self.emit(f"{name} = {f'load({view}, fill=0.5)' if self.chance(0.1) else view}")
        return name

    def tile(self, shape):
        """An f32 tile of that shape: one that exists, if there is one."""
        for candidates, suffix in ((shape, ""), (shape[::-1], ".T")):
            fitting = [tile.name + suffix for tile in self.tiles if tile.shape == candidates]
            if fitting and self.chance(0.8):
                return self.random.choice(fitting[-3:])
        return f"f32({self.load(shape, self.random.choice(['f32', self.operand]))})"

    def some_shape(self):
        if self.tiles and self.chance(0.75):
            return self.random.choice([tile.shape for tile in self.tiles[-3:]])
        return self.extent(), self.extent()

    def statement(self):
        kinds = [self.dot] * 5 + [self.arithmetic, self.reduction, self.reduction, self.mask, self.rearrangement]
        self.random.choice(kinds + [self.loop, self.loop, self.loop, self.branch] * (self.depth < 3))(self.some_shape())

    def dot_operand(self, shape, along_k):
        if (
            self.operand in ("f32", "f16", "bf16")
            and any(tile.shape in (shape, shape[::-1]) for tile in self.tiles)
            and self.chance(0.6)
        ):
            self.rounds = True
            return f"{self.operand}({self.tile(shape)})"
        transposed = self.chance(0.4)
        name = self.load(shape[::-1] if transposed else shape, self.operand)
        if self.chance(0.5):
            options = ["shared", *["async"] * self.chance(0.6)]
            if self.chance(0.25):
                options += [f"slices {self.random.choice([2, 4])}", f"stages {self.random.randint(1, 2)}"]
            elif self.in_loop:
                options.append(f"stages {self.random.randint(1, 3)}")
            if along_k == 1 and self.chance(0.15):
                options = ["registers", *["stages 2"] * (self.in_loop and self.chance(0.5))]
            self.placements.append(f"{name} in {', '.join(options)}")
        return name + ".T" * transposed

    in_loop = False

    def dot(self, shape):
        m, k = shape
        n = self.extent()
        a, b = self.dot_operand((m, k), 1), self.dot_operand((k, n), 0)
        product = f"dot({a}, {b})" + (f" + {self.tile((m, n))}" if self.chance(0.3) else "")
        self.bind(f"({product}) * {k**-0.5:.3f}", (m, n))

    def arithmetic(self, shape):
        form = self.random.choice(
            ["{} + {}", "tanh({}) * {}", "maximum({}, {})", "exp(-abs({})) - {}", "{} / (1.0 + abs({}))"]
        )
        other = self.tile(shape) if self.chance(0.6) else f"{self.tile(shape[1:])}[None, :]"
        self.bind(form.format(self.tile(shape), other), shape)

    def reduction(self, shape):
        source, axis = self.tile(shape), self.random.randrange(2)
        form = self.random.choice(["max({}, {})", "min({}, {})", f"sum({{}}, {{}}) * {shape[axis] ** -0.5:.3f}"])
        reduced = form.format(source, axis)
        spread = f"max({reduced}, 0)" if self.chance(0.2) else f"({reduced})[{'None, :' if axis == 0 else ':, None'}]"
        self.bind(f"{self.tile(shape)} - {spread} * 0.5", shape)

    def mask(self, shape):
        rows, columns = f"arange({shape[0]})[:, None]", f"arange({shape[1]})[None, :]"
        position = self.random.choice(self.positions)
        terms = [
            f"({columns} <= {rows} + {position} * 32)",
            f"({columns} + {position} < iterations * 30)",
            f"(({rows} ^ {columns}) % 3 != 0)",
        ]
        condition = self.random.choice([" & ", " | "]).join(self.random.sample(terms, self.random.randint(1, 2)))
        self.bind(f"where({condition}, {self.tile(shape)}, -1.0)", shape)

    def rearrangement(self, shape):
        m, n = shape
        source, cut, position = (
            self.tile(shape),
            self.random.randint(0, n - 1) // 8 * 8,
            self.random.choice(self.positions),
        )
        self.bind(
            *self.random.choice(
                [
                    (f"reshape({source}, [{n}, {m}])", (n, m)),
                    (f"concat([{source}[:, {cut}:], {source}[:, :{cut}]], 1)", shape),
                    (f"{source}[{position}:{position} + {m}]", shape),
                    (f"{source}[::-1]", shape),
                    (f"{source}[:, {cut}:]", (m, n - cut)),
                    (f"{source}[(arange({m}) * 5) % {m + 1}]", shape),
                    (f"sum(reshape({source}, [{m}, 1, {n}]) * f32(arange(2))[None, :, None], 1)", shape),
                ]
            )
        )

    def nested(self, head, carried, in_loop):
        known, outer = len(self.tiles), self.in_loop
        self.emit(head)
        self.depth, self.in_loop = self.depth + 1, in_loop
        for _ in range(self.random.randint(1, 2)):
            self.statement()
        last, (m, n) = self.tiles[-1], carried.shape
        update = (
            last.name if last.shape == carried.shape else f"dot(full([{m}, {last.shape[0]}], 0.1, f32), {last.name})"
        )
        if last.shape not in (carried.shape, (last.shape[0], n)) or (last.shape != carried.shape and self.chance(0.8)):
            update = f"max({last.name}, 1)[:, None]" if last.shape[0] == m else f"max(max({last.name}, 1), 0)"
        self.emit(f"{carried.name} = {carried.name} * 0.5 + tanh({update})")
        self.depth, self.in_loop = self.depth - 1, outer
        del self.tiles[known:]

    def loop(self, shape):
        carried, variable = self.bind(self.tile(shape), shape), self.name("j")
        self.positions += [variable] * 4
        bounds = self.random.choice(["iterations", "iterations", "1, iterations + program", "3"])
        self.nested(
            f"for {variable} in range({bounds}):",
            carried,
            True,
        )
        del self.positions[-4:]

    def branch(self, shape):
        carried = self.bind(self.tile(shape), shape)
        self.nested(f"if ({self.random.choice(self.positions)} + iterations) % 2 == 0:", carried, False)

    def store(self, tile):
        name, (m, n) = self.name("y"), tile.shape
        shape = (PROGRAMS, max(1, m - self.random.choice([0, 0, 3])), n)
        atomic = self.chance(0.15)
        self.outputs.append(f"{name}: f32[{', '.join(map(str, shape))}]{' = 1' if atomic else ''}")
        self.output_shapes[name] = shape
        self.emit(f"atomic_add({name}[0, 0:{m}], {tile.name})" if atomic else f"{name}[program, 0:{m}] = {tile.name}")

    def schedule(self):
        lines = [
            *self.placements,
            *[f"waves {self.random.choice([4, 8])}"] * self.chance(0.3),
            *["producer off"] * self.chance(0.3),
        ]
        return ["schedule default for random:", *(f"    {line}" for line in lines)] if lines else []

    def run(self, arch):
        """The outputs; or None where the target cannot hold the random schedule, and says so."""
        outputs = {name: np.full(shape, np.nan, np.float32) for name, shape in self.output_shapes.items()}
        try:
            ckdsl.loads(self.source)["random"](**self.arguments, **outputs, arch=arch)
        except ckdsl.CompileError as error:
            if "bytes of shared memory" in error.message or "cannot be in registers" in error.message:
                return None
            raise
        return outputs

    def check(self, arch):
        """Whether it was compared."""
        expected, got = self.run("cpu"), self.run(arch)
        # A last-place difference before a cast can become a whole step of the narrow type after it.
        bound = {"f16": 2e-3, "bf16": 2e-2}.get(self.operand, 1e-4) if self.rounds else 1e-4
        if arch == "sm_90" and self.operand in ("e4m3", "e5m2"):
            bound = 2e-3  # wgmma keeps about 14 bits while it sums one fp8 product
        for name in got or ():
            error = np.abs(got[name] - expected[name]).max() / max(1, np.abs(expected[name]).max())
            assert error < bound, f"{name} differs by {error} on {arch}:\n{self.source}"
        return got is not None
