"""The problems in Triton, as a careful user writes them. Lengths are whole tiles, so they pay for no tail mask."""
# mypy: ignore-errors

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _softmax_step(acc, peak, total, scores, v, factor):
    highest = tl.max(scores, 1) * factor
    if v.dtype.is_fp8():
        highest -= 7  # so that the weights use fp8's range
    next_peak = tl.maximum(peak, highest)
    weights = tl.exp2(scores * factor - next_peak[:, None])
    decay = tl.exp2(peak - next_peak)
    return tl.dot(weights.to(v.dtype), v, acc * decay[:, None]), next_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _slots(table_ptr, start, PAGE: tl.constexpr, BN: tl.constexpr):
    """Where BN tokens lie in a pool."""
    keys = tl.arange(0, BN)
    if PAGE % BN == 0:
        slots = tl.load(table_ptr + start // PAGE) * PAGE + start % PAGE + keys
    else:
        slots = tl.load(table_ptr + start // PAGE + keys // PAGE) * PAGE + keys % PAGE
    return slots


@triton.jit
def _walk(
    acc, peak, total, q, k_ptr, v_ptr, bias_ptr, table_ptr, rows, length, lo, hi, scale, D: tl.constexpr,
    HEADS: tl.constexpr, BIAS: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    keys, channels = tl.arange(0, BN), tl.arange(0, D)[None, :]
    for start in range(lo, hi, BN):
        if PAGE == 0:
            first, places = start * D, keys[:, None] * D + channels
        else:
            first, places = 0, _slots(table_ptr, start, PAGE, BN)[:, None] * (HEADS * D) + channels
        scores, factor = tl.dot(q, tl.trans(tl.load(k_ptr + first + places))), scale * LOG2_E
        if BIAS:
            bias = tl.load(bias_ptr + start + (rows[:, None] * length + keys[None, :]))
            scores, factor = scores * scale + bias.to(tl.float32), LOG2_E
        if MASKED:
            scores = tl.where(start + keys[None, :] <= rows[:, None], scores, -float("inf"))
        acc, peak, total = _softmax_step(acc, peak, total, scores, tl.load(v_ptr + first + places), factor)
    return acc, peak, total


@triton.jit
def forward(
    q_ptr, k_ptr, v_ptr, bias_ptr, table_ptr, o_ptr, length, scale, v_descale, D: tl.constexpr, GROUP: tl.constexpr,
    HEADS: tl.constexpr, CAUSAL: tl.constexpr, BIAS: tl.constexpr, PAGE: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    """HEADS counts those of a pool. A PAGE of 0 means no pages."""
    first, head = tl.program_id(0) * BM, tl.program_id(1)
    rows = first + tl.arange(0, BM)
    places = head * length * D + rows[:, None] * D + tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + places)
    acc, peak, total = (
        tl.zeros([BM, D], tl.float32),
        tl.full([BM], -float("inf"), tl.float32),
        tl.zeros([BM], tl.float32),
    )
    kv_head = head // GROUP * (length * D if PAGE == 0 else D)
    given = (q, k_ptr + kv_head, v_ptr + kv_head, bias_ptr + head * length * length, table_ptr, rows, length)
    end = first if CAUSAL else length
    acc, peak, total = _walk(acc, peak, total, *given, 0, end, scale, D, HEADS, BIAS, PAGE, BN, False)
    if CAUSAL:
        acc, peak, total = _walk(acc, peak, total, *given, end, end + BM, scale, D, HEADS, BIAS, PAGE, BN, True)
    tl.store(o_ptr + places, (acc * (v_descale / total)[:, None]).to(o_ptr.dtype.element_ty))


@triton.jit
def _walk_rows(
    dk, dv, k, v, q_ptr, do_ptr, lse_ptr, delta_ptr, dq_ptr, head, keys, scale, lo, hi,
    D: tl.constexpr, BM: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    for start in range(lo, hi, BM):
        rows = head + start + tl.arange(0, BM)
        places = rows[:, None] * D + tl.arange(0, D)[None, :]
        q, do = tl.load(q_ptr + places), tl.load(do_ptr + places)
        p = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - (tl.load(lse_ptr + rows) * LOG2_E)[None, :])
        if MASKED:
            p = tl.where(keys[:, None] <= start + tl.arange(0, BM)[None, :], p, 0.0)
        ds = (p * (tl.dot(v, tl.trans(do)) - tl.load(delta_ptr + rows)[None, :])).to(q.dtype)
        dv, dk = tl.dot(p.to(q.dtype), do, dv), tl.dot(ds, q, dk)
        tl.atomic_add(dq_ptr + places, tl.dot(tl.trans(ds), k) * scale, sem="relaxed")
    return dk, dv


@triton.jit
def backward(
    q_ptr, k_ptr, v_ptr, do_ptr, lse_ptr, delta_ptr, dq_ptr, dk_ptr, dv_ptr, length, scale,
    D: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of keys for one query head, and adds its part of dQ atomically, as CK and ckdsl do."""
    first, head, kv_head = tl.program_id(0) * BN, tl.program_id(1) * length, tl.program_id(1) // GROUP * length
    keys = first + tl.arange(0, BN)
    own = keys[:, None] * D + tl.arange(0, D)[None, :]
    k, v = tl.load(k_ptr + kv_head * D + own), tl.load(v_ptr + kv_head * D + own)
    dk, dv = tl.zeros([BN, D], tl.float32), tl.zeros([BN, D], tl.float32)
    given = (k, v, q_ptr, do_ptr, lse_ptr, delta_ptr, dq_ptr, head, keys, scale)
    if CAUSAL:
        dk, dv = _walk_rows(dk, dv, *given, first, first + BN, D, BM, True)
    dk, dv = _walk_rows(dk, dv, *given, first + BN if CAUSAL else 0, length, D, BM, False)
    tl.store(dk_ptr + head * D + own, (dk * scale).to(k.dtype))
    tl.store(dv_ptr + head * D + own, dv.to(k.dtype))


@triton.jit
def decode(
    q_ptr, k_ptr, v_ptr, table_ptr, rows_ptr, lse_ptr, length, scale,
    D: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """The heads of a group are the rows of one tile. A PAGE of 0 means no pages."""
    split, head, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    share, channels, keys = length // tl.num_programs(0), tl.arange(0, D)[None, :], tl.arange(0, BN)
    rows, live = (b * HEADS + head) * GROUP + tl.arange(0, 16), tl.arange(0, 16) < GROUP
    q = tl.load(q_ptr + rows[:, None] * D + channels, mask=live[:, None], other=0.0)
    acc, peak, total = (
        tl.zeros([16, D], tl.float32),
        tl.full([16], -float("inf"), tl.float32),
        tl.zeros([16], tl.float32),
    )
    for start in range(split * share, (split + 1) * share, BN):
        if PAGE == 0:
            slots = (b * HEADS + head) * length + start + keys
        else:
            slots = _slots(table_ptr, b * length + start, PAGE, BN) * HEADS + head
        places = slots[:, None] * D + channels
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + places)))
        acc, peak, total = _softmax_step(acc, peak, total, scores, tl.load(v_ptr + places), scale * LOG2_E)
    rows += split * tl.num_programs(2) * HEADS * GROUP
    tl.store(rows_ptr + rows[:, None] * D + channels, acc * (1.0 / total)[:, None], mask=live[:, None])
    tl.store(lse_ptr + rows, (peak + tl.log2(total)) * (1.0 / LOG2_E), mask=live)


@triton.jit
def gemm(a_ptr, b_ptr, c_ptr, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    a_places = rows[:, None] * k + tl.arange(0, BK)[None, :]
    b_places = columns[None, :] * k + tl.arange(0, BK)[:, None]
    acc = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        acc = tl.dot(tl.load(a_ptr + start + a_places), tl.load(b_ptr + start + b_places), acc)
    tl.store(c_ptr + rows[:, None] * n + columns[None, :], acc.to(c_ptr.dtype.element_ty))
