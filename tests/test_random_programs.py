"""Random programs and schedules give the interpreter's results on every target, and reach every pass."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pytest
from programs import Program, Reference

from ckdsl import compiler
from ckdsl.ir.printer import to_text
from ckdsl.lowering import run_passes
from ckdsl.targets import TARGETS
from ckdsl.transforms.canonicalize import RULES, Canonicalizer
from support import AMD, needs_hopper

PASSES_THAT_ONLY_CHECK = {"check_races"}
SPECIAL_FORMS = [
    *("scaled_exp", "any_lane", "join_lanes", "dot_wait", "dot .*chained", "ping_pong", "phase_shift"),
    *(
        "tma_store",
        "copy .*boxes",
        "warp_specialize",
        "persistent_loop",
        "over while",
        "paired",
        "shuffle",
        "histogram",
    ),
]


def on_amd(seed):
    return Program(seed, AMD[seed % len(AMD)])


def compare(program):
    Reference(program).check(program.accepted(Program.run))


# LLVM would leave out a wait state in 326, and sink a read past a barrier in 1927.
@pytest.mark.parametrize("seed", [*range(7), 326, 1927])
def test_a_few_on_amd(seed):
    compare(on_amd(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000))
def test_many_on_amd(seed):
    compare(on_amd(seed))


@needs_hopper
@pytest.mark.parametrize("seed", range(20))
def test_a_few_on_hopper(seed):
    compare(Program(seed, "sm_90"))


@needs_hopper
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(500))
def test_many_on_hopper(seed):
    compare(Program(seed, "sm_90"))


@pytest.mark.parametrize("seed", [0, 1, 3, 24, 420])  # 24 has few registers; 420 releases a stage ahead
def test_a_few_build_with_no_remark_from_ptxas(seed, caplog):
    assert Program(seed, "sm_90").specialize().build.binary
    assert not [record for record in caplog.records if record.name.startswith("ckdsl.backends")]


@pytest.mark.parametrize("seed", range(3))
def test_the_comparison_sees_single_wrong_elements(seed):
    reference = Reference(on_amd(seed))
    name, exact = list(reference.exact.items())[-1]
    errors = [0.03 * (1 + np.abs(exact.astype(np.float32))), np.nan, np.inf]
    places = np.random.default_rng(seed).choice(np.flatnonzero(np.isfinite(exact)), len(errors), replace=False)
    spoiled = exact.copy()
    for place, error in zip(places, errors, strict=True):
        spoiled.flat[place] = (exact + error).flat[place]
    assert set(np.flatnonzero(reference.wrong_elements({name: spoiled})[name])) == set(places)
    with pytest.raises(AssertionError, match=f"3 of the {exact.size} elements of {name} are wrong"):
        reference.check({name: spoiled})


@dataclass
class Lowering:
    arch: str
    steps: list  # each pass's name, and whether it changed the IR
    scheduled: str
    was_refused: bool


def lower(program):
    def observed(program):
        kernel = program.specialize()
        texts = [(None, to_text(kernel.function))]

        def observe(name, function):
            texts.append((name, to_text(function)))

        run_passes(kernel.function, kernel.schedule, TARGETS[kernel.arch], kernel.variant, observe)
        return texts

    schedule, texts = program.schedule, program.accepted(observed)
    steps = [(name, before != after) for (_, before), (name, after) in itertools.pairwise(texts)]
    return Lowering(program.arch, steps, texts[-1][1], program.schedule != schedule)


@pytest.fixture(scope="module")
def lowerings():
    return [lower(program) for seed in range(60) for program in (on_amd(seed), Program(seed, "sm_90"))]


@pytest.mark.slow
def test_every_pass_changes_some_program(lowerings):
    # Where shared memory overflowed, passes ran again from an earlier IR, which would count as a change.
    fewest = {arch: min(len(each.steps) for each in lowerings if each.arch == arch) for arch in [*AMD, "sm_90"]}
    steps = {step for each in lowerings if len(each.steps) == fewest[each.arch] for step in each.steps}
    assert {name for name, _ in steps if (name, True) not in steps} == PASSES_THAT_ONLY_CHECK


@pytest.mark.slow
def test_every_rule_fires_in_some_program():
    fired = set()
    for seed in range(150):
        canonicalizer = Canonicalizer(on_amd(seed).specialize().function)
        canonicalizer.run()
        fired |= canonicalizer.fired
    assert [rule.before for rule in RULES if rule not in fired] == []


@pytest.mark.slow
def test_every_special_form_is_in_some_program(lowerings):
    scheduled = "".join(lowering.scheduled for lowering in lowerings)
    assert [form for form in SPECIAL_FORMS if not re.search(rf"\b{form}\b", scheduled)] == []


@pytest.mark.parametrize("seed", range(60, 150))
def test_more_become_source_text(seed):
    """Without hipcc a program takes a quarter of a second, so many more can pass through the emitter."""

    def generate(program):
        kernel = program.specialize()
        return compiler.generate(kernel.function, kernel.schedule, kernel.arch, kernel.variant)

    assert "__global__" in on_amd(seed).accepted(generate)


def test_few_schedules_are_refused(lowerings):
    assert np.mean([lowering.was_refused for lowering in lowerings]) < 0.05
