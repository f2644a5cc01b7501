"""Deletes each wait and barrier of a pipelined kernel in turn.

No deletion changes the emulated numbers. Two checkers that share nothing must agree on which ones matter: the race
check on the scheduled IR, and the emulator on the binary.
"""

import pytest

import ckdsl
from ckdsl import compiler, spills
from ckdsl.analysis.races import Race, check_races
from ckdsl.backends import emulator
from ckdsl.backends.ck.ops import Interleave
from ckdsl.builds import cache
from ckdsl.ir.ops import Acquire, Barrier, For, Load, PhaseShift, Read, Release, Wait
from support import F16, ROOT, normal, on, slow

# The result is reversed in the bytes that the loop's buffers had, so even the wait after the loop matters.
PRODUCT = """
kernel product(a: f16[64, K], b: f16[64, K]) -> (c: f16[64, 64]):
    acc = zeros([64, 64], f32)
    for k in range(0, K, 64):
        at, bt = a[:, k:k + 64], b[:, k:k + 64]
        acc += dot(at, bt.T)
    c[:] = f16(acc)[::-1]

schedule deep for product:
    at, bt in shared, async, stages 3
schedule staggered for product extends deep:
    groups 2
schedule sliced for product:
    at, bt in shared, async, slices 2
"""


def run(schedule, arch):
    if schedule.startswith("qr"):
        q, k, v = normal(0, F16, (1, 1, 128, 64), (1, 1, 150, 64), (1, 1, 150, 64))
        kernel = ckdsl.load(ROOT / "examples" / "attention.ckd")["attention"]
        return kernel(q, k, v, 0.125, BN=32, schedule=schedule, arch=arch, device="emulator")
    return ckdsl.loads(PRODUCT)["product"](
        *normal(0, F16, (64, 320), (64, 320)), schedule=schedule, arch=arch, device="emulator"
    )


def synchronisation(function):
    blocks = [function.body, *(block for op in function.body.walk() for block in op.blocks)]
    return [(block, op) for block in blocks for op in block.ops if isinstance(op, Wait | Barrier | PhaseShift)]


def delete(block, op):
    position = block.ops.index(op)
    del block.ops[position]
    for start, marker in enumerate(block.ops[:position], 1):
        if isinstance(marker, Interleave) and position < start + len(marker.paces):
            marker.paces = marker.paces[: position - start] + marker.paces[position - start + 1 :]


def drains_its_copies(function):
    is_unseen = any(op.transposing for op in function.body.find(Read))
    return is_unseen and any(loop.body.find(Load) for loop in function.body.find(For))


class Mutator:
    def __init__(self, monkeypatch):
        self.lower, self.victim, self.count, self.matters = spills.run_passes, None, None, False
        monkeypatch.setattr(spills, "run_passes", self.lower_and_delete)
        monkeypatch.setattr(compiler, "locator", lambda build: lambda address: None)
        monkeypatch.setattr(cache, "get_or_build", lambda key, build: build())

    def lower_and_delete(self, *arguments):
        function = self.lower(*arguments)
        places = synchronisation(function)
        self.count = len(places)
        if self.victim is not None:
            block, self.op = places[self.victim]
            following = [*block.ops, self.op][block.ops.index(self.op) + 1]
            delete(block, self.op)
            try:
                check_races(function)
                self.matters = isinstance(self.op, PhaseShift)  # the groups then pass unequal numbers of barriers
            except Race as race:
                self.matters = "when the kernel ends" not in str(race)  # a wave's end waits for its loads
            # The race check wants two barriers after anything before a staggered loop, but one is enough: the late
            # group's extra barrier meets the other's first, and both have done all that came before.
            if isinstance(self.op, Barrier) and isinstance(following, PhaseShift) and following.begins:
                self.matters = False
            # Beside transposing reads LLVM cannot see the copies, so its own wait for a load in the last iteration
            # drains them too. A wait after that loop then has nothing left to wait for.
            if isinstance(self.op, Wait) and block is function.body and drains_its_copies(function):
                self.matters = False
        return function


@on("gfx942")
@pytest.mark.parametrize("schedule", ["qr_async", *slow("deep", "qr", "sliced", "staggered")])
@pytest.mark.slow
def test_the_emulator_catches_each_deletion_that_matters(monkeypatch, arch, schedule):
    mutator, verdicts = Mutator(monkeypatch), []
    run(schedule, arch)
    for victim in range(mutator.count):
        mutator.victim = victim
        try:
            run(schedule, arch)
            caught = False
        except emulator.Fault:
            caught = True
        verdicts.append((mutator.op, mutator.matters, caught))
    assert sum(matters for _, matters, _ in verdicts) >= 2
    assert [op for op, matters, caught in verdicts if matters != caught] == []


def test_a_report_names_the_line(monkeypatch):
    locator = compiler.locator
    mutator = Mutator(monkeypatch)
    monkeypatch.setattr(compiler, "locator", locator)
    mutator.victim = -2  # the barrier that stands before the copies in the loop
    with pytest.raises(ckdsl.KernelError, match=r"(?s)^<string>:\d+:\d+: .*\| +(acc \+= dot|at, bt =|c\[:\] =)"):
        run("deep", "gfx942")


@pytest.mark.parametrize(
    "lines", ["at, bt in shared, async, stages 3", "at, bt in shared, async, stages 2\n    producer off"]
)
def test_the_race_check_catches_each_deletion_on_hopper(lines):
    kernel = ckdsl.loads(f"{PRODUCT}schedule default for product:\n    {lines}")["product"].specialize(arch="sm_90")
    function = compiler.lower(kernel.function, kernel.schedule, "sm_90", kernel.variant)
    blocks = [function.body, *(block for op in function.body.walk() for block in op.blocks)]
    places = [(b, op) for b in blocks for op in b.ops if isinstance(op, Wait | Barrier | Acquire | Release)]
    # A release after the last loop frees a stage that nothing will fill again.
    places = [(b, op) for b, op in places if not isinstance(op, Release) or b.args]
    assert len(places) >= 5
    for block, op in places:
        position = block.ops.index(op)
        block.ops.remove(op)
        with pytest.raises(Race):
            check_races(function)
        block.ops.insert(position, op)
