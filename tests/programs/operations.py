"""The statements of `tiles`, mixed with scans, sorts, narrow types, atomics and `while` loops."""

from programs.tiles import Tiles


class Operations(Tiles):
    def kinds(self):
        own = [self.scan, self.sort, self.histogram, self.slices, self.narrow_dot, self.scaled_dot, self.pairs]
        own += [self.atomic, self.long_dot, *[self.while_loop] * 2 * (len(self.draft.heads) < 2)]
        return super().kinds()[::2] + own

    def scan(self, shape):
        x, axis, reverse = self.tile(shape), self.pick(0, 1), self.pick("true", "false")
        step = "lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])"
        forms = [
            f"cumsum({x}, {axis}, {reverse}) * {shape[axis] ** -0.5:.3f}",
            f"cummax({x}, {axis})",
            f"scan({step}, (0.9 * tanh({x}), tanh({self.tile(shape)})), {axis}, reverse={reverse})[1]",
        ]
        self.bind(self.pick(*forms), shape)

    def sort(self, shape):
        x, k = self.tile(shape), self.draft.random.randint(1, shape[1])
        if self.chance(0.4):
            self.bind(f"sort({x}, {self.pick(0, 1)}, {self.pick('true', 'false')})", shape)
        elif self.chance(0.5):
            self.bind(f"topk({x}, {k})[0]", (shape[0], k))
        else:  # of exact values, as rounding could swap two positions
            self.bind(f"f32(topk({self.load(shape, self.pick('u8', 'bf16'))}, {k})[1]) / {shape[1]}", (shape[0], k))

    def histogram(self, shape):
        counts = f"histogram(i32({self.load(shape, 'u8')}) - 3, {shape[1]})"
        self.bind(f"{self.tile(shape)} + f32({counts}) / {1 + shape[0] // 4}", shape)

    def slices(self, shape):
        (m, n), x, row = shape, self.tile(shape), self.position()
        forms = [
            (f"{x} - {x}[{row}]", shape),
            (f"{x} * tanh({x}[:, {row}])[:, None] + {x}[{m - 1}, {n // 2}]", shape),
            (f"reshape(concat([{x}[:, :, None], -{x}[:, :, None]], 2), [{m}, {2 * n}])[:, 1:{n + 1}]", shape),
            (f"{x}[::2]", ((m + 1) // 2, n)),
            (f"{x}[:, 0:{n + n % 2}:2] - {x}[:, 1:{n + n % 2}:2]", (m, (n + 1) // 2)),
        ]
        self.bind(*self.pick(*forms))

    def narrow_dot(self, shape):
        (m, k), n = shape, self.pick(*self.extents)
        if self.chance(0.5):
            a, b = (f"bitcast({self.load(each, 'u8')}, i8)" for each in (shape, (n, k)))
            self.bind(f"f32({a} @ {b}.T) * {k**-0.5 / 5000:.2e}", (m, n))
        else:
            a, b = (self.draft.narrowed(self.tile(each), "tf32") for each in (shape, (k, n)))
            self.bind(f"dot({a}, {b}) * {k**-0.5:.3f}", (m, n))

    def scaled_dot(self, shape):
        k = self.pick(32, 64, 128)

        def factor(lines):
            scale = f"bitcast({self.load((lines, k // 32), 'u8')} % 4 + 124, e8m0)"
            return f"bitcast({self.load((lines, k // 2), 'u8')}, e2m1)", scale

        (a, a_scale), (b, b_scale) = map(factor, shape)
        self.bind(f"dot_scaled({a}, {self.pick(a_scale, 'None')}, {b}.T, {b_scale}.T) * {k**-0.5 / 4:.3f}", shape)

    def pairs(self, shape):
        half, packed = self.pick("f16", "bf16"), self.load(shape, "u8")
        value = self.pick(f"{half}({packed} >> 4) - 8", f"{half}(bitcast({packed}, i8)) * 0.0625")
        self.bind(f"f32(({value}) * {self.load((shape[0], 1), half)}) * 0.25", shape)

    def atomic(self, shape):
        """The old value is the output's own, whatever the order of the programs."""
        call = f"atomic_{self.pick('max', 'min', 'add', 'exchange')}"
        self.bind(f"{call}({self.draft.output(shape)}[:], {self.tile(shape)}) * 0.5", shape)

    def long_dot(self, shape):
        (m, k), n = (64, self.pick(64, 72)), 64
        self.bind(f"dot({self.tile((m, k))}, {self.tile((k, n))}) * {k**-0.5:.3f}", (m, n))

    def while_loop(self, shape):
        carried, variable = self.bind(self.tile(shape), shape), self.draft.name("j")
        self.positions += [variable] * 4
        self.nested(self.draft.counting(variable, self.iterations), carried)
        del self.positions[-4:]


def write_operations(draft):
    Operations(draft).write()
