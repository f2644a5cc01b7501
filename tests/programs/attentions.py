"""Loops whose dots feed each other: scores, then weights, then products with the weights."""

import numpy as np

from programs import masks, schedules
from programs.draft import KINDS
from programs.gemms import accumulate, epilogue
from programs.streams import Stream


class Attention:
    """The scores are [m, step], or the transpose of that."""

    def __init__(self, draft):
        self.draft, pick = draft, draft.pick
        if draft.is_hopper:
            self.m, step = pick(16, 64, 64, 64, 128, 128, 128, 192), pick(32, 32, 48, 64, 64, 128)
            self.depth, self.width = pick(32, 64, 64, 80), pick(16, 32, 48, 64, 64, 128)
        else:
            self.m, step = pick((32, 32), (32, 32), (64, 16), (64, 16), (64, 32), (16, 64), (48, 24))
            self.depth = pick(16, 32, 32, 32, 40)
            self.width = draft.usually(self.depth, 16, 32, 64)
        self.stream = Stream(draft, step)
        self.axis = 0 if draft.oddly(0.4) else 1  # of the scores, along the stream
        self.shape = (self.m, step) if self.axis else (step, self.m)
        self.base = pick("exp", "exp", "exp2")
        self.spare_dots = draft.usually(0, 1, 2)

    def per_row(self, vector):
        return vector + ("[None, :]", "[:, None]")[self.axis]

    def per_token(self, vector):
        return vector + ("[:, None]", "[None, :]")[self.axis]

    def takes_a_spare_dot(self, probability):
        takes = self.spare_dots > 0 and self.draft.chance(probability)
        self.spare_dots -= takes
        return takes

    def queries(self):
        draft = self.draft
        values = draft.values((self.m - draft.pick(0, 0, 3), self.depth), draft.operand)
        tile = draft.bind("qt", f"{draft.tensor('q', values, draft.operand)}[0:{self.m}, 0:{self.depth}]")
        schedules.place_operand(draft, tile, is_left=self.axis == 1)
        return tile

    def product(self, queries, keys):
        forms = [f"dot({keys}, {queries}.T)", f"dot({queries}, {keys}.T)"]
        text = f"{forms[1 - self.axis]}.T" if self.draft.chance(0.1) else forms[self.axis]
        name = self.draft.bind("scores", text)
        if text in forms:
            schedules.place_product(self.draft, name)
        return name

    def seen(self):
        stream = self.stream
        rows, tokens = f"arange({self.m})", f"({stream.at} + arange({stream.step}))"
        return masks.condition(self.draft, self.per_row(rows), self.per_token(tokens), stream.tokens)

    def scaling(self):
        """The text that follows the scores. At run time the factor may be negative, zero, tiny or large."""
        draft, usual = self.draft, round(self.depth**-0.5, 3)
        divides = draft.oddly(0.35)
        factors = usual * np.array([1, draft.pick(1, -1, -1, 30), draft.pick(1, 0, 0, 1e-20)])
        if divides:
            factors = 1 / np.where(factors == 0, usual, factors)
        scale = draft.pick(
            lambda: f"{factors[0]:.3f}",
            lambda: draft.scalar("scale", float(draft.pick(factors[0], *factors))),
            lambda: draft.bind(
                "scale", f"{draft.tensor('scales', draft.data.permutation(factors)[:, None], 'f32')}[0]"
            ),
        )()
        return f"{'/' if divides else '*'} {scale}"

    def logits(self, scores, scaling):
        draft, stream = self.draft, self.stream

        def scale(s):
            return f"{s} {scaling}"

        def mask(s):
            return masks.before_exponential(draft, s, self.seen)

        def cap(s):
            limit = draft.pick(2.0, 30.0)
            return f"{limit} * tanh({s} / {limit})"

        extras = [
            cap,
            lambda s: f"{s} + {stream.bias(self.m)}{'.T' * self.axis}",
            lambda s: f"{s} * {stream.scale(self.shape)}",
            lambda s: f"{s} - 0.02 * f32({self.per_token(f'({stream.at} + arange({stream.step}))')} % 37)",
        ]
        extras = draft.random.sample(extras, draft.usually(0, 1, 1, 2))
        orders = [scale, *extras, mask], [scale, *extras, mask], [*extras, mask, scale], [scale, *extras]
        s = draft.bind("s", scores)
        for step in draft.pick(*orders):
            with stream.sometimes(0 if step is scale else 0.25):
                draft.emit(f"{s} = {step(s)}")
        return s

    def write(self):
        draft, stream, m, width = self.draft, self.stream, self.m, self.width
        weighting = draft.pick(OnlineSoftmax, OnlineSoftmax, OnlineSoftmax, LazySoftmax, LazySoftmax, Activation)(self)
        queries = [self.queries() for _ in range(1 + self.takes_a_spare_dot(0.4))]
        scaling = self.scaling()
        reuses_keys = draft.chance(0.2)
        width = self.depth if reuses_keys else width
        sums = [draft.bind("acc", f"zeros([{m}, {width}])") for _ in range(1 + self.takes_a_spare_dot(0.3))]
        with stream.loop(), stream.sometimes(0.15):
            keys = [
                stream.operand("k", self.depth, is_left=self.axis == 0 and not reuses_keys, contracts_tokens=False)
                for _ in queries
            ]
            values = [
                keys[0] if reuses_keys else stream.operand("v", width),
                *(stream.operand("v", width) for _ in sums[1:]),
            ]
            products = [self.product(*pair) for pair in zip(queries, keys, strict=True)]
            is_gated = len(products) > 1 and draft.chance(0.5)
            p, decay = weighting.step(self.logits(" + ".join(products[: 2 - is_gated]), scaling))
            draft.can_ping_pong = not draft.is_hopper or (draft.runs_every_iteration and m * stream.step >= 1024)
            if is_gated:
                p = f"{p} * ({products[1]} * {self.depth**-0.5:.3f} - 0.5)"
            weights = draft.bind("weights", draft.narrowed(p)) + ".T" * (1 - self.axis)
            for total, tile in zip(sums, values, strict=True):
                if decay:
                    draft.emit(f"{total} = {total} * {decay}[:, None]")
                with stream.sometimes(0.1):
                    accumulate(stream, total, (m, width), weights, tile)
            if self.takes_a_spare_dot(0.7):
                self.write_per_token(f"dot({weights}.T, {queries[0]}) * {m**-0.5:.3f}")
        epilogue(draft, weighting.finish(" - ".join(sums)), (m, width), steps=draft.usually(0, 1))

    def write_per_token(self, tile):
        draft, stream = self.draft, self.stream
        adds, span = draft.chance(0.7), f"[{stream.at}:{stream.at} + {stream.step}]"
        place = draft.output((stream.tokens, self.depth), is_shared=adds) + span
        draft.emit(f"atomic_add({place}, {tile})" if adds else f"{place} = {tile}")


