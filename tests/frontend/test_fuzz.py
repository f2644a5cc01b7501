"""Any text is either accepted, or refused with a place and a cause. None crashes the parser or the checker."""

import inspect
import itertools
import random
import re
import shlex
import time

import pytest

import ckdsl
from ckdsl.frontend import load_text, parser
from ckdsl.frontend.builtins import BUILTINS
from ckdsl.frontend.lint import lint
from ckdsl.frontend.objects import Builtin
from support import ROOT

FOLDER = ROOT / "tests" / "kernels"
FILES = [*FOLDER.glob("*.ckd"), *(ROOT / "examples").glob("*.ckd"), ROOT / "kernels/gemm.ckd"]
TEXTS = [path.read_text() for path in sorted(FILES)]
SPARES = shlex.split("0 -1 1.5 1e99 None true inf ... f16 bool i64 u8 () [] : :: , * ** // @ not in is if else .T")
CHARACTERS = "\0\t\n\r\f\\\"'#()[]:,=.-_0 é长\u00b2\u0663\u2028\u202e\ufeff\ud800"

HEAD = """\
fn twice(a, b=2, *, w: f32[W] = None):
    return a * b
kernel k[D = 8, T = bf16](x: f32[N], h: T[N, D], ids: i64[4, 2], n: i32, s: f32[], bias: u8[N] = None) -> (
    y: f32[N, D],
):
    grid i in range(0, N, 4)
    t, m, c = x[i:i + 4], h[i:i + 4], arange(8) < n
"""
ATOMS = shlex.split("""
    x h ids n s bias y i t t t m m m c c D T N twice exp 0 1 2 4 8 -1 0.5 2147483647 2**31 2**64 -2**63 1e39 nan inf
    true None ... f32 e4m3 u64 bool () [4,8] [0] (1,0) "'a'" range(n) arange(0) zeros([4,0]) u32(n) lambda:1
""")
OPERATORS = shlex.split("+ - * / // % ** @ & | ^ << >> < <= == != and or in is")
FUNCTIONS = {
    name: len(inspect.signature(x.function).parameters) - 1 for name, x in BUILTINS.items() if isinstance(x, Builtin)
}
FUNCTIONS |= {"twice": 2, **dict.fromkeys(["f32", "f16", "e5m2", "i32", "u8", "u64", "bool", "T"], 1)}


def mutant(choose):
    """One of the project's files, with a few of its words, lines or characters changed."""
    text = choose.choice(TEXTS)
    for _ in range(choose.randint(1, 2)):
        pattern = choose.choice([r"\s+|\w+|."] * 4 + [r".*\n", r"(?s)."])
        parts = re.findall(pattern, text) or [" "]
        place = choose.randrange(len(parts))
        alike = [part for part in parts if part[0].isalnum() == parts[place][0].isalnum() and not part.isspace()]
        others = [*choose.choices(alike or parts, k=6), choose.choice(SPARES), choose.choice(CHARACTERS), ""]
        parts[place] = choose.choice(others)
        text = "".join(parts)
    return text


def expression(choose, depth):
    if depth == 0 or choose.random() < 0.15:
        return f"({choose.choice(ATOMS)})"

    def inner():
        return expression(choose, choose.randrange(depth))

    def key():
        return choose.choice([inner(), ":", "None", f"{inner()}:{inner()}", f"i:i + 4:{inner()}", f"::{inner()}"])

    name = choose.choice(list(FUNCTIONS))
    call = f"{name}({', '.join(inner() for _ in range(choose.randint(1, FUNCTIONS[name])))})"
    return choose.choice(
        [
            *[call] * 4,
            *[f"({inner()} {choose.choice(OPERATORS)} {inner()})"] * 2,
            f"({choose.choice(['-', '~', 'not '])}{inner()})",
            f"{inner()}[{', '.join(key() for _ in range(choose.randint(1, 2)))}]",
            f"{inner()}.{choose.choice(['T', 'shape', 'dtype', 'ndim', 'itemsize'])}",
            f"({inner()} if {inner()} else {inner()})",
            f"[{inner()}, {inner()}]",
            f"differentiate(lambda t: {inner()}, t)",
        ]
    )


def invention(choose):
    """A kernel that parses, and whose operands have every kind, shape and type."""
    forms = [
        *["{v} = {}"] * 4,
        "{v} += {}",
        "y[{}] = {}",
        "y[i:i + 4] = {}",
        "if {}:\n        {v} = {}\n    z = {v}",
        "if n > 0:\n        {v} = {}\n    else:\n        {v} = {}\n    z = -{v}",
        "for j in range(n):\n        {v} = {}\n    z = {v}",
        "for j in {}:\n        {v} = {}",
        "fn f(t):\n        if n > 0:\n            return {}\n        return {}\n    z = f({})",
        "require {}",
        "assert {}",
        "pass\nschedule default for k:\n    t in shared, stages {}\n    waves {}",
        "pass\nkernel other[C = {}](a: f32[{}]) -> (b: f32[C] = {}):\n    grid g in range({})",
    ]
    parts = (expression(choose, choose.randint(0, 2)) for _ in range(4))
    return f"{HEAD}    {choose.choice(forms).format(*parts, v=choose.choice('tmcn'))}\n"


@pytest.fixture(autouse=True)
def keep_no_trees(monkeypatch):
    monkeypatch.setattr("ckdsl.frontend.module.parse", parser.parse)


def is_accepted(text):
    try:
        module = load_text(text, str(FOLDER / "mutant.ckd"))
        list(lint(module))
        for kernel in module.kernels:
            for name in [None, *module.schedules().names(module.kernel(kernel)[1])]:
                schedule = module.schedule(kernel, name, "sm_90")
            module.specialize(kernel, schedule=schedule, present=["bias"])
    except ckdsl.CompileError as error:
        assert error.span is not None and str(error).encode()
        return False
    return True


@pytest.mark.parametrize(("make", "count"), [(mutant, 150), (invention, 600)])
def test_a_few(make, count):
    accepted = sum(is_accepted(make(random.Random(seed))) for seed in range(count))
    assert 0.05 < accepted / count < 0.6


@pytest.mark.slow
def test_for_ten_minutes():
    end = time.process_time() + 600
    for seed in itertools.takewhile(lambda _: time.process_time() < end, itertools.count(1000)):
        is_accepted((invention if seed % 4 else mutant)(random.Random(seed)))
