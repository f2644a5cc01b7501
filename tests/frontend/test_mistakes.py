"""Each mistake gets one message, which names its cause and points at its line: the one marked `#!`."""

import pytest

import ckdsl
from ckdsl.frontend import load_text

HEAD = """\
fn twice(a):
    return 2 * a
kernel k[D = 8, tune BM = 4](x: f32[N], h: f16[N, D], n: i32, ids: i32[N], bias: f32[N] = None) -> (y: f32[N]):
    grid i in range(0, N, BM)
    t, m = x[i:i + BM], h[i:i + BM]
"""

BODIES = [
    ("z = 1 +", "expected an expression, not the end of the line"),
    ("if n > 0 #!\n    pass", "expected ':'"),
    ("z = (1 + 2 #!", "this '(' is never closed"),
    ("z = (1 + 2\nw = 3 #!", "the '(' on line 6 is still open"),
    ("z = 1)", "not ')'"),
    ("z = 1 $ 2", "unexpected character '$'"),
    ('assert n > 0, "oops', "this string is never closed"),
    ("z = 1\n    w = 2 #!", "unexpected indentation"),
    ("if n > 0:\nz = 1 #!", "expected an indented block"),
    ("if n > 0:\n    z = 1\n  w = 2 #!", "matches no enclosing block"),
    ("def f(a): #!\n    return a", "a helper is written 'fn"),
    ("else: #!\n    pass", "this 'else' follows no 'if'"),
    ("requre N > 0", "did you mean 'require'?"),
    ("z = 012", "not a valid number"),
    ("z = for", "'for' is a keyword"),
    ("z = sum(axis=0, t)", "without a keyword follows"),
    ("slot = print(t)", "'print' gives no value, so its result cannot be used"),
    ("y[print(t)] = 0.0", "'print' gives no value"),
    ("z = sum(t, print(t))", "'print' gives no value"),
    ("z = 1 if print(t) is None else 2", "'print' gives no value"),
    ("z = twice((1, print(t)))", "'print' gives no value"),
    ("push = lambda: print(t)\nz = push() #!", "'print' gives no value, so"),
    ("fn forgetful(a):\n    b = a\nz = t[forgetful(1)] #!", "'forgetful' gives no value"),
    ("fn early(a):\n    if a > 0:\n        return\n    return a\nz = early(n) #!", "'early' gives no value"),
    (
        "fn rare(a):\n    if a:\n        return 0\nz = rare(false)\ny[z] = 1.0 #!",
        "no value on the path that this call takes",
    ),
    ("z = exps(t)", "'exps' is not defined; did you mean 'exp'?"),
    ("z = t + m[:, 0]", "mixes tiles of f32 and f16; cast"),
    ("z = f32(m) + t", "cannot broadcast the shapes [4, 8] and [4]"),
    ("z = dot(m, m)", "f16[4, 8] and f16[4, 8]: 8 is not 4; transpose"),
    ("z = dot(f32(m), m.T)", "dot mixes f32[4, 8] and f16[8, 4]"),
    ("z = dot(i32(m), i32(m).T)", "dot takes floats"),
    ("z = dot(m[None], m.T)", "one or two axes"),
    ("z = dot(m, m.T, m[:, :4])", "accumulator of dot must be f32"),
    ("z = m * 1e9", "does not fit in f16"),
    ("z = arange(4) + 2 ** 31", "does not fit in i32"),
    ("z = t & t", "needs integers or bools"),
    ("z = (t > 0) + (t > 1)", "does not take bools"),
    ("z = ~t", "'~' needs integers or bools"),
    ("z = n << 32", "cannot be shifted by 32 bits"),
    ("z = n // 0", "division by zero"),
    ("z = 2 ** n", "exponent must be a constant"),
    ("z = where(t, 1, 0)", "must be bool"),
    ("z = max(t, t)", "use maximum(a, b)"),
    ("z = sum(m, 2)", "there is no axis 2 in a tile of 2 axes"),
    ("z = sum(m, dim=0)", "unexpected keyword argument 'dim'"),
    ("z = where(t > 0, t)", "where(condition, a, b): missing"),
    ("z = t.sum()", "write sum(x, ...)"),
    ("z = t.shap", "did you mean 'shape'?"),
    ("z = f32(t, t)", "a cast takes one argument"),
    ("z = zeros([n], f32)", "extent must be a constant integer, not a run-time i32 scalar"),
    ("z = zeros([N], f32)", "'N' is a run-time size; to build for each of its values, declare it"),
    ("z = x[:] * 2", "note: 'N' is a run-time size"),
    ("z = zeros([D / 2], f32)", "extent must be a constant integer, not the number 4.0"),
    ("z = zeros([4], 0)", "must be a type"),
    ("z = arange(N)", "arange needs a static extent"),
    ("z = reshape(m, [5, -1])", "cannot reshape f16[4, 8], of 32 elements"),
    ("z = concat([m, m.T], 0)", "differ only along axis 0"),
    ("z = transpose(m, [0, 0])", "each of the 2 axes once"),
    ("z = x + 1", "known only at run time"),
    ("z = x[0, 0]", "too many indices: the tensor 'x' has 1 axis, not 2"),
    ("z = x[N / 2]", "'//' an integer"),
    ("z = x[t > 0]", "a bool cannot be an index"),
    ("z = t[-1]", "negative indices do not wrap"),
    ("z = t[:-1]", "negative indices do not wrap"),
    ("z = x[0:8:n]", "step must be a constant integer"),
    ("z = x[0:8:0]", "step cannot be 0"),
    ("z = h[arange(3), arange(4)]", "index tiles must broadcast together"),
    ("z = sum(t[2:2])", "only concat takes an empty tile"),
    ("z = bias[0]", "test it first with 'is not None'"),
    ("z = load(t, fill=1)", "load needs a view"),
    ("z = t.shape[3]", "no item 3"),
    ("x[i] = 1", "'x' is an input"),
    ("y[i:i + BM] = m[:, 0]", "must be f32, but this is f16[4]; cast it"),
    ("y[i:i + 2] = t", "[4] does not fit this view of 'y', of shape [2]"),
    ("y[i:] = 0", "known only at run time"),
    ("y[i:i + BM] += t", "use atomic_add"),
    ("y = t", "would replace the output 'y'"),
    ("t[0] = 1", "only a tensor can be written"),
    ("atomic_add(h[0], m[0])", "'h' is an input"),
    ("t + 1 = 2", "can be assigned to"),
    ("t == 1", "does nothing"),
    ("a, b = t", "cannot unpack a tile f32[4] into 2"),
    ("if t > 0: #!\n    pass", "where(condition, a, b)"),
    ("if n > 0:\n    z = t\nw = z #!", "only one branch of the 'if' on line 6"),
    ("if n > 0:\n    t = m #!\nw = t", "'t' is a tile f16[4, 8] if the condition on line 6 holds"),
    ("z = t if n > 0 else m", "cannot choose between"),
    ("for j in range(n):\n    z = t\nw = z #!", "exists only inside the loop on line 6"),
    ("for j in range(n):\n    t = f16(t) #!", "enters the loop on line 6 as a tile f32[4], but the body"),
    ("for j in t: #!\n    pass", "a loop runs over range"),
    ("for j in range(0, 4, 0): #!\n    pass", "step of range cannot be 0"),
    ("return t", "a kernel returns no value"),
    ("grid j in range(N)", "a kernel has one 'grid'"),
    ("for j in range(n):\n    grid c in range(N) #!", "top level"),
    ("require ids[0] > 0", "computed on the host"),
    ("require i < N", "computed on the host"),
    ('require D % 16 == 0, "D is ragged"', "D is ragged (D = 8)"),
    ("if n > 0:\n    require N > 0 #!", "use 'assert'"),
    ("z = twice(t, t)", "twice(a) takes 1 argument, not 2"),
    ("z = twice()", "missing the argument 'a'"),
    ("z = twice(b=t)", "no parameter 'b'"),
    ("z = t(1)", "cannot be called"),
    ("fn f():\n    t += 1 #!\nf()", "cannot change 't'"),
    ("fn f():\n    for j in range(n):\n        return j #!\nf()", "cannot return from inside a loop"),
    ("fn f(a):\n    return a.T.nothing #!\nf(t)", "note: in 'f', called at test.ckd:8"),
    ("fn f(a: f16[M]):\n    return a\nf(t) #!", "must be f16[M], not a tile f32[4]"),
]

