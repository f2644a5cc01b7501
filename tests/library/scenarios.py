"""Any mixture of attention's features, on N(0, 1) data, checked against float64.

Everything outside the stated lengths holds NaN, and so do the outputs beforehand.
"""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

import ckdsl
from support import F16, F32, poisoned, wide

from . import reference

BLOCK = 128
NO_PAGE = 2**31 - 1


@functools.cache
def functions():
    return ckdsl.load(Path(__file__).with_name("functions.ckd"))


def integers(values):
    return np.array(values, np.int32)


def prefix_sums(values):
    return integers([0, *np.cumsum(values)])


@dataclass(frozen=True)
class Scenario:
    queries: tuple = (70, 33)
    keys: tuple = (150, 97)
    heads: int = 4
    kv_heads: int = 2
    size: int = 64
    value_size: int | None = None
    dtype: np.dtype = F16
    kv_dtype: np.dtype | None = None
    out_dtype: np.dtype | None = None
    # Layout.
    packed: bool = False
    query_room: tuple | None = None  # the physical lengths
    key_room: tuple | None = None
    tokens_first: bool = False
    out_tokens_first: bool = False
    v_by_columns: bool = False
    cache_batch_idx: bool = False
    page: int | None = None
    sglang: bool = False
    vectorized: bool = False
    latent: bool = False
    skip: int | None = None
    # Features.
    mask: str | None = None
    window: tuple | None = None
    sink_tokens: int = 0
    sink_logits: bool = False
    softcap: float | None = None
    bias: int | None = None  # how many of the head and batch axes it has
    alibi: int | None = None  # whether it has a batch axis
    dropout: float = 0.0
    seed: int = 2**40 + 5
    offset: int = 2**32 - 70
    seed_in_memory: bool = False
    descales: str | None = None  # "numbers", "tensor", "head", "sequence", "block" or "token"
    index: type = np.int32  # of the lengths and tables
    score_fn: bool = False
    documents: bool = False
    block: tuple | None = None  # of a random block mask
    listed_keys: int = 0  # for each query
    batch_invariant: bool = False
    lse: bool = True
    options: dict = field(default_factory=dict)

    def check(self, arch, **options):
        trial = Trial(self)
        trial.function(*trial.arguments, **{**trial.options, "arch": arch, **options})
        trial.verify()

    def kernels(self, arch, **options):
        trial = Trial(self)
        return trial.function.plan(*trial.arguments, **{**trial.options, "arch": arch, **options}).kernels()