class OnlineSoftmax:
    """Like the other weightings, it declares its state before the loop. `step` gives the weights and a decay."""

    def __init__(self, attention):
        self.attention, self.draft = attention, attention.draft
        start = self.draft.pick("-inf", "-inf", "-inf", "-1e30")
        self.peak = self.draft.bind("peak", f"full([{attention.m}], {start}, f32)")
        self.total = self.draft.bind("total", f"zeros([{attention.m}])")

    def step(self, s):
        attention, draft, peak = self.attention, self.draft, self.peak
        top = draft.bind("top", f"maximum({peak}, max({s}, {attention.axis}))")
        shift = draft.bind("shift", f"where({top} == -inf, 0.0, {top})" if draft.chance(0.85) else top)
        decay = draft.bind("decay", f"{attention.base}({peak} - {shift})")
        draft.emit(f"{peak} = {top}")
        return self.weigh(s, shift, decay), decay

    def weigh(self, s, shift, decay):
        attention, draft = self.attention, self.draft
        p = draft.bind("p", f"{attention.base}({s} - {attention.per_row(shift)})")
        if draft.chance(0.15):
            p = draft.bind("p", masks.zeroed(draft, p, attention.seen))
        draft.emit(f"{self.total} = {self.total} * {decay} + sum({p}, {attention.axis})")
        return p

    def finish(self, total):
        draft = self.draft
        if draft.oddly(0.5):
            draft.store(f"{self.peak} + log({self.total})", (self.attention.m,))
        divisor = f"where({self.total} == 0.0, 1.0, {self.total})" if draft.chance(0.85) else self.total
        return f"({total}) / {divisor}[:, None]"


class LazySoftmax(OnlineSoftmax):
    """Rescales only the rows whose maximum has risen by more than some slack."""

    def __init__(self, attention):
        super().__init__(attention)
        self.shift = self.draft.bind("shift", f"zeros([{attention.m}])")

    def step(self, s):
        attention, draft, peak, shift = self.attention, self.draft, self.peak, self.shift
        top = draft.bind("top", f"max({s}, {attention.axis})")
        rises = draft.bind("rises", f"{top} > {peak}")
        drop = f"where({peak} <= -1e30, 0.0, {shift} - {top})"
        decay = draft.bind("decay", f"where({rises}, {attention.base}({drop}), 1.0)")
        draft.emit(f"{peak} = where({rises}, {top} + {draft.pick(0.0, 0.5, 2.0)}, {peak})")
        draft.emit(f"{shift} = where({rises}, {top}, {shift})")
        return self.weigh(s, shift, decay), decay


class Activation:
    """Weights that need no running maximum, with a running statistic beside them."""

    def __init__(self, attention):
        self.attention, self.draft = attention, attention.draft
        self.total = self.draft.bind("total", f"zeros([{attention.m}])")
        known = self.draft.data.uniform(1, 3, (KINDS, attention.m))
        self.shift = self.draft.bind("shift", f"{self.draft.tensor('lse', known, 'f32')}[0:{attention.m}]")

    def step(self, s):
        attention, draft, total = self.attention, self.draft, self.total
        shifted = f"{attention.base}(minimum({s}, 4.0) - {attention.per_row(self.shift)})"
        p = draft.bind("p", draft.pick(shifted, f"tanh({s})", f"tanh(maximum({s}, 0.0))"))
        if draft.chance(0.3):
            p = draft.bind("p", masks.zeroed(draft, p, attention.seen))
        update = draft.pick("{0} * 0.75 + sum({1}, {2})", "{0} + sum({1} * {1}, {2})", "minimum({0}, min({1}, {2}))")
        draft.emit(f"{total} = {update.format(total, p, attention.axis)}")
        return p, None

    def finish(self, total):
        return f"({total} + {self.total}[:, None]) * {self.attention.stream.tokens**-0.5:.3f}"


def write_attention(draft):
    Attention(draft).write()
