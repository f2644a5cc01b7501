"""Statements of every sort, nested at random, on tiles of awkward extents."""

from dataclasses import dataclass

from programs import masks, schedules

EXTENTS = [1, 3, 8, 16, 16, 16, 24, 32, 32, 32, 40, 59, 64]


@dataclass
class Tile:
    name: str
    shape: tuple


class Tiles:
    def __init__(self, draft):
        self.draft, self.pick, self.chance = draft, draft.pick, draft.chance
        self.extents = draft.random.sample(EXTENTS + [64, 64, 80, 128] * draft.is_hopper, 3)
        self.iterations = draft.scalar("iterations", draft.random.randrange(6))
        self.tiles, self.positions = [], ["0", "kind"]

    def write(self):
        for _ in range(self.pick(2, 2, 3, 4)):
            self.statement()
        for tile in self.tiles[-2:]:
            self.draft.store(tile.name, tile.shape)

    def position(self):
        return self.pick(*self.positions)

    def bind(self, expression, shape):
        self.tiles.append(Tile(self.draft.bind("t", expression), shape))
        return self.tiles[-1]

    def index(self, extent):
        start = f"{self.position()} * {self.pick(extent, extent, 16, 1)}{self.pick('', '', '', '', ' - 3', ' + 8')}"
        step = 2 if self.chance(0.1) else 1
        return f"{start}:{start} + {extent * step}:{step}"

    def load(self, shape, dtype):
        """The name of a tile of that type, from a tensor with ragged or round sizes."""
        draft = self.draft
        sizes = [n * self.pick(1, 2, 3) + self.pick(0, 0, 0, 16, 5) for n in shape]
        sizes = [-(-n // 16) * 16 if self.chance(0.6) else n for n in sizes]
        tensor = draft.tensor("x", draft.values(sizes, dtype), dtype, is_streamed=draft.runs_every_iteration)
        indices = [self.index(n) for n in shape]
        if self.chance(0.12):
            indices[0] = f"(arange({shape[0]}) * 7 + {self.position()}) % {shape[0] + 3} - 1"
        view = f"{tensor}{f'[:{self.iterations} * 9]' * self.chance(0.25)}[{', '.join(indices)}]"
        return draft.bind("m", f"load({view}, fill={3 if dtype == 'u8' else 0.5})" if self.chance(0.1) else view)

    def tile(self, shape):
        """An f32 tile of that shape: one that exists, if there is one."""
        for candidates, suffix in ((shape, ""), (shape[::-1], ".T")):
            fitting = [tile.name + suffix for tile in self.tiles if tile.shape == candidates]
            if fitting and self.chance(0.8):
                return self.pick(*fitting[-3:])
        return f"f32({self.load(shape, self.pick('f32', self.draft.operand))})"

    def kinds(self):
        kinds = [self.dot] * 5 + [self.arithmetic, self.reduction, self.reduction, self.mask, self.rearrangement]
        return kinds + [self.loop, self.loop, self.loop, self.branch] * (len(self.draft.heads) < 2)

    def statement(self):
        if self.tiles and self.chance(0.75):
            shape = self.pick(*self.tiles[-3:]).shape
        else:
            shape = self.pick(*self.extents), self.pick(*self.extents)
        self.pick(*self.kinds())(shape)

    def dot_operand(self, shape, dtype, is_left):
        if any(tile.shape in (shape, shape[::-1]) for tile in self.tiles) and self.chance(0.6):
            return self.draft.narrowed(self.tile(shape), dtype)
        transposed = self.chance(0.4)
        name = self.load(shape[::-1] if transposed else shape, dtype)
        if dtype == self.draft.operand:
            schedules.place_operand(self.draft, name, is_left)
        return name + ".T" * transposed

    def dot(self, shape):
        (m, k), n, dtype = shape, self.pick(*self.extents), "f32" if self.chance(0.12) else self.draft.operand
        a, b = self.dot_operand((m, k), dtype, is_left=True), self.dot_operand((k, n), dtype, is_left=False)
        product = f"dot({a}, {b})" + (f" + {self.tile((m, n))}" if self.chance(0.3) else "")
        self.bind(f"({product}) * {k**-0.5:.3f}", (m, n))

    def arithmetic(self, shape):
        form = self.pick("{} + {}", "tanh({}) * {}", "maximum({}, {})", "exp(-abs({})) - {}", "{} / (1.0 + abs({}))")
        other = self.tile(shape) if self.chance(0.6) else f"{self.tile(shape[1:])}[None, :]"
        self.bind(form.format(self.tile(shape), other), shape)

    def reduction(self, shape):
        source, axis = self.tile(shape), self.pick(0, 1)
        form = self.pick("max({}, {})", "min({}, {})", f"sum({{}}, {{}}) * {shape[axis] ** -0.5:.3f}")
        reduced = form.format(source, axis)
        spread = f"max({reduced}, 0)" if self.chance(0.2) else f"({reduced})[{'None, :' if axis == 0 else ':, None'}]"
        self.bind(f"{self.tile(shape)} - {spread} * 0.5", shape)

    def mask(self, shape):
        rows, columns = f"arange({shape[0]})[:, None]", f"({self.position()} * 16 + arange({shape[1]}))[None, :]"

        def seen():
            return masks.condition(self.draft, rows, columns, shape[1] + 32)

        self.bind(masks.filled(self.draft, self.tile(shape), seen, "-1.0"), shape)

    def rearrangement(self, shape):
        (m, n), source, position = shape, self.tile(shape), self.position()
        cut = self.draft.random.randrange(n) // 8 * 8
        self.bind(
            *self.pick(
                (f"reshape({source}, [{n}, {m}])", (n, m)),
                (f"concat([{source}[:, {cut}:], {source}[:, :{cut}]], 1)", shape),
                (f"{source}[{position}:{position} + {m}]", shape),
                (f"{source}[::-1]", shape),
                (f"{source}[:, {cut}:]", (m, n - cut)),
                (f"{source}[(arange({m}) * 5) % {m + 1}]", shape),
                (f"sum(reshape({source}, [{m}, 1, {n}]) * f32(arange(2))[None, :, None], 1)", shape),
            )
        )

    def nested(self, block, carried):
        known, (m, n) = len(self.tiles), carried.shape
        with block:
            for _ in range(self.pick(1, 1, 2)):
                self.statement()
            last = self.tiles[-1]
            if last.shape == carried.shape:
                update = last.name
            elif last.shape[1] == n and self.chance(0.2):
                update = f"dot(full([{m}, {last.shape[0]}], 0.1, f32), {last.name})"
            else:
                update = f"max({last.name}, 1)[:, None]" if last.shape[0] == m else f"max(max({last.name}, 1), 0)"
            self.draft.emit(f"{carried.name} = {carried.name} * 0.5 + tanh({update})")
        del self.tiles[known:]

    def loop(self, shape):
        carried, variable = self.bind(self.tile(shape), shape), self.draft.name("j")
        self.positions += [variable] * 4
        bounds = self.pick(self.iterations, self.iterations, f"1, {self.iterations} + kind", "3")
        self.nested(self.draft.block(f"for {variable} in range({bounds})"), carried)
        del self.positions[-4:]

    def branch(self, shape):
        block = self.draft.block(f"if ({self.position()} + {self.iterations}) % 2 == 0")
        self.nested(block, self.bind(self.tile(shape), shape))


def write_tiles(draft):
    Tiles(draft).write()
