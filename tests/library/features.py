"""Each feature as a change to a scenario, and which of them go together."""

import itertools

import numpy as np

from support import BF16, F16, F32

from .reference import E4M3, E4M3FNUZ, E5M2
from .scenarios import Scenario

FEATURES = {
    "bf16": {"dtype": BF16},
    "f32": {"dtype": F32},
    "fp8": {"dtype": E4M3, "out_dtype": E4M3, "descales": "numbers"},
    "bf8": {"dtype": E5M2, "out_dtype": F16, "descales": "tensor"},
    "fp8 blocks": {"dtype": E4M3FNUZ, "out_dtype": BF16, "descales": "block"},
    "fp8 cache": {"kv_dtype": E4M3, "descales": "block"},
    "head descales": {"kv_dtype": E4M3, "descales": "head"},
    "sequence descales": {"dtype": E4M3, "out_dtype": BF16, "descales": "sequence"},
    "token descales": {"dtype": E4M3, "out_dtype": BF16, "descales": "token"},
    "int64": {"index": np.int64},
    "odd sizes": {"size": 59, "value_size": 24},
    "latent": {"size": 96, "value_size": 64, "latent": True},
    "decode": {"queries": (1, 3), "heads": 6},
    "bshd": {"tokens_first": True, "out_tokens_first": True},
    "v by columns": {"v_by_columns": True},
    "varlen": {"packed": True},
    "gaps": {"packed": True, "query_room": (80, 40), "key_room": (160, 100)},
    "skip": {"packed": True, "skip": 33},
    "cache rows": {"cache_batch_idx": True},
    "vllm": {"page": 128},
    "sglang": {"page": 3, "sglang": True},
    "vectorized": {"page": 16, "vectorized": True},
    "top left": {"mask": "top_left"},
    "bottom right": {"mask": "bottom_right"},
    "window": {"mask": "generic", "window": (20, 5)},
    "sink tokens": {"mask": "bottom_right", "window": (9, 0), "sink_tokens": 4},
    "sink logits": {"sink_logits": True},
    "softcap": {"softcap": 1.5},
    "bias": {"bias": 2},
    "alibi": {"alibi": 1},
    "dropout": {"dropout": 0.2},
    "score_fn": {"score_fn": True},
    "mask_fn": {"documents": True},
    "block mask": {"block": (32, 64)},
    "key indices": {"listed_keys": 70},
    "invariant": {"batch_invariant": True},
    "long and skewed": {"keys": (4500, 97)},
    "splits": {"options": {"num_splits": 3}},
}
BACKWARD_FEATURES = [
    *("bf16", "f32", "odd sizes", "decode", "bshd", "v by columns", "varlen", "gaps", "top left", "bottom right"),
    *("window", "sink tokens", "sink logits", "softcap", "bias", "alibi", "dropout", "score_fn", "mask_fn"),
    *("int64", "block mask"),
]


def combined(*names, **changes):
    """The scenario with these features, or None if they contradict each other."""
    fields = {}
    for name in names:
        for key, value in FEATURES[name].items():
            if fields.setdefault(key, value) != value:
                return None
    s = Scenario(**fields | changes)
    contradictions = [
        s.page and (s.v_by_columns or s.cache_batch_idx),
        s.packed and s.cache_batch_idx,
        s.latent and (s.vectorized or s.v_by_columns),
        s.vectorized and s.size % 16,
        s.key_room and max(s.keys) > max(s.key_room),
        s.listed_keys and (s.block or s.dropout or s.vectorized or (s.descales == "block" and not s.page)),
        (s.block or s.listed_keys) and s.sink_tokens,
        s.batch_invariant and (s.dropout or s.options),
        s.kv_dtype and s.dtype.itemsize == 1 and s.kv_dtype != s.dtype,
    ]
    return None if any(contradictions) else s


def pairs():
    return [pair for pair in itertools.combinations(FEATURES, 2) if combined(*pair)]
