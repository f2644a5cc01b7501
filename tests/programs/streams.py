"""A loop over tokens, and the ways in which its tiles are addressed and stored."""

import contextlib

import numpy as np

from programs import schedules
from programs.draft import KINDS

MOST_ITERATIONS = 7


class Stream:
    """Each kind of program has its own trip count. Tokens that no view reaches hold NaN."""

    def __init__(self, draft, step):
        self.draft, self.step = draft, step
        counts = [draft.pick(0, 1), draft.pick(1, 2, 2, 3), draft.pick(3, 4, 5, MOST_ITERATIONS)]
        self.tokens = counts[-1] * step - draft.pick(0, 0, 5, 16)
        draft.random.shuffle(counts)
        computed = draft.pick("kind * 2", "kind + 1", "4 - kind * 2", "3")
        self.trips = draft.bind(
            "trips", computed if draft.chance(0.2) else f"{draft.integers('counts', np.c_[counts])}[0]"
        )
        self.addressing = draft.usually(draft.pick("plain", "plain", "plain", "narrowed", "paged"), "paged", "gathered")
        self.begin, self.end = draft.pick(0, 3, 16), self.tokens - draft.pick(0, 7, 16)
        self.page = draft.usually(16, 4, 8, 24, 64)
        self.pages = np.stack([draft.data.permutation(-(-self.tokens // self.page)) for _ in range(KINDS)])
        self.at = self.iteration = self.rows = None
        if draft.chance(0.15):
            with draft.block(f"if {self.trips} == {draft.pick(0, 2)}"):
                draft.emit("return")

    @contextlib.contextmanager
    def loop(self):
        draft, step, trips = self.draft, self.step, self.trips
        j, order = draft.name("j"), draft.usually(draft.pick("tokens", "counted"), "backward", "listed", "linked")
        bounds = {"tokens": f"0, {trips} * {step} - 3, {step}", "backward": f"{trips} - 1, -1, -1"}.get(order, trips)
        with contextlib.ExitStack() as loops:
            if draft.has_whiles and draft.chance(0.5):
                loops.enter_context(draft.counting(draft.name("lap"), draft.pick("2", "kind")))
            elif draft.oddly(0.2):
                loops.enter_context(draft.block(f"for {draft.name('lap')} in range({draft.pick('2', 'kind')})"))
            block = draft.bind("block", "kind") if order == "linked" else j
            loops.enter_context(draft.block(f"for {j} in range({bounds})"))
            if order == "listed":
                block = draft.bind("block", f"{self._blocks()}[{j}]")
            elif order == "linked":
                draft.emit(f"{block} = {self._blocks()}[{block}]")
            self.iteration = f"({j} // {step})" if order == "tokens" else j
            self.at = j if order == "tokens" else draft.bind("at", f"{block} * {step}")
            self.rows = self._rows()
            yield

    def _blocks(self):
        count = -(-self.tokens // self.step)
        return self.draft.integers("blocks", self.draft.data.integers(0, count, (KINDS, MOST_ITERATIONS)))

    def _rows(self):
        """The indices of this iteration's tokens in a tensor that `_stored` has laid out."""
        draft, span = self.draft, f"{self.at}:{self.at} + {self.step}"
        if self.addressing == "gathered":
            order = draft.data.integers(-2, self.tokens + 2, (KINDS, self.tokens))
            return draft.bind("rows", f"{draft.integers('order', order)}[{span}]")
        if self.addressing != "paged":
            return span
        token = draft.bind("token", f"{self.at} + arange({self.step})")
        live = f"({token} < {draft.scalar('end', self.end)})"
        if self.begin:
            live = f"({draft.scalar('begin', self.begin)} <= {token}) & {live}"
        listed = f"load({draft.integers('table', self.pages)}[{token} // {self.page}], fill=-1)"
        return f"{draft.bind('page', f'where({live}, {listed}, -1)')}, {token} % {self.page}"

    def _stored(self, values, dtype):
        if self.addressing in ("narrowed", "paged"):
            values[:, : self.begin] = values[:, self.end :] = 255 if dtype == "u8" else np.nan
        if self.addressing != "paged":
            return values
        values = np.pad(values, [(0, 0), (0, -self.tokens % self.page), (0, 0)], "edge")
        values = values.reshape(KINDS, -1, self.page, values.shape[-1])
        return values[np.arange(KINDS)[:, None], np.argsort(self.pages)]

    def load(self, stem, width, dtype, is_transposed=False):
        """The name of a loaded tile, and the suffix that makes it [step, width]. It may stray from the order asked."""
        draft = self.draft
        values = self._stored(draft.values((self.tokens, width), dtype), dtype)
        is_transposed = self.addressing in ("plain", "narrowed") and is_transposed != draft.oddly(0.4)
        tensor = draft.tensor(stem, values.swapaxes(1, 2) if is_transposed else values, dtype, is_streamed=True)
        indices = [self.rows, f"0:{width}"]
        if self.addressing == "narrowed":
            begin = draft.scalar("begin", self.begin) if draft.chance(0.5) else self.begin
            tensor += f"[{':, ' * is_transposed}{begin}:{draft.scalar('end', self.end)}]"
            indices[0] = f"{self.at} - {begin}:{self.at} - {begin} + {self.step}"
        view = f"{tensor}[{', '.join(indices[:: -1 if is_transposed else 1])}]"
        return draft.bind(f"{stem}t", view), ".T" * is_transposed

    def operand(self, stem, width, is_left=False, contracts_tokens=True):
        """A [step, width] tile of the dots' type."""
        draft, dtype = self.draft, self.draft.operand
        form = draft.usually("direct", "direct", "cast", "unpacked", "scaled")
        if form == "direct":
            # Most fast copies need a tile that is dense along its contraction.
            is_transposed = contracts_tokens and draft.chance(0.9 if draft.is_fp8 else 0.4)
            tile, suffix = self.load(stem, width, dtype, is_transposed)
        elif form == "cast":
            tile, suffix = self.load(stem, width, draft.pick(*sorted({"f32", "f16", "bf16", "e4m3"} - {dtype})))
            tile = draft.bind(stem, f"{dtype}({tile})")
        else:
            tile, suffix = self._unpacked(stem, width) if form == "unpacked" else self._as_f32(stem, width), ""
            if form == "scaled" or draft.chance(0.5):
                tile = f"inexact({tile} * {self.scale((self.step, width))})"
            tile = draft.bind(stem, f"{dtype}({tile})")
        if form != "unpacked":
            schedules.place_operand(draft, tile, is_left, is_loaded=form == "direct")
        return tile + suffix

    def _as_f32(self, stem, width):
        tile, suffix = self.load(stem, width, self.draft.pick(self.draft.operand, "e4m3"))
        return f"f32({tile}{suffix})"

    def _unpacked(self, stem, width):
        """Two 4-bit values from each byte: its neighbours, or one for each half of the tile."""
        packed, suffix = self.load(stem, width // 2, "u8")
        schedules.place_load(self.draft, packed)
        packed += suffix
        nibbles = self.draft.pick(
            f"concat([{packed} & 15, {packed} >> 4], 1)",
            f"reshape(({packed}[:, :, None] >> u8(arange(2) * 4)[None, None, :]) & 15, [{self.step}, {width}])",
            f"reshape(concat([({packed} & 15)[:, :, None], ({packed} >> 4)[:, :, None]], 2), [{self.step}, {width}])",
        )
        return f"((f32({nibbles}) - 8.0) * 0.25)"

    def scale(self, shape):
        """This iteration's factor for a tile: one number, or one for each row or column."""
        draft, axis = self.draft, self.draft.pick(None, 0, 1)
        extent = 1 if axis is None else shape[axis]
        tensor = draft.tensor("scales", draft.values((MOST_ITERATIONS, extent), "f32") * 0.25 + 0.75, "f32")
        if axis is None:
            return draft.bind("factor", f"{tensor}[{self.iteration}, 0]")
        name = draft.bind("factors", f"{tensor}[{self.iteration}, 0:{extent}]")
        schedules.place_load(draft, name)
        return name + ("[:, None]", "[None, :]")[axis]

    def bias(self, width):
        """A [step, width] tile of f32."""
        tile, suffix = self.load("bias", width, self.draft.other)
        schedules.place_load(self.draft, tile)
        return f"f32({tile}{suffix})"

    def test(self):
        """A scalar condition that changes from one iteration to the next."""
        draft = self.draft
        return draft.pick(
            lambda: f"({self.iteration} + kind) % {draft.pick(2, 3)} != 0",
            lambda: f"{self.iteration} + 1 < {self.trips}",
            lambda: (
                f"{draft.integers('flags', draft.data.integers(0, 3, (KINDS, MOST_ITERATIONS)))}[{self.iteration}] > 0"
            ),
        )()

    @contextlib.contextmanager
    def sometimes(self, probability):
        """With that probability, the block is inside a branch or two."""
        with contextlib.ExitStack() as branches:
            for _ in range(self.draft.pick(1, 1, 2) * self.draft.oddly(probability)):
                branches.enter_context(self.draft.block(f"if {self.test()}"))
            yield
