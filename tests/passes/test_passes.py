"""Each pass on a small kernel: what its IR has before the pass and loses, and what it gains.

A case is `PASS.ckd` or `PASS.VARIANT.ckd`. Its comments name the target, and give regular expressions. One after
`before:` must match the pass's input and not its result, and one after `after:` the other way round. In them, ` ... `
stands for any text, over several lines too.
"""

import re
from pathlib import Path

import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.printer import to_text
from ckdsl.lowering import passes
from ckdsl.targets import TARGETS
from support import ROOT

CASES = sorted(Path(__file__).parent.glob("*.ckd"))
ONLY_CHECKS = {"check_races"}  # tests/backends/test_mutations.py gives it races to find


def comments(path, key):
    return re.findall(rf"(?m)^# {key}: (.*)", path.read_text())


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_before_and_after(path):
    (arch,), name = comments(path, "arch"), path.name.partition(".")[0]
    kernel = ckdsl.load(path)["f"].specialize(arch=arch)
    dumps = {"": to_text(kernel.function), **compiler.dumps(kernel.function, kernel.schedule, arch, kernel.variant)}
    texts = {"before": list(dumps.values())[list(dumps).index(name) - 1], "after": dumps[name]}
    assert comments(path, "after") or comments(path, "before")
    for side in texts:
        for pattern in comments(path, side):
            expression = re.compile(pattern.replace(" ... ", r"[\s\S]*"))
            matching = [key for key, text in texts.items() if expression.search(re.sub(r" *# line.*", "", text))]
            assert matching == [side], f"{pattern}\n\nbefore:\n{texts['before']}\nafter:\n{texts['after']}"


def test_every_pass_has_a_case():
    names = {step.__name__ for target in TARGETS.values() for step in passes(target)}
    on_amd = re.findall(r'around\("(\w+)"', (ROOT / "tests/backends/ck/test_passes.py").read_text())
    assert names - {*on_amd, *(path.name.partition(".")[0] for path in CASES)} == ONLY_CHECKS
