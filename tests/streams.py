"""Random kernels of the form that Hopper's schedules are made for: many programs of uneven length, each of which
streams tiles through two or three dots. Their views are narrowed or paged, with NaN wherever a view does not reach."""

import random

import numpy as np

import ckdsl
from support import BF16, F16, F32, assert_close, poisoned, wide

TYPES = {"f16": F16, "bf16": BF16, "f32": F32}
TOKENS, MOST_ITERATIONS = 1024, 6

SOURCE = """
kernel stream(
    x: {T}[C, {M}, {K}], keys: {T}[P, {PAGE}, {K}], values: {T}[P, {PAGE}, {N}], table: i32[_T], programs: i32[C, 6],
    inout y: {OUT}[C, {M}, {N}], inout sums: f32[_S, {K}],
):
    grid c in range(C)
    lo, hi, first = programs[c, 0], programs[c, 1], programs[c, 2]
    iterations, top, bottom = programs[c, 3], programs[c, 4], programs[c, 5]
    if {RETURNS} and iterations == 4:
        return
    xt = x[c]
    acc, total = zeros([{M}, {N}]), zeros([{M}])
    for j in range(0, iterations * {BN}, {BN}):
        if {PAGED}:
            tokens = first // {BN} * {BN} + j + arange({BN})
            page, slot = where(tokens < hi, load(table[tokens // {PAGE}], fill=-1), -1), tokens % {PAGE}
            kt, vt = keys[page, slot], values[page, slot]
        else:
            kt, vt = keys[0, lo:hi][first + j:first + j + {BN}], values[0, lo:hi][first + j:first + j + {BN}]
        s = tanh(dot(xt, kt.T) * {SCALE})
        total = total * 0.75 + sum(s, 1)
        acc = acc * 0.75 + dot({T}(s), vt)
        if {ADDS}:
            atomic_add(sums[j:j + {BN}], dot({T}(s).T, xt))
    y[c, top:bottom][-top:{M} - top] = {OUT}(acc + total[:, None])

schedule default for stream:
    {SCHEDULE}
"""


class Stream:
    def __init__(self, seed):
        self.seed, pick = seed, random.Random(seed).choice
        self.form = form = {
            "T": pick(["f16", "bf16"]),
            "M": pick([16, 64, 128, 128, 128, 192]),
            "BN": pick([32, 48, 64, 64, 128]),
            "K": pick([32, 64, 64, 80, 128]),
            "N": pick([16, 48, 64, 128, 128]),
            "PAGED": pick([False, False, True]),
            "RETURNS": pick([False, True]),
            "ADDS": pick([False, False, True]),
        }
        form["OUT"], form["PAGE"] = pick([form["T"], "f32"]), pick([4, 8, 16, 64]) if form["PAGED"] else TOKENS
        form["SCALE"] = pick([0.05, 1.0]) * form["K"] ** -0.5
        lines = [
            f"order {pick(['plain', 'ascending', 'descending'])}",
            pick(["pass", "pass", "pass", "persistent off", "overlap off", "overlap on", "producer off"]),
            pick(["pass", "pass", "kt, vt in shared, async, stages 2", "xt in registers", "xt in shared, async"]),
        ]
        if form["M"] == 128 and pick([False, True]):
            lines.append("on sm_90:\n        waves 8\n        groups 2")
        form["SCHEDULE"] = "\n    ".join(line for line in lines if line != "pass")
        spelled = {name: str(value).lower() if isinstance(value, bool) else value for name, value in form.items()}
        self.source = SOURCE.format(**spelled)
        self.kernel = ckdsl.loads(self.source)["stream"]

    def check(self, arch, count):
        form, rng = self.form, np.random.default_rng(self.seed)
        dtype, rows, page = TYPES[form["T"]], form["M"], form["PAGE"]
        x, keys, values = (
            rng.standard_normal(shape, np.float32).astype(dtype)
            for shape in ((count, rows, form["K"]), (TOKENS, form["K"]), (TOKENS, form["N"]))
        )
        keys[:20] = values[:20] = keys[700:] = values[700:] = np.nan
        is_cut = rng.random((2, count)) < 0.3
        programs = np.stack(
            [
                rng.choice([20, 64, 101], count),
                rng.choice([0, 130, 512, 700], count),
                rng.integers(*(128, 300) if form["PAGED"] else (-40, 80), count),
                rng.integers(0, MOST_ITERATIONS, count),
                is_cut[0] * rng.integers(0, 9, count),
                rows - is_cut[1] * rng.integers(0, rows, count),
            ],
            1,
        ).astype(np.int32)
        table = rng.permutation(TOKENS // page).astype(np.int32)
        pools = [each.reshape(len(table), page, -1)[np.argsort(table)] for each in (keys, values)]
        y = poisoned((count, rows, form["N"]), TYPES[form["OUT"]])
        sums = np.zeros((MOST_ITERATIONS * form["BN"] - 70, form["K"]), np.float32)
        self.kernel(x, *pools, table, programs, y, sums, arch=arch)

        expected, expected_sums = self.reference(*wide(x, keys, values), programs)
        assert np.array_equal(np.isnan(wide(y)), np.isnan(expected)), self.source
        assert_close(np.nan_to_num(wide(y)), np.nan_to_num(expected), dtype)
        assert_close(sums, expected_sums[: len(sums)], dtype)

    def reference(self, x, keys, values, programs):
        form, step = self.form, self.form["BN"]
        y, sums = np.full((*x.shape[:2], form["N"]), np.nan), np.zeros((MOST_ITERATIONS * step, form["K"]))
        for c, (lo, hi, first, iterations, top, bottom) in enumerate(programs):
            if form["RETURNS"] and iterations == 4:
                continue
            lo, start = (0, first // step * step) if form["PAGED"] else (lo, lo + first)
            acc = np.zeros(y.shape[1:])
            for j in range(0, iterations * step, step):
                tokens = start + j + np.arange(step)
                seen = ((lo <= tokens) & (tokens < hi))[:, None]
                kt, vt = (np.where(seen, each.take(tokens, 0, mode="clip"), 0) for each in (keys, values))
                s = np.tanh(x[c] @ kt.T * form["SCALE"])
                acc = acc * 0.75 + s @ vt + s.sum(1, keepdims=True)
                sums[j : j + step] += s.T @ x[c] * form["ADDS"]
            y[c, top:bottom] = acc[top:bottom]
        return y, sums