# What people bring from Python, numpy, Triton, C and web pages.
BODIES += [
    ("z = tl.exp(t)", "built-ins have no prefix"),
    ("z = program_id(0)", "the 'grid' line names"),
    ("store(y[i], 1)", "a store is an assignment"),
    ("z = load(x[i:i + 4], mask=t > 0)", "needs no mask"),
    ("z = sum(m, 1, keepdim=true)", "it is called 'keepdims'"),
    ("z = x.stride(0)", "the compiler applies their strides"),
    ("z = bm", "did you mean 'BM'?"),
    ("z = [a for a in (1, 2)]", "there are no comprehensions"),
    ("z = t; w = t", "a line of its own"),
    ("// why", "a comment begins with '#'"),
    ("z = n > 0 && n < 3", "write 'and' and 'or'"),
    ("z = n ? 1 : 2", "'a if condition else b'"),
    ("n++", "write '+= 1'"),
    ("z = 1.0f", "takes no suffix"),
    ("z = 1 \N{MINUS SIGN} 2", "U+2212 (minus sign)"),
    ("z = t\N{SUPERSCRIPT TWO}", "U+00B2 (superscript two)"),
    ("if n = 1: #!\n    pass", "a comparison is written '=='"),
    ("if n > 1:\n    pass\nelse if n > 0: #!\n    pass", "write 'elif'"),
    ("if n > 1:\n    pass\nelif n >: #!\n    pass", "expected an expression, not ':'"),
    ("print(x)", "so it is not a tile"),
]

