"""With `batch_invariant`, a row's bits depend on nothing but the row and the keys that it sees."""

import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, assert_close, every, normal, on, only_on, reference_attention, slow

from .reference import E4M3
from .scenarios import integers, prefix_sums

PAGE, LENGTH, ROWS = 16, 4200, 150  # the rows' diagonals cross the end of a segment


class Cache:
    """One long sequence, whose pages any other may share."""

    def __init__(self, dtype=F16, kv_dtype=None, size=64, heads=4, gain=1.0, descales=False, **options):
        self.q = (gain * normal(0, F32, (ROWS, heads, size))).astype(dtype)
        self.k, self.v = normal(1, kv_dtype or dtype, *[(-(-LENGTH // PAGE), PAGE, 1, size)] * 2)
        self.v, self.options = self.k[..., :512] if size > 512 else self.v, options
        if descales:
            options |= {f"{name}_descale": np.exp(normal(2, F32, (*self.k.shape[:3], 1)) / 4) for name in "kv"}

    def attend(self, arch, *sequences, width=300, **options):
        """Each sequence is a range of rows. Gives each one's outputs and log-sum-exps, as bytes."""
        table = integers([np.arange(width) % len(self.k)] * len(sequences))
        lengths, starts = (
            integers([LENGTH - ROWS + x.stop for x in sequences]),
            prefix_sums([len(x) for x in sequences]),
        )
        options = {"batch_invariant": True, "return_lse": True, "mask": "b", "arch": arch, **self.options, **options}
        q = np.concatenate([self.q[x.start : x.stop] for x in sequences])
        self.o, lse = ckdsl.attention_paged(q, self.k, self.v, table, lengths, cu_seqlens_q=starts, **options)
        rows = np.concatenate([self.o.view(np.uint8), lse.T[..., None].copy().view(np.uint8)], -1)
        return np.split(rows, starts[1:-1])


CACHES = [
    {},
    {"dtype": BF16, "kv_dtype": E4M3, "size": 128, "heads": 7, "gain": 30.0, "sink_logits": np.ones(7, F32)},
    {"dtype": BF16, "size": 128, "window": (2100, 0), "sink_tokens": 4, "softcap": 5.0},
    {"dtype": E4M3, "heads": 1, "alibi": np.full(1, 0.01, F32)},
    {"kv_dtype": E4M3, "descales": True},
    {"dtype": BF16, "size": 576, "heads": 16},
]


def check_bits(arch, cache):
    (whole,) = cache.attend(arch, range(ROWS))
    batches = [
        ([range(ROWS - 1, ROWS)], {}),  # a decode alone, whose keys are split
        ([range(n, n + 1) for n in range(40, 52)], {"max_seqlen_q": 1, "width": 4000}),
        ([range(37), range(100, 103), range(37, ROWS), range(9, 10)], {}),
    ]
    for sequences, options in batches:
        for rows, got in zip(sequences, cache.attend(arch, *sequences, **options), strict=True):
            np.testing.assert_array_equal(got, whole[rows.start : rows.stop], f"{rows} of {sequences}")


@on("cpu", "sm_90")
@pytest.mark.parametrize("features", [*CACHES[:-1], *slow(CACHES[-1])])
def test_bits_do_not_depend_on_the_batch_the_table_or_the_chunks(arch, features):
    check_bits(arch, Cache(**features))


@on("gfx942")
@pytest.mark.parametrize("features", every(len(CACHES), CACHES))
@pytest.mark.slow
def test_the_same_on_amd(arch, features):
    check_bits(arch, Cache(**features or {"heads": 1}))


@on("sm_90")
def test_without_the_option_they_do(arch):
    with pytest.raises(AssertionError, match="range"):
        check_bits(arch, Cache(batch_invariant=False))


@only_on("cpu", "sm_90")
def test_the_three_functions_agree_and_are_right(arch):
    cache = Cache()
    cache.attend(arch, range(ROWS))
    q, (k, v) = cache.q, (x.reshape(-1, 1, 64)[:LENGTH] for x in (cache.k, cache.v))
    options = {"mask": "b", "batch_invariant": True, "arch": arch}
    batch = [x.swapaxes(0, 1)[None] for x in (q, k, v)]
    assert_close(cache.o.swapaxes(0, 1)[None], reference_attention(*batch, offset=LENGTH - ROWS))
    np.testing.assert_array_equal(ckdsl.attention(*batch, **options)[0].swapaxes(0, 1), cache.o)
    packed = ckdsl.attention_varlen(q, k, v, prefix_sums([ROWS]), prefix_sums([LENGTH]), **options)
    np.testing.assert_array_equal(packed, cache.o)


@pytest.mark.parametrize(
    "option",
    [{"num_splits": 2}, {"tile": (64, 64)}, {"pipeline": "qr"}, {"pack_heads": False}, {"dropout": 0.1, "seed": 1}],
    ids=lambda option: next(iter(option)),
)
def test_options_that_would_break_it_are_refused(option):
    with pytest.raises(ckdsl.ArgumentError, match=f"'batch_invariant' does not go with '{next(iter(option))}'"):
        Cache().attend("cpu", range(1), **option)


def test_it_cannot_be_tuned():
    q = normal(0, F16, (1, 1, 8, 16))
    with pytest.raises(ckdsl.ArgumentError, match="batch_invariant"):
        ckdsl.tune(ckdsl.attention, (q, q, q), {"batch_invariant": True, "arch": "gfx942"})
