"""A mistaken call to attention is refused, in the caller's own terms."""

import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, normal

from .reference import E4M3, E4M3FNUZ
from .scenarios import functions, integers

Q, K = normal(0, F16, (2, 4, 5, 16), (2, 2, 7, 16))
PACKED, POOL = normal(1, F16, (9, 2, 16), (6, 4, 2, 16))
STARTS, TABLE = integers([0, 4, 9]), integers([[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.ones((2, 5, 5, 16), F16)}, "multiple of KV heads, but there are 5 and 2"),
        ({"q": Q[0]}, r"'q' must have the axes \[B, H, Sq, D\]"),
        ({"q": Q.tolist()}, "'q': expected a numpy array"),
        ({"q": Q.astype(np.float64)}, "'q' must be f32 or f16"),
        ({"k": K[..., :8]}, "D is 16 from 'q'"),
        ({"v": K[:, :, :6]}, "Sk is 7 from 'k'"),
        ({"v": K.astype(BF16)}, "'v' must be f16, not bf16"),
        ({"q": Q.astype(E4M3), "k": K.astype(E4M3FNUZ), "v": K.astype(E4M3FNUZ)}, "'q' is e4m3 and 'k' is e4m3fnuz"),
        ({"softcapp": 1}, "no option 'softcapp'; did you mean 'softcap'"),
        ({"mask": "casual"}, "did you mean 'causal'"),
        ({"mask": "t:1"}, "cannot read the mask"),
        ({"mask": "t:1,2", "window": (1, 2)}, "window of its own"),
        ({"mask": np.ones((5, 7), bool)}, "there is no mask"),
        ({"mask": "no", "window": (1, 2)}, "a window needs the mask"),
        ({"window": 3}, "'window' must be a pair"),
        ({"window": (1.5, 0)}, "'window' must be an integer"),
        ({"sink_tokens": -1}, "'sink_tokens' must be an integer from 0"),
        ({"scale": np.nan}, "'scale' must be a number that is finite"),
        ({"softcap": -1}, "'softcap' must be positive"),
        ({"bias": np.ones((5, 6), F16)}, r"does not broadcast to \(2, 4, 5, 7\)"),
        ({"alibi": np.ones(3, F32)}, r"does not broadcast to \(2, 4\)"),
        ({"sink_logits": np.ones(2, F32)}, "H is 4 from 'q'"),
        ({"dropout": 1.0}, "from 0 to below 1"),
        ({"dropout": 0.1, "seed": -1}, "'seed' must be an integer"),
        ({"dropout": 0.1}, "dropout needs a 'seed'"),
        ({"store_randval": True}, "dropout needs a 'seed'"),
        ({"dropout": 0.1, "seed": 1, "pack_heads": True}, "does not go with dropout"),
        ({"dropout": 0.1, "seed": 1, "tile": (48, 64)}, "dropout needs a tile"),
        ({"k_descale": np.ones((2, 2, 2), F32)}, r"one for each 128 tokens of each head, \(2, 2, 1\)"),
        ({"block_starts_q": STARTS}, "only for packed sequences"),
        ({"mask_fn": lambda b, h, i, j: i > j}, r"must be a fn\(b, h, i, j\) written in \.ckd"),
        ({"mask_fn": functions()["same_document"]}, r"bind\(table=\.\.\.\)"),
        ({"seqlens_k": integers([1])}, "B = 2 lengths"),
        ({"seqlens_k": np.array([1.0, 2.0], F32)}, "'seqlens_k' must be i32 or i64, not f32"),
        ({"k_descale": np.ones(4, F32)}, r"one for each head is \[2\], or \[2, 2\]"),
        ({"v_descale": np.ones((2, 2, 3, 1), F32)}, "its tensor's shape, with a last axis of 1"),
        ({"seqlens_k": integers([1, 8])}, "more than its sequence has room for"),
        ({"cache_batch_idx": integers([0, 2])}, "a row that the cache does not have"),
        ({"skip_min_seqlen_q": 1}, "for packed sequences"),
        ({"out": Q}, "shares memory with 'q'"),
        ({"out": np.empty((2, 4, 5, 8), F16)}, "Dv is 16 from 'v'"),
        ({"out": np.empty_like(Q), "out_dtype": "f32"}, "'out' must be f32, not f16"),
        ({"return_lse": "yes"}, "True or False"),
        ({"num_splits": 129}, "from 0 to 128"),
        ({"num_splits": 2, "workspace": np.empty(64, np.uint8)}, "has 64 bytes, and 2 splits need 6400"),
        ({"workspace": np.empty(64, F32)[::2]}, "must be contiguous"),
        ({"tile": (64, 20)}, "multiples of 16"),
        ({"pipeline": "qr_asinc"}, "did you mean 'qr_async'"),
        ({"pipeline": "pagedkv"}, "attention_paged; these fit: qr, "),
        ({"pipeline": "appendkv"}, "append_kv runs it"),
    ],
)
def test_batches(changes, message):
    with pytest.raises(ckdsl.Error, match=message):
        ckdsl.attention(**{"q": Q, "k": K, "v": K} | changes, arch="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_k": STARTS[:2]}, r"B \+ 1|B\+1 is 3"),
        ({"cu_seqlens_q": integers([0, 4, 10])}, "stay within the tokens"),
        ({"cu_seqlens_q": integers([0, 5, 4])}, "must not fall"),
        ({"cu_seqlens_k": integers([0, 5, 4])}, "must rise"),
        ({"bias": np.ones((9, 4), F16)}, "fewer columns"),
        ({"q_descale": np.ones((4, 3), F32)}, "'block_starts_q' must give"),
    ],
)
def test_packed_sequences(changes, message):
    arguments = {"cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS} | changes
    with pytest.raises(ckdsl.Error, match=message):
        ckdsl.attention_varlen(PACKED, PACKED, PACKED, **arguments, arch="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlens_k": integers([3, 9])}, "more than its pages hold"),
        ({"seqlens_k": None}, "the lengths come either from"),
        ({"block_table": TABLE + 4}, "a page that the pool does not have"),
        ({"block_table": TABLE[:1]}, "B is 2 from 'q'"),
        ({"block_table": TABLE.ravel()}, "needs 'kv_indptr'"),
        ({"v_pool": POOL[:, :2]}, "page is 4 from 'k_pool'"),
        ({"k_pool": POOL[:, :0], "v_pool": POOL[:, :0]}, "at least one token"),
        ({"k_pool": np.ones((6, 2, 4, 8, 4), F16), "v_pool": np.ones((6, 2, 2, 16, 4), F16)}, "with x = 8"),
        ({"k_descale": np.ones((5, 2), F32)}, "pages is 6 from 'k_pool'"),
    ],
)
def test_pages(changes, message):
    arguments = {"k_pool": POOL, "v_pool": POOL, "block_table": TABLE, "seqlens_k": integers([3, 8])} | changes
    with pytest.raises(ckdsl.Error, match=message):
        ckdsl.attention_paged(Q, **arguments, arch="cpu")
