"""The TextMate grammar knows every word that the language does."""

import json
import re

from ckdsl.ir.types import DTYPES
from support import ROOT


def patterns(node):
    if isinstance(node, dict):
        yield from (re.compile(node[key]) for key in ("match", "begin") if key in node)
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from patterns(child)


def test_every_keyword_and_type_is_named():
    grammar = json.loads((ROOT / "grammar/editor/ckd.tmLanguage.json").read_text())
    named = {
        word for pattern in patterns(grammar) for word in re.findall(r"(?<!\\)\w+", pattern.pattern.replace(r"\b", " "))
    }
    lark = (ROOT / "grammar/ckd.lark").read_text()
    words = {*re.findall(r'"([a-z]+)"', lark), *re.findall(r"/([a-z]{3,})\(\?=", lark)}
    assert {"lambda", "kernel", "extends"} < words and words | set(DTYPES) <= named
