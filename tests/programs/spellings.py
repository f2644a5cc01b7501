"""Ways in which attention kernels spell one softmax. Each gives `p`, `decay` and `next_peak` from the raw dots `x`."""

import ckdsl

KERNEL = """
fn finite(x):
    return where(x == -inf, 0.0, x)

kernel attention[T = f16, D = 128, tune BM = 128, tune BN = 64](
    q: T[B, H, Sq, D], k: T[B, H, Sk, D], v: T[B, H, Sk, D], scale: f32, root: f32,
) -> (o: T[B, H, Sq, D]):
    grid i in range(0, Sq, BM), h in range(H), b in range(B)
    LOG2E = 1.4426950408889634
    rows = (i + arange(BM))[:, None]
    qt = q[b, h, i:i + BM, :]
    peak, total, acc = full([BM], -inf, f32), zeros([BM], f32), zeros([BM, D], f32)
    for j in range(0, minimum(Sk, i + BM), BN):
        kt, vt = k[b, h, j:j + BN, :], v[b, h, j:j + BN, :]
        cols = (j + arange(BN))[None, :]
        seen = (cols < Sk) & (cols <= rows)
        x = dot(qt, kt.T)
        SOFTMAX
        total = total * decay + sum(p, 1)
        acc = acc * decay[:, None] + dot(T(p), vt)
        peak = next_peak
    o[b, h, i:i + BM, :] = T(acc / total[:, None])
"""


def softmax(scores, exp="exp"):
    return f"""{scores}
        next_peak = maximum(peak, max(s, 1))
        p, decay = {exp}(s - finite(next_peak)[:, None]), {exp}(peak - finite(next_peak))"""


SPELLINGS = {
    "plain": softmax("s = where(seen, x * scale, -inf)"),
    "negated": softmax("s = where(~seen, -inf, x * scale)"),
    "hidden": softmax("s = where((cols > rows) | (cols >= Sk), -inf, scale * x)"),
    "nested": softmax("s = where(cols < Sk, where(rows - cols >= 0, x * scale, -inf), -inf)"),
    "additive": softmax("s = x * scale + where(seen, 0.0, -inf)"),
    "subtracted": softmax("s = x * scale - where(~seen, inf, 0.0)"),
    "transposed": softmax("s = where((cols.T < Sk) & (cols.T <= rows.T), x.T * scale, -inf).T"),
    "transposed mask": softmax("s = where(((cols.T < Sk) & (cols.T <= rows.T)).T, x * scale, -inf)"),
    "finite fill": softmax("s = where(seen, x * scale, -1e30)"),
    "divided": softmax("s = where(seen, x / root, -inf)"),
    "mask first": softmax("s = where(seen, x, -inf) * scale"),
    "exp2": softmax("s = where(seen, x * (scale * LOG2E), -inf)", "exp2"),
    # After public kernels.
    "masked_fill": softmax("s = where(i32(seen) == 0, -1e9, x / root)"),
    "BERT": softmax("s = x * scale + (1.0 - f32(seen)) * -10000.0"),
    "Triton tutorial": softmax("s = x * (scale * LOG2E) + where(seen, 0.0, -1e6)", "exp2"),
    "vLLM": softmax("s = where(seen, zeros([BM, BN], f32) + scale * x, -inf)"),
    "FlexAttention": softmax("s = where(seen, x * scale, -inf) * LOG2E", "exp2"),
    "FlashAttention in Triton": """s = x + where(cols < Sk, 0.0, -inf) + where(rows >= cols, 0.0, -inf)
        next_peak = maximum(peak, max(s, 1) * scale)
        p, decay = exp(s * scale - next_peak[:, None]), exp(peak - next_peak)""",
    "FlashAttention-2": """s = where(cols >= minimum(Sk, rows + 1), -inf, x)
        next_peak, c = maximum(peak, max(s, 1)), scale * LOG2E
        p, decay = exp2(s * c - (finite(next_peak) * c)[:, None]), exp2((peak - finite(next_peak)) * c)""",
    "scaled difference": """s = where(seen, x, -inf)
        next_peak = maximum(peak, max(s, 1))
        p, decay = exp((s - finite(next_peak)[:, None]) * scale), exp((peak - finite(next_peak)) * scale)""",
    "difference to base 2": """s = where(seen, x * scale, -inf)
        next_peak = maximum(peak, max(s, 1))
        p, decay = exp2((s - finite(next_peak)[:, None]) * LOG2E), exp2((peak - finite(next_peak)) * LOG2E)""",
}


def attention(name):
    return ckdsl.loads(KERNEL.replace("SOFTMAX", SPELLINGS[name]))["attention"]