SCHEDULES = [
    ("t in shared, stages=2", "follows a space"),
    ("waves = 2", "as in 'waves 2'"),
    ("num_warps 2", "write 'waves 4'"),
    ("tt in shared", "no variable 'tt'; did you mean 't'?"),
    ("x in shared", "place a tile that is loaded from that tensor"),
    ("t in lds", "'registers' or 'shared'"),
    ("t in shared, asinc", "did you mean 'async'?"),
    ("t in shared, stages 99", "from 1 to 8"),
    ("t in shared, stages 2, stages 3", "given twice"),
    ("t in shared, stages 2 over j", "no loop over 'j'"),
    ("D = 16", "only constants marked 'tune'"),
    ("BN = 16", "no constant 'BN'"),
    ("BM = N", "'N' is not defined"),
    ("wave 4", "did you mean 'waves'?"),
    ("producer 1", "'on' or 'off'"),
    ("on gfx943: #!\n    waves 4", "did you mean 'gfx942'?"),
]

FILES = [
    ("@triton.jit #!\ndef k(x):\n    pass", "a kernel 'kernel name(...):'"),
    ("```ckd #!\n" + HEAD + "```", "Markdown's fence"),
    ("kernel k(x: f32[N]) -> f32[N]: #!\n    pass", "outputs have names and stand in parentheses"),
    ("kernel k[BM: int = 3](): #!\n    pass", "a constant has a default and no type"),
    ("kernel k(BM: constexpr): #!\n    pass", "constants stand in brackets"),
    ("kernel k() { #!\n}", "there are no braces"),
    ("kernel k():\n    grid i in range(4): #!\n        pass", "'grid' takes no colon"),
    ("fn f(x) -> f32: #!\n    return x", "no declared type"),
    ("from masks import * #!", "each name spelled out"),
    (HEAD + "schedule fast: #!\n    waves 4", "a schedule names its kernel"),
    ("kernel k(x): #!\n    pass", "needs a type"),
    ("kernel k(x: f32[N], x: f32[N]): #!\n    pass", "'x' is named twice"),
    ("kernel k(x: f64[N]): #!\n    pass", "'f64' is not defined"),
    ("kernel k(inout s: f32): #!\n    pass", "only a tensor can be 'inout'"),
    ("kernel k() -> (s: f32): #!\n    pass", "an output is a tensor"),
    ("kernel k(x: f32[N] = 0): #!\n    pass", "only default is None"),
    ("kernel k(x: f32[-1]): #!\n    pass", "cannot be negative"),
    ("kernel k(n: i32[], x: f32[n]): #!\n    pass", "computed on the host"),
    ("kernel k(n: i64, x: f32[n]): #!\n    pass", "computed in i32, and this one uses i64"),
    ("kernel k(n: i32 = 0.5): #!\n    pass", "must fit in i32"),
    ("kernel k(n: i32) -> (y: f32[4] if n): #!\n    pass", "must be a constant"),
    ("kernel k[D](x: f32[D]): #!\n    pass", "'D' has no default"),
    ("kernel k(n: i32[]):\n    grid i in range(n) #!", "computed on the host"),
    ("kernel k(b: f32[M] = None):\n    z = M #!", "a size of 'b', which was not passed"),
    ("kernal k(): #!\n    pass", "did you mean 'kernel'?"),
    ("import numpy #!", "from file import name"),
    ("from nowhere import f #!", "there is no nowhere.ckd"),
    ("fn f():\n    pass\nfn f(): #!\n    pass", "already defined"),
    (HEAD + "schedule default for q: #!\n    waves 4", "no kernel or fn 'q'"),
    (HEAD + "schedule default for k extends base: #!\n    waves 4", "no schedule 'base' to extend"),
    (HEAD + "schedule default for k extends a: #!\n    pass\nschedule a for k extends default:\n    pass", "itself"),
    (HEAD + "schedule a for k:\n    pass\nschedule a for k: #!\n    pass", "already has a schedule 'a'"),
]


