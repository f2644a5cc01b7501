"""Runs a config's runner on random data for each of its features, and checks every result against float64."""

from dataclasses import dataclass, field

import numpy as np
from library.backward_reference import Sequence
from library.backward_scenarios import assert_gradient
from library.reference import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    assert_near,
    band,
    dropout_factors,
    random_bytes,
    rope,
    softmax,
)

from ckdsl.fmha import FmhaKernelConfig, FmhaProblem
from support import BF16, F16, F32, wide


def config(arch, **fields):
    """Small, so that it builds and runs quickly."""
    small = {"hdim_q": 32, "hdim_v": 32, "tile_m0": 64, "tile_n0": 32}
    return FmhaKernelConfig(gfx_arch=arch, **small | fields)


def problem(config, rows=37, keys=45, batch=2):
    return FmhaProblem(batch, 4, 2, rows, keys, config.hdim_q, config.hdim_v)


def types(config):
    """Of the inputs and of the output."""
    e4m3, e5m2 = (E4M3FNUZ, E5M2FNUZ) if config.gfx_arch == "gfx942" else (E4M3, E5M2)
    named = {"fp32": F32, "fp16": F16, "bf16": BF16, "fp8": e4m3, "bf8": e5m2}
    return named.get(config.data_type, e4m3), named[config.data_type[-4:]]


