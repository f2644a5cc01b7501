"""For each rule of the canonicalizer, an expression that needs it.

`x` and `y` are tiles of floats, `i` and `j` a column and a row of positions, and `n` is an integer.
"""

HEAD = "c, d = j <= i, x > y"
EXAMPLES = {
    "~~a": "where(~~d, x, y)",
    "~(a < b)": "where(~(i < j), x, 0.5)",
    "~(a <= b)": "where(~c, x, 0.5)",
    "~(a == b)": "where(~(x == y), x, 0.5)",
    "~(a != b)": "where(~(x != y), x, 0.5)",
    "~(a & b)": "where(~(c & d), x, 0.5)",
    "~(a | b)": "where(~(c | d), x, 0.5)",
    "a < minimum(b, c)": "where(j < minimum(i, 9), x, y)",
    "a <= minimum(b, c)": "where(j <= minimum(9, i), x, y)",
    "maximum(b, c) < a": "where(j > maximum(i, 9), x, y)",
    "maximum(b, c) <= a": "where(j >= maximum(i - 3, n), x, y)",
    "abs(a) < b": "where(abs(i - j) < 4, x, y)",
    "abs(a) <= b": "where(abs(i - j) <= n, x, y)",
    "where(c, S, x)": "where(d, -2.0, x)",
    "where(~c, x, y)": "where(~d, x, y)",
    "where(c, where(d, x, S), S)": "where(c, where(d, x, -1.0), -1.0)",
    "where(c, x, where(d, x, S))": "where(c, x, where(d, x, -1.0))",
    "cast(c)": "x + f32(c)",
    "f(where(c, K1, K2))": "exp(x + log(where(c, 1.0, 0.0)))",
    "f(where(c, K1, K2), K)": "x + where(d, 3.0, 1.0) * 0.25",
    "f(K, where(c, K1, K2))": "x + (1.0 - where(d, 3.0, 1.0))",
    "where(c, 1, 0)": "where(where(d, 2, 5) == 2, x, y)",
    "where(c, 0, 1)": "where(i32(d) == 0, x, y)",
    "where(c, 0.0, K) + where(d, 0.0, K)": "exp(x + (where(c, 0.0, -inf) + where(d, 0.0, -inf)))",
    "x - where(c, K1, K2)": "x - where(c, 0.0, 2.0)",
    "x + where(c, K, 0)": "exp(x + where(c, -inf, 0.0))",
    "x + where(c, 0.0, K)": "exp(where(j < n, 0.0, -3.0) + x)",
    "x * where(c, K, 1)": "x * where(c, 0.0, 1.0)",
    "x + where(c, -0.0, K) + where(d, -0.0, K)": "exp(x + where(c, 0.0, -inf) + where(j < 9, 0.0, -inf))",
    "x + 0": "exp((0.0 + x) * 0.5)",
    "x + -y": "-y + x",
    "x / K": "x / -4.0",
    "a * K1 // K2": "x + f32(i * 12 // 4 % 5) * 0.25",
}


def write_rules(draft):
    """A sum of some of them. They compare floats, so those come straight from memory."""
    shape = draft.pick(8, 32), draft.pick(16, 40)
    x, y = (f"{draft.tensor('x', draft.values(shape, 'f32'), 'f32')}[0:{shape[0]}, 0:{shape[1]}]" for _ in "xy")
    with draft.block("fn spelled(x, y, i, j, n)"):
        draft.emit(HEAD)
        draft.emit(f"return {' + '.join(f'tanh({text})' for text in draft.random.sample(list(EXAMPLES.values()), 6))}")
    positions = f"arange({shape[0]})[:, None] + kind, arange({shape[1]})[None, :], kind * 3"
    draft.store(draft.bind("t", f"spelled({x}, {y}, {positions})"), shape)