class Trial:
    """A scenario's arrays. `q`, `k` and `v` list each sequence's true values, as [heads, tokens, size]."""

    def __init__(self, scenario):
        s = self.s = scenario
        self.rng = np.random.default_rng(sum(s.queries) + sum(s.keys))
        self.batch, self.value_size = len(s.queries), s.value_size or s.size
        self.options = dict(s.options)
        self.query_room = s.query_room or (s.queries if s.packed else (max(s.queries),) * self.batch)
        self.key_room = s.key_room or (s.keys if s.packed else (max(s.keys),) * self.batch)
        self.q, q = self._operand("q", s.heads, s.queries, s.size, s.dtype)
        self.k, k = self._operand("k", s.kv_heads, s.keys, s.size, s.kv_dtype or s.dtype)
        if s.latent:
            self.v, v = [x[..., : self.value_size] for x in self.k], None
            if "k_descale" in self.options:
                self.options["v_descale"] = self.options["k_descale"]
        else:
            self.v, v = self._operand("v", s.kv_heads, s.keys, self.value_size, s.kv_dtype or s.dtype)
        q = self._for_caller(self._lay_out(q, self.query_room), s.tokens_first)
        self.function, self.arguments = self._paged(q, k, v) if s.page else self._dense(q, k, v)
        if self.query_room != s.queries:
            self.options["seqlens_q"] = integers(s.queries)
        self._add_scores()
        self._add_functions()
        self._add_sparsity()
        self._add_results()

        def retyped(x):
            return x.astype(s.index) if getattr(x, "dtype", None) == np.int32 else x

        self.arguments = tuple(map(retyped, self.arguments))
        self.options = {name: retyped(x) for name, x in self.options.items()}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    # Operands.

    def _operand(self, name, heads, lengths, size, dtype):
        """The true values and the stored ones."""
        s, values = self.s, [self.normal(heads, length, size) for length in lengths]
        if not s.descales or dtype.itemsize > 1:
            stored = [x.astype(dtype) for x in values]
            return [wide(x) for x in stored], stored
        base = np.float32(self.rng.uniform(8, 12) / float(ml_dtypes.finfo(dtype).max))
        if s.descales == "block":
            block = s.page if s.page and name != "q" else BLOCK
            blocks = [base * self.rng.uniform(1, 3, (heads, -(-n // block))).astype(F32) for n in lengths]
            descales = [np.repeat(x, block, 1)[:, :n, None] for x, n in zip(blocks, lengths, strict=True)]
            self.options[f"{name}_descale"] = self._block_descales(name, blocks)
        elif s.descales == "token":
            descales = [base * self.rng.uniform(1, 3, (heads, n, 1)).astype(F32) for n in lengths]
            self.options[f"{name}_descale"] = self._token_descales(name, descales)
        elif s.descales in ("head", "sequence"):
            # With one for each sequence, a group's queries share theirs, as in FlashAttention-3.
            own = base * self.rng.uniform(1, 3, heads if s.descales == "head" else (self.batch, s.kv_heads)).astype(F32)
            descales = np.broadcast_to(np.repeat(own, heads // own.shape[-1], -1), (self.batch, heads))[..., None, None]
            self.options[f"{name}_descale"] = own[..., None] if s.page and name != "q" and own.ndim == 2 else own
        else:
            descales = [base] * self.batch
            self.options[f"{name}_descale"] = float(base) if s.descales == "numbers" else np.array(base)
        stored = [(x / descale).astype(dtype) for x, descale in zip(values, descales, strict=True)]
        return [wide(x) * descale for x, descale in zip(stored, descales, strict=True)], stored

    def _token_descales(self, name, descales):
        if self.s.page and name != "q":
            return self._pool(descales, self.s.page)
        laid_out = self._lay_out(descales, self.query_room if name == "q" else self.key_room)
        return self._for_caller(laid_out if name == "q" else self._cache_rows(laid_out), False)

    def _block_descales(self, name, blocks):
        if self.s.page and name != "q":
            return self._pool([x[..., None] for x in blocks], 1)[:, 0, :, 0]
        if self.s.packed:
            self.options[f"block_starts_{'q' if name == 'q' else 'k'}"] = prefix_sums([x.shape[1] for x in blocks])
            return np.concatenate(blocks, 1)
        room = -(-max(self.query_room if name == "q" else self.key_room) // BLOCK)
        laid_out = self._lay_out([x[..., None] for x in blocks], [room] * self.batch)[..., 0]
        return laid_out if name == "q" else self._cache_rows(laid_out)

    def _lay_out(self, sequences, room):
        """As [entries, heads, tokens, size]."""
        heads, _, size = sequences[0].shape
        padded = [poisoned((heads, length, size), sequences[0].dtype) for length in room]
        for whole, sequence in zip(padded, sequences, strict=True):
            whole[:, : sequence.shape[1]] = sequence
        return np.concatenate(padded, 1)[None] if self.s.packed else np.stack(padded)

    def _for_caller(self, array, tokens_first):
        if tokens_first:
            array = array.swapaxes(1, 2).copy().swapaxes(1, 2)
        return array[0].swapaxes(0, 1) if self.s.packed else array

    def _rows_of(self, array, b):
        """Sequence b's room in [entries, heads, tokens, ...]."""
        start = sum(self.query_room[:b])
        return array[0, :, start : start + self.query_room[b]] if self.s.packed else array[b]

    def _cache_rows(self, array):
        if not self.s.cache_batch_idx:
            return array
        self.options["cache_batch_idx"] = integers(range(self.batch, 0, -1))
        return np.concatenate([poisoned(array[:1].shape, array.dtype), array[::-1]])

    def _dense(self, q, k, v):
        s = self.s
        k = self._for_caller(self._cache_rows(self._lay_out(k, self.key_room)), s.tokens_first)
        if s.latent:
            v = k[..., : self.value_size]
        else:
            v = self._cache_rows(self._lay_out(v, self.key_room))
            v = v.swapaxes(2, 3).copy().swapaxes(2, 3) if s.v_by_columns else v
            v = self._for_caller(v, s.tokens_first and not s.v_by_columns)
        if self.key_room != s.keys:
            self.options["seqlens_k"] = integers(s.keys)
        if s.packed:
            return ckdsl.attention_varlen, (q, k, v, prefix_sums(self.query_room), prefix_sums(self.key_room))
        return ckdsl.attention, (q, k, v)

    @functools.cached_property
    def pages(self):
        """Each sequence's pages, shuffled through a pool that has two to spare."""
        ends = np.cumsum([-(-length // self.s.page) for length in self.s.keys])
        return np.split(self.rng.permutation(ends[-1] + 2), ends)[:-1]

    def _pool(self, sequences, page):
        heads, _, size = sequences[0].shape
        pool = poisoned((sum(map(len, self.pages)) + 2, page, heads, size), sequences[0].dtype)
        for pages, sequence in zip(self.pages, sequences, strict=True):
            tokens = np.arange(sequence.shape[1])
            pool[pages[tokens // page], tokens % page] = sequence.swapaxes(0, 1)
        return pool

    def _paged(self, q, k, v):
        s = self.s
        k_pool = self._pool(k, s.page)
        v_pool = k_pool[..., : self.value_size] if s.latent else self._pool(v, s.page)
        pools = reference.vectorized(k_pool, v_pool) if s.vectorized else (k_pool, v_pool)
        if s.packed:
            self.options["cu_seqlens_q"] = prefix_sums(self.query_room)
        if s.sglang:
            self.options["kv_indptr"] = prefix_sums(list(map(len, self.pages)))
            self.options["kv_last_page_lens"] = (integers(s.keys) - 1) % s.page + 1
            return ckdsl.attention_paged, (q, *pools, integers(np.concatenate(self.pages)))
        # The table's padding names a page of NaN, and one that does not exist.
        spare = min(set(range(len(k_pool))) - set(np.concatenate(self.pages)))
        table = np.full((self.batch, (max(map(len, self.pages)) + 5) // 4 * 4), spare, np.int32)
        table[:, -1] = NO_PAGE
        for row, pages in zip(table, self.pages, strict=True):
            row[: len(pages)] = pages
        return ckdsl.attention_paged, (q, *pools, table, integers(s.keys))

    # Options.

    def _add_scores(self):
        s, options = self.s, self.options
        options.update(mask=s.mask, window=s.window, sink_tokens=s.sink_tokens, softcap=s.softcap)
        options["skip_min_seqlen_q"] = s.skip
        options |= {"batch_invariant": True} if s.batch_invariant else {}
        self.rows_shape = (1, s.heads, sum(self.query_room)) if s.packed else (self.batch, s.heads, self.query_room[0])
        if s.sink_logits:
            options["sink_logits"] = 2 * self.normal(s.heads) + 2
        if s.bias is not None:
            entries, heads, rows = self.rows_shape
            shape = (entries if s.bias > 1 else 1, heads if s.bias else 1, rows, max(self.key_room))
            self.bias = self.normal(*shape).astype(s.dtype if s.dtype.itemsize > 1 else F32)
            self.bias[self.rng.random(shape) < 0.05] = -np.inf
            options["bias"] = self.bias[0] if s.packed else self.bias
        if s.alibi is not None:
            slopes = ckdsl.alibi_slopes(s.heads)
            options["alibi"] = np.outer(np.arange(1, self.batch + 1, dtype=F32), slopes) if s.alibi else slopes
        if s.dropout:
            words = {"seed": s.seed, "offset": s.offset}
            options.update({name: np.array(x, np.uint64) for name, x in words.items()} if s.seed_in_memory else words)
            options["dropout"] = s.dropout

    def _add_functions(self):
        s = self.s
        if s.score_fn:
            self.distances = self.normal(s.heads, 24)
            self.options["score_fn"] = functions()["learned_distance"].bind(bias=self.distances, scale=0.5)
        if s.documents:
            length = (max(*s.queries, *s.keys) + 4) // 4 * 4
            ids = self.documents = integers(np.cumsum(self.rng.random((self.batch, length)) < 0.02, 1))
            begin, end = (integers([np.searchsorted(row, row, side) for row in ids]) for side in ("left", "right"))
            self.options["mask_fn"] = functions()["same_document"].bind(table=ids)
            self.options["keys_fn"] = functions()["document_keys"].bind(begin=begin, end=end)

    def _add_sparsity(self):
        s, rng = self.s, self.rng
        self.listed = [np.ones(shape, bool) for shape in zip(s.queries, s.keys, strict=True)]
        if s.block:
            shape = (-(-max(self.query_room) // s.block[0]), -(-max(self.key_room) // s.block[1]))
            is_listed = rng.random((self.batch, 1, *shape)) < 0.6
            lists = {"counts": is_listed.sum(-1), "indices": np.argsort(~is_listed + rng.random(is_listed.shape), -1)}
            self.options["block_mask"] = ckdsl.block_mask(**lists, block=s.block, arch="cpu")
            for seen, (blocks,) in zip(self.listed, is_listed, strict=True):
                seen[:] = np.kron(blocks, np.ones(s.block))[: len(seen), : seen.shape[1]]
        if s.listed_keys:
            # In any order, and some are negative or past the sequence.
            tables = [rng.random((n, max(s.keys) + 9)).argsort()[:, : s.listed_keys] - 4 for n in self.query_room]
            self.options["key_indices"] = integers(np.concatenate(tables) if s.packed else tables)
            for seen, table in zip(self.listed, tables, strict=True):
                seen[:] = (table[: len(seen), :, None] == np.arange(seen.shape[1])).any(1)

    def _add_results(self):
        s = self.s
        dtype = s.out_dtype or (s.dtype if s.dtype.itemsize > 1 else F32)
        out = self._for_caller(poisoned((*self.rows_shape, self.value_size), dtype), s.out_tokens_first)
        self.options["out"], self.out = out, out.swapaxes(0, 1)[None] if s.packed else out
        self.lse = poisoned(self.rows_shape, F32)
        self.randval = np.zeros((*self.rows_shape, max(self.key_room)), np.uint8)
        if dtype.itemsize == 1:
            self.options["out_scale"] = 16.0
        if s.lse:
            self.options["lse"] = self.lse[0] if s.packed else self.lse
        if s.dropout:
            self.options["store_randval"] = self.randval[0] if s.packed else self.randval

    # Checking.

    def scores(self, b):
        s, rows, keys = self.s, self.s.queries[b], self.s.keys[b]
        scores = self.q[b] @ np.repeat(self.k[b], s.heads // s.kv_heads, 0).swapaxes(1, 2)
        scores *= self.options.get("scale", s.size**-0.5)
        i, j = np.indices((rows, keys))
        shift = 0 if s.mask == "top_left" else keys - rows
        if s.softcap:
            scores = s.softcap * np.tanh(scores / s.softcap)
        if s.bias is not None:
            bias = np.broadcast_to(self.bias, (*self.rows_shape, self.bias.shape[-1]))
            scores += wide(self._rows_of(bias, b)[:, :rows, :keys])
        if s.alibi is not None:
            scores -= np.broadcast_to(self.options["alibi"], (self.batch, s.heads))[b, :, None, None] * abs(
                i + shift - j
            )
        if s.score_fn:
            scores += 0.5 * self.distances[:, np.minimum(abs(i - j), 23)]
        return np.where(self.seen(b), scores, -np.inf)

    def band(self, b):
        s, rows, keys = self.s, self.s.queries[b], self.s.keys[b]
        shift = 0 if s.mask == "top_left" else keys - rows
        return reference.band(rows, keys, shift, *(s.window or (-1, 0 if s.mask else -1)), s.sink_tokens)

    def same_document(self, b):
        rows, keys = self.s.queries[b], self.s.keys[b]
        ids = self.documents[b] if self.s.documents else np.zeros(max(rows, keys))
        return ids[:rows, None] == ids[:keys]

    def seen(self, b):
        return self.band(b) & self.same_document(b) & self.listed[b]

    def verify(self):
        s = self.s
        for b, (rows, keys) in enumerate(zip(s.queries, s.keys, strict=True)):
            out, lse = self._rows_of(self.out, b), self._rows_of(self.lse, b)
            written = 0 if s.skip is not None and rows <= s.skip else rows
            assert np.isnan(wide(out[:, written:])).all() and np.isnan(lse[:, written:]).all()
            if not written:
                continue
            scores = self.scores(b)
            weights, expected_lse = reference.softmax(scores, self.options.get("sink_logits"))
            if s.dropout:
                draws = [reference.random_bytes(s.seed, s.offset, b * s.heads + h, rows, keys) for h in range(s.heads)]
                stored, seen = self._rows_of(self.randval, b)[:, :rows, :keys], np.isfinite(scores)
                np.testing.assert_array_equal(stored[seen], np.array(draws)[seen])
                weights = weights * reference.dropout_factors(np.array(draws), s.dropout)
            expected = weights @ np.repeat(self.v[b], s.heads // s.kv_heads, 0) * self.options.get("out_scale", 1)
            reference.assert_near(out[:, :rows], expected, s.dtype, out.dtype)
            assert not wide(out[:, :rows])[np.isinf(scores).all(-1)].any()
            if s.lse:
                np.testing.assert_allclose(lse[:, :rows], expected_lse, rtol=1e-4, atol=1e-3)