def indented(text):
    text = text if "#!" in text else f"{text} #!"
    return "".join(f"    {line}\n" for line in text.splitlines())


def failure(text):
    with pytest.raises(ckdsl.CompileError) as caught:
        module = load_text(text, "test.ckd")
        module.specialize("k", schedule=module.schedule("k", None, "gfx942"))
    return caught.value


CASES = [
    *((HEAD + indented(body), cause) for body, cause in BODIES),
    *((HEAD + "schedule default for k:\n" + indented(body), cause) for body, cause in SCHEDULES),
    *FILES,
]


@pytest.mark.parametrize(("text", "cause"), CASES, ids=[cause for _, cause in CASES])
def test_mistake(text, cause):
    error = failure(text)
    (line,) = (number for number, content in enumerate(text.splitlines(), 1) if "#!" in content)
    assert cause in str(error)
    assert str(error).startswith(f"test.ckd:{line}:")


def test_the_caret_marks_the_expression():
    assert str(failure(HEAD + "    z = 1 + dot(m, m) * 2")).splitlines()[1:] == [
        " 6 |     z = 1 + dot(m, m) * 2",
        "   |             ^^^^^^^^^",
    ]


@pytest.mark.parametrize(
    ("line", "shown", "lead"),
    [
        ("\t长度 = 1 + oops", "    长度 = 1 + oops", 15),
        ("\tz = oops  # \x1b[2J", "    z = oops  # \ufffd[2J", 8),
        ("\tz = " + " " * 9000 + "oops" + " " * 9000 + "+ 1", f"...{'':80}oops{'':76}...", 83),
    ],
    ids=["wide characters", "control characters", "a long line"],
)
def test_the_excerpt_is_fit_for_a_terminal(line, shown, lead):
    assert str(failure(f"kernel k():\n{line}")).splitlines()[1:] == [f" 2 | {shown}", f"   | {'':{lead}}^^^^"]