@dataclass
class Trial:
    """The data of one run, as BHSD floats that the config's type holds exactly."""

    config: FmhaKernelConfig
    problem: FmhaProblem
    seed: int = 0
    keywords: dict = field(default_factory=dict)

    def __post_init__(self):
        c, p = self.config, self.problem
        self.rng = np.random.default_rng(self.seed)
        self.dtype, self.out_dtype = types(c)
        self.q, self.k, self.v, self.do = map(self.draw, (p.q_shape(), p.k_shape(), p.v_shape(), p.o_shape()))
        data = {}
        if c.bias == "bias":
            data["bias"] = self.draw((p.nhead_q, p.seqlen_q, p.seqlen_k))
        if c.bias == "alibi":
            data["alibi"] = self.rng.uniform(0, 0.2, (p.batch, p.nhead_q)).astype(F32)
        if c.logits:
            data["softcap"] = 1.5
        if c.sink:
            data["sink_logits"] = self.rng.uniform(1, 4, p.nhead_q).astype(F32)
        if c.dropout:
            data |= {"dropout": 0.3, "seed": 7, "offset": 11}
        for name, x in zip("qkv", (self.q, self.k, self.v), strict=True):
            if c.qscale != "no":
                data[f"{name}_descale"] = self.rng.uniform(0.5, 1.5, self._descale_shape(name, x)).astype(F32)
        self.keywords = data | self.keywords

    def draw(self, shape):
        return self.rng.standard_normal(shape).astype(self.dtype).astype(F32)

    def _descale_shape(self, name, x):
        if self.config.qscale == "blockscale":
            return *x.shape[:2], -(-x.shape[2] // 128)
        if self.config.qscale == "kv_blockscale" and name != "q":
            return len(x) * -(-x.shape[2] // self.config.page_size), x.shape[1]
        return ()

    def real(self, name):
        x, descale = wide(getattr(self, name)), wide(self.keywords.get(f"{name}_descale", 1.0))
        if descale.ndim == 2:
            descale = descale.reshape(len(x), -1, x.shape[1]).swapaxes(1, 2)
        if descale.ndim:
            each = 128 if self.config.qscale == "blockscale" else self.config.page_size
            descale = descale.repeat(each, 2)[:, :, : x.shape[2], None]
        return x * descale

    def lengths(self, b):
        p = self.problem
        given = self.keywords.get("seqlens_q"), self.keywords.get("seqlens_k")
        return [full if x is None else x[b] for x, full in zip(given, (p.seqlen_q, p.seqlen_k), strict=True)]

    def sequence(self, b):
        """The definition of entry b, and its random bytes."""
        c, p, given, (rows, keys) = self.config, self.problem, self.keywords, self.lengths(b)
        shift = 0 if c.mask == "top_left" else keys - rows
        window = given.get("window_left", -1), given.get("window_right", -1)
        window = (-1, -1) if c.mask == "no" else (-1, 0) if window == (-1, -1) else window
        i, j = np.indices((rows, keys))
        slopes = np.broadcast_to(given.get("alibi", 0.0), (p.batch, p.nhead_q))[b]
        bias = np.broadcast_to(wide(given.get("bias", 0.0)), (*p.q_shape()[:3], p.seqlen_k))[b, :, :rows, :keys]
        heads = b * p.nhead_q + np.arange(p.nhead_q)
        drawn = np.stack(
            [random_bytes(given.get("seed", 1), given.get("offset", 0), int(h), rows, keys) for h in heads]
        )
        rate = given.get("dropout", 0.0)
        definition = Sequence(
            *(self.real(name)[b, :, :n] for name, n in zip("qkv", (rows, keys, keys), strict=True)),
            bias=bias,
            sink_logits=wide(given.get("sink_logits", np.full(p.nhead_q, -np.inf))),
            scale=given.get("scale", p.hdim_q**-0.5),
            softcap=given.get("softcap"),
            alibi=-slopes[:, None, None] * np.abs(i + shift - j),
            ripple=0.0,
            seen=band(rows, keys, shift, *window, given.get("sink_tokens", 0)),
            dropout=dropout_factors(drawn, rate),
        )
        return definition, drawn

    def expected(self):
        """O and LSE."""
        out, lse = np.zeros(self.problem.o_shape()), np.full(self.problem.o_shape()[:3], -np.inf)
        for b in range(self.problem.batch):
            s = self.sequence(b)[0]
            k, v = (x.repeat(len(s.q) // len(s.k), 0) for x in (s.k, s.v))
            scores = s.scale * s.q @ k.mT
            scores = (s.softcap * np.tanh(scores / s.softcap) if s.softcap else scores) + s.bias + s.alibi
            weights, lse[b, :, : s.q.shape[1]] = softmax(np.where(s.seen, scores, -np.inf), s.sink_logits)
            out[b, :, : s.q.shape[1]] = weights * s.dropout @ v
        return out, lse

    def run(self, runner):
        result = runner.run(self.q, self.k, self.v, self.problem, **self.keywords)
        self.check(result)
        return result

    def check(self, result):
        assert result.success, result.error
        out, lse = self.expected()
        assert result.output.dtype == (F16 if self.out_dtype == F16 else F32)
        assert_near(result.output, out, self.dtype, self.out_dtype)
        assert (result.lse is not None) == self.config.lse
        if self.config.lse:
            # On Hopper, fp8's products are summed with about 14 bits.
            np.testing.assert_allclose(result.lse, lse, atol=1e-2 if self.dtype.itemsize == 1 else 2e-4)
        self._check_bytes(result)

    def run_backward(self, runner):
        out, lse = self.expected()
        result = runner.run_bwd(self.q, self.k, self.v, out, lse, self.do, self.problem, **self.keywords)
        assert result.success, result.error
        p = self.problem
        wanted = {name: np.zeros(getattr(self, name).shape) for name in "qkv"}
        dbias, dsink = np.zeros((*p.q_shape()[:3], p.seqlen_k)), 0.0
        for b in range(p.batch):
            rows, keys = self.lengths(b)
            gradients = self.sequence(b)[0].gradients(wide(self.do[b, :, :rows]), 0.0)
            for name, whole in wanted.items():
                whole[b, :, : gradients[name].shape[1]] = gradients[name]
            dbias[b, :, :rows, :keys], dsink = gradients["bias"], dsink + gradients["sink_logits"]
        for got, expected in zip(result.output, wanted.values(), strict=True):
            assert_gradient(got, expected, self.dtype)
        assert (result.dbias is not None, result.dsink is not None) == (self.config.dbias, self.config.sink)
        if self.config.dbias:
            shape = self.keywords["bias"].shape
            summed = tuple(axis for axis, extent in enumerate((1, 1, 1, 1, *shape)[-4:]) if extent == 1)
            assert_gradient(result.dbias, dbias.sum(summed).reshape(shape), self.dtype)
        if self.config.sink:
            assert_gradient(result.dsink, dsink, self.dtype)
        self._check_bytes(result)
        return result

    def run_append(self, runner):
        """Appends to caches that hold 5 and 19 tokens."""
        c, p, starts = self.config, self.problem, [5, 19]
        caches = [self.draw((p.batch, p.nhead_k, 20 + p.seqlen_k, size)) for size in (p.hdim_q, p.hdim_v)]
        angles = self.rng.uniform(0, 6, (20 + max(p.seqlen_q, p.seqlen_k), p.hdim_q // 2))
        tables = {"cos": np.cos(angles).astype(self.dtype), "sin": np.sin(angles).astype(self.dtype)}
        given = {
            "k_cache": caches[0],
            "v_cache": caches[1],
            "seqlens_k": starts,
            **(tables if c.rope != "none" else {}),
        }
        result = runner.run(self.q, self.k, self.v, p, **given)
        assert result.success and result.tflops == 0, result.error

        def turned(x, positions):
            return x if c.rope == "none" else rope(x, *tables.values(), positions, c.rope == "inter")

        q, k_cache, v_cache = wide(self.q, *caches)
        for b, start in enumerate(starts):
            new = start + np.arange(p.seqlen_k)
            k_cache[b][:, new], v_cache[b][:, new] = turned(self.k[b], new), self.v[b]
            q[b] = turned(q[b], start + np.arange(p.seqlen_q) * (c.mask != "no"))
        assert_near(result.output, q, self.dtype)
        assert_near(result.k_cache, k_cache, self.dtype)
        assert np.array_equal(result.v_cache, v_cache)
        return result

    def run_any(self, runner):
        family = self.config.family
        return (self.run_backward if "bwd" in family else self.run_append if "append" in family else self.run)(runner)

    def _check_bytes(self, result):
        assert (result.randval is not None) == ("storerandval" in self.config.dropout_variant)
        for b in range(self.problem.batch if result.randval is not None else 0):
            (rows, keys), (definition, drawn) = self.lengths(b), self.sequence(b)
            assert (result.randval[b, :, :rows, :keys] == drawn)[:, definition.seen].all()


STORED = {"dropout": True, "dropout_variant": "dropout_wg16_storerandval"}
PREFILL = {"family": "batch_prefill", "mode": "group", "paged_kv": True}
BACKWARD = {"family": "bwd_dq_dk_dv", "pipeline": "qr", "tile_m0": 32, "tile_n0": 64}
# Every kernel family, and between them every feature and every type.
FAMILIES = {
    "fwd": {"mask": "bottom_right", "lse": True, "bias": "alibi"},
    "fwd-group": {"mode": "group", "data_type": "bf16", "bias": "bias", "lse": True, "pipeline": "qr", **STORED},
    "fwd-columns": {"vlayout": "c", "data_type": "fp32", "pipeline": "qs", "logits": True},
    "fwd-sinks": {"mask": "top_left", "sink": True, "hdim_q": 48, "mode": "group", "skip_min_seqlen_q": True},
    "fwd-fp8": {"data_type": "fp8", "qscale": "pertensor", "hdim_q": 64, "hdim_v": 64},
    "fwd-bf8": {"data_type": "bf8", "mask": "generic"},
    "fwd-blocks": {"data_type": "fp8fp32", "qscale": "blockscale", "mode": "group", "tile_n0": 48},
    "splitkv": {"family": "fwd_splitkv", "pipeline": "qr", "mask": "bottom_right", "lse": True},
    "splitkv-paged": {"family": "fwd_splitkv", "pipeline": "qr_nwarp_sshuffle", "paged_kv": True, "tile_m0": 16},
    "combine": {"family": "fwd_splitkv_combine", "pipeline": "splitkv_combine", "mode": "group", "lse": True},
    "pagedkv": {"family": "fwd_pagedkv", "pipeline": "qr_pagedkv", "paged_kv": True, "mask": "top_left"},
    "pagedkv-fp8": {"family": "fwd_pagedkv", "pipeline": "qr_pagedkv", "data_type": "fp8fp16", "tile_n0": 128},
    "prefill": {**PREFILL, "page_size": 16, "mask": "bottom_right", "logits": True, "lse": True},
    "prefill-tokens": {**PREFILL, "kv_memory_layout": "linear", "dropout": True},
    "prefill-fp8": {
        **PREFILL,
        "data_type": "fp8bf16",
        "qscale": "kv_blockscale",
        "page_size": 32,
        "kv_lookup_table": "vllm",
    },
    "appendkv": {"family": "fwd_appendkv", "pipeline": "appendkv", "rope": "inter", "mask": "top_left"},
    "appendkv-paged": {
        "family": "fwd_appendkv",
        "rope": "half",
        "paged_kv": True,
        "page_size": 16,
        "data_type": "bf16",
    },
    "bwd": {**BACKWARD, "mask": "top_left"},
    "bwd-group": {**BACKWARD, "mode": "group", "data_type": "bf16", "deterministic": True, "sink": True, **STORED},
    "bwd-bias": {**BACKWARD, "bias": "bias", "dbias": True},
    "dot_do_o": {"family": "bwd_dot_do_o", "pipeline": "qr", "data_type": "fp32"},
    "convert_dq": {"family": "bwd_convert_dq", "pipeline": "qr", "bias": "alibi", "logits": True},
}
