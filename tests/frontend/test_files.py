"""Files as editors save them, and imports."""

import re

import numpy as np
import pytest

import ckdsl
from ckdsl.frontend import load_file

TEXT = """\
# Doubles a vector.
kernel double(
    x: f32[N],  # the input
) -> (y: f32[N]):
    grid i in range(0, N, 4)
    if N > 0:
        y[i:i + 4] = 2 * \\
            x[i:i + 4]
"""
SPELLINGS = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "bom": "\ufeff" + TEXT,
    "no-break spaces": TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
    "tabs": TEXT.replace("    ", "\t"),
    "blank lines": "\n\n" + TEXT.replace(":\n", ":\n\n  \n\t\n") + "\n   ",
    "stray comments": TEXT.replace(":\n", ":\n# left\n            # right\n") + "  # the end",
    "no final newline": TEXT.rstrip(),
    "trailing spaces": TEXT.replace("\n", "  \n"),
    "docstrings": '"""About\nthe file."""\n' + TEXT.replace("    grid", '    """About it."""\n    grid'),
    "non-ASCII names": re.sub(r"\bx\b", "größe", TEXT).replace("N", "长度"),
    **{f"a tensor named {word}": re.sub(r"\bx\b", word, TEXT) for word in ("kernel", "shared", "tune", "class")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_means_the_same(tmp_path, spelling):
    path = tmp_path / "a b;$(c).ckd"
    path.write_bytes(SPELLINGS[spelling].encode())
    for module in (ckdsl.load(path), ckdsl.loads(SPELLINGS[spelling])):
        assert module["double"](np.arange(5, dtype=np.float32), arch="cpu").tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("word", re.findall(r"\w+", "schedule kernel grid on off over stages async waves producer"))
def test_words_of_schedules_are_free_elsewhere(word):
    text = f"kernel k() -> (y: i32[]):\n    if true:\n        pass\n    {word} = 3\n    y[] = {word} if {word} else 0"
    assert ckdsl.loads(text)["k"](arch="cpu") == 3


def test_names_in_any_script_match_pythons_keywords():
    micro, decomposed = "\N{MICRO SIGN}", "e\N{COMBINING ACUTE ACCENT}"
    text = f"kernel k({micro}: f32, {decomposed}: f32, लंबाई: f32) -> (y: f32[]):\n    y[] = {micro} + é * लंबाई"
    assert eval(f"k({micro}=1, é=2, लंबाई=3, arch='cpu')", {"k": ckdsl.loads(text)["k"]}) == 7


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 9), ("utf-16", 1)])
def test_other_encodings_are_refused(tmp_path, encoding, line):
    (tmp_path / "a.ckd").write_bytes((TEXT + "# größe").encode(encoding))
    with pytest.raises(ckdsl.CompileError, match=rf"a.ckd:{line}: this is not UTF-8"):
        load_file(tmp_path / "a.ckd")


@pytest.mark.parametrize("name", ["absent.ckd", "."])
def test_unreadable_files(tmp_path, name):
    with pytest.raises(ckdsl.CompileError, match="cannot read"):
        load_file(tmp_path / name)


def test_imports(tmp_path, monkeypatch):
    files = {
        "library/stock.ckd": "fn bump(x): return x + 100",
        "own/base.ckd": "SEVEN = 7",
        "own/parts/inner.ckd": "from ..base import SEVEN\nfn times(x): return x * SEVEN",
        "own/main.ckd": "from parts.inner import times as scale\nfrom base import (SEVEN,)\nfrom stock import bump\n"
        "kernel k() -> (y: i32[]):\n    y[] = bump(scale(2) + SEVEN)",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("ckdsl.frontend.module.LIBRARY", tmp_path / "library")
    assert ckdsl.load(tmp_path / "own/main.ckd")["k"](arch="cpu") == 121
    (tmp_path / "own/stock.ckd").write_text("from stock import bump as old\nfn bump(x): return old(x) + 1000")
    assert ckdsl.load(tmp_path / "own/main.ckd")["k"](arch="cpu") == 1121


def test_mistaken_imports(tmp_path):
    (tmp_path / "a.ckd").write_text("from b import g\nfn f(): pass")
    (tmp_path / "b.ckd").write_text("fn g(): pass\nfrom a import f")
    with pytest.raises(ckdsl.CompileError, match=r"b.ckd:2:6: these imports form a cycle: a.ckd -> b.ckd -> a.ckd"):
        load_file(tmp_path / "a.ckd")
    (tmp_path / "b.ckd").write_text("fn gg(): pass")
    with pytest.raises(ckdsl.CompileError, match=r"a.ckd:1:15: b.ckd defines no 'g'; did you mean 'gg'"):
        load_file(tmp_path / "a.ckd")


def test_a_size_that_is_named_once_draws_a_warning():
    with pytest.warns(ckdsl.SourceWarning, match=r"1:39: the size 'Sqq' .* did you mean 'Sq'") as caught:
        ckdsl.loads("kernel k(a: f32[Sq], b: f32[Sq, _Any, Sqq, Read]):\n    require Read > 0")
    assert len(caught) == 1
