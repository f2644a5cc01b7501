"""The backward of any scenario, checked against float64. Outside the lengths, every array holds NaN."""

import functools
from pathlib import Path

import numpy as np

import ckdsl
from support import BOUNDS, wide

from . import reference
from .backward_reference import Sequence
from .scenarios import Trial

_FORWARD_ONLY = ("out", "lse", "store_randval", "skip_min_seqlen_q")


@functools.cache
def functions():
    return ckdsl.load(Path(__file__).with_name("backward_functions.ckd"))


def assert_gradient(got, expected, dtype):
    """Within twice the forward's bounds: on the relative RMS error, and on each element's."""
    bound, error = 2 * BOUNDS[dtype], np.abs(wide(got) - expected)
    assert got.shape == expected.shape
    if expected.size:
        scale = np.sqrt(np.mean(expected**2))
        assert np.sqrt(np.mean(error**2)) <= bound * scale
        # A row that few others share its weight with is larger, and so are its errors.
        scale = np.maximum(np.sqrt(np.mean(expected**2, -1, keepdims=True)), scale)
        assert (error <= 6 * bound * (np.abs(expected) + scale)).all()


def summed_to(array, shape):
    shape = (1,) * (array.ndim - len(shape)) + shape
    return array.sum(tuple(axis for axis, extent in enumerate(shape) if extent == 1), keepdims=True)


class BackwardTrial(Trial):
    """`forward` and then `backward` run it, and `verify` checks every gradient."""

    def __init__(self, scenario, bias_shape=None, dlse=False):
        super().__init__(scenario)
        s = scenario
        if bias_shape is not None:
            self.options["bias"] = self.normal(*bias_shape).astype(s.dtype)
        self.heights = 0.5 * self.normal(s.heads) * s.score_fn
        if s.score_fn:
            self.options["score_fn"] = functions()["ripple"].bind(heights=self.heights)
        self.do = [self.normal(s.heads, rows, self.value_size).astype(s.dtype) for rows in s.queries]
        self.dlse = [self.normal(s.heads, rows, 1) * dlse for rows in s.queries]
        self.extras = {}
        if dlse:
            self.extras["dlse"] = self._lay_out(self.dlse, self.query_room)[0 if s.packed else slice(None), ..., 0]

    def forward(self, arch="cpu"):
        self.function(*self.arguments, **self.options, arch=arch)
        return self

    def call(self, **changes):
        """The backward's function and arguments, with poisoned results."""
        s, options = self.s, self.options
        do = self._for_caller(self._lay_out(self.do, self.query_room), s.out_tokens_first)
        q, k, v, *starts = self.arguments
        sources = {"dq": q, "dk": k, "dv": v, "dbias": options.get("bias"), "dsink": options.get("sink_logits")}
        self.results = {name: np.full_like(x, np.nan) for name, x in sources.items() if x is not None}
        shared = {name: value for name, value in options.items() if name not in _FORWARD_ONLY}
        function = ckdsl.attention_varlen_backward if s.packed else ckdsl.attention_backward
        arguments = (do, q, k, v, options["out"], options["lse"], *starts)
        return function, arguments, shared | self.extras | self.results | changes

    def backward(self, arch, **changes):
        function, arguments, options = self.call(arch=arch, **changes)
        function(*arguments, **options)
        self.results = {name: x for name, x in self.results.items() if options[name] is x}
        return self

    def check(self, arch, **changes):
        self.forward("sm_90" if arch == "sm_90" else "cpu").backward(arch, **changes).verify()

    def _full_bias(self):
        return np.broadcast_to(self.options.get("bias", 0), (*self.rows_shape, max(self.key_room)))

    def sequence(self, b):
        s, options, rows, keys = self.s, self.options, self.s.queries[b], self.s.keys[b]
        i, j = np.indices((rows, keys))
        shift = 0 if s.mask == "top_left" else keys - rows
        dropout = np.ones(1)
        if s.dropout:
            draws = [reference.random_bytes(s.seed, s.offset, b * s.heads + h, rows, keys) for h in range(s.heads)]
            dropout = reference.dropout_factors(np.array(draws), s.dropout)
        slopes = np.broadcast_to(options.get("alibi", 0), (self.batch, s.heads))[b]
        return Sequence(
            *(self.q[b], self.k[b], self.v[b]),
            bias=wide(self._rows_of(self._full_bias(), b)[:, :rows, :keys]),
            sink_logits=wide(options.get("sink_logits", np.full(s.heads, -np.inf))),
            scale=options.get("scale", s.size**-0.5),
            softcap=s.softcap,
            alibi=-wide(slopes)[:, None, None] * abs(i + shift - j),
            ripple=wide(self.heights)[:, None, None] * (b != 1),
            seen=self.seen(b),
            dropout=dropout,
        )

    def by_sequence(self, name):
        """Each sequence's room in dq, dk or dv, as [heads, tokens, size]."""
        got, room = self.results[f"d{name}"], self.query_room if name == "q" else self.key_room
        return np.split(got.swapaxes(0, 1), np.cumsum(room)[:-1], 1) if self.s.packed else got

    def verify(self):
        s = self.s
        sequences = [self.sequence(b) for b in range(self.batch)]
        expected = [x.gradients(wide(self.do[b]), self.dlse[b][..., 0]) for b, x in enumerate(sequences)]
        for name in "qkv":
            for whole, sequence, gradients in zip(self.by_sequence(name), sequences, expected, strict=True):
                length = gradients[name].shape[1]
                assert_gradient(whole[:, :length], gradients[name], s.dtype)
                assert np.isnan(wide(whole[:, length:])).all()
                assert not wide(whole[:, :length][:, ~sequence.seen.any(1 if name == "q" else 0)]).any()
        if (dbias := self.results.get("dbias")) is not None:
            full = np.zeros(self._full_bias().shape)
            for b, sequence in enumerate(sequences):
                # `o` is an input. Its rounding is all that a row with one key has in dbias, and no sum thins it out.
                o = wide(self._rows_of(self.out, b)[:, : s.queries[b]])
                gradients = sequence.gradients(wide(self.do[b]), self.dlse[b][..., 0], o)
                self._rows_of(full, b)[:, : s.queries[b], : s.keys[b]] = gradients["bias"]
            assert_gradient(dbias, summed_to(full, dbias.shape).reshape(dbias.shape), s.dtype)
        if (dsink := self.results.get("dsink")) is not None:
            assert_gradient(dsink, sum(gradients["sink_logits"] for gradients in expected), s.dtype)
