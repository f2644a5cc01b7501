"""Each directive gives the structure that it names, and one that cannot be followed says why."""

import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import Dot, DotWait, For, Read, Wait, WarpSpecialize, Write
from support import ROOT

ALGORITHM = (ROOT / "examples" / "attention.ckd").read_text().split("\nschedule ")[0]
ALGORITHM = ALGORITHM.replace("s = where(seen, dot(qt, kt.T)", "scores = dot(qt, kt.T)\n        s = where(seen, scores")

CHASE = """
kernel attention(inout x: f16[N, 64], w: f16[64, 64]) -> (y: f32[64, 64]):
    acc, at = zeros([64, 64], f32), 0
    for j in range(N):
        kt = x[at:at + 64]
        acc += dot(kt, w)
        STEP
    y[:] = acc
"""


def lowered(arch, *lines, algorithm=ALGORITHM, **constants):
    text = "\n    ".join([f"{algorithm}\nschedule default for attention:", *lines]) if lines else algorithm
    kernel = ckdsl.loads(text)["attention"].specialize(arch=arch, **constants)
    return compiler.lower(kernel.function, kernel.schedule, arch, kernel.variant)


def codes(block, *wanted):
    return [op.code for op in block.walk() if op.code in wanted]


def main_loop(function):
    return function.body.find(For)[-1].blocks[0]


def shared_bytes(function):
    return max(buffer.offset + buffer.bytes for buffer in function.buffers())


def test_qr_moves_everything_through_registers():
    function = lowered("gfx942", "qt in registers", "kt, vt in shared")
    assert codes(main_loop(function), "load", "copy", "write") == ["load", "load", "write", "write"]


@pytest.mark.parametrize(("stages", "left_in_flight"), [(2, 0), (3, 8)])
def test_a_wait_leaves_the_younger_copies_in_flight(stages, left_in_flight):
    loop = main_loop(lowered("gfx942", f"kt in shared, async, stages {stages}", D=64))
    assert [op.pending for op in loop.ops if isinstance(op, Wait)] == [left_in_flight]
    assert codes(loop, "wait", "copy", "dot")[:3] == ["wait", "copy", "dot"]


def test_async_says_when_it_falls_back():
    function = lowered("gfx942", "vt in shared, async")
    assert function.notes == ["'vt' is prefetched through registers: it is transposed on its way to shared memory"]


def test_slices_share_their_bytes():
    whole, sliced = (lowered("gfx90a", f"kt, vt in shared, slices {n}") for n in (1, 4))
    assert shared_bytes(sliced) < shared_bytes(whole) / 2


def test_a_kernel_that_overflows_is_sliced_unasked():
    assert shared_bytes(lowered("gfx942", D=256, BN=256, BM=64)) <= 64 * 1024


def test_hopper_gives_tma_to_a_producer_unless_told_not_to():
    (roles,) = (op for op in lowered("sm_90").body.ops if isinstance(op, WarpSpecialize))
    assert codes(roles.blocks[0], "copy", "dot") == ["copy"] * 3
    assert not codes(lowered("sm_90", "producer off").body, "warp_specialize", "acquire")


def test_transposed_tiles_are_copied_directly_and_turned_by_the_read():
    loop = main_loop(lowered("gfx950", "qt in registers", "kt, vt in shared, async, stages 2, transposed"))
    assert not codes(loop, "write")
    assert {op.operands[0].op.buffer.name for op in loop.ops if isinstance(op, Read) and op.transposing} == {"vt"}


def test_split_puts_the_waves_along_an_axis():
    loop = main_loop(lowered("gfx942", "scores in shared, split 1", "waves 4", BM=16, BN=128))
    (write,) = (op for op in loop.ops if isinstance(op, Write) and op.operands[0].op.buffer.name == "scores")
    assert {digit.dim for digit in write.operands[1].layout.waves} == {1}


def test_a_computed_tile_runs_ahead():
    function = lowered("gfx950", "scores in registers, stages 2", BN=32)
    assert "dot" in [op.code for op in function.body.ops]
    assert any(arg.shape == (128, 32) for arg in main_loop(function).args)


def test_groups_alternate_between_reading_and_multiplying():
    function = lowered("gfx950", "waves 8", "groups 2", "kt, vt in shared, async, stages 3", BM=256, BN=32)
    assert codes(main_loop(function), "barrier", "read", "dot") == ["barrier", "read", "barrier", "dot"] * 2
    assert codes(function.body, "phase_shift", "for") == ["phase_shift", "for", "phase_shift"]


def test_masks_stay_out_of_interior_tiles():
    loop = main_loop(lowered("gfx942", CAUSAL=True))
    assert not [op for op in loop.ops if op.code in ("lt", "le", "where") and len(op.result.shape) == 2]


@pytest.mark.parametrize(
    ("arch", "line", "cause"),
    [
        ("gfx942", "kt, vt in shared, stages 4", r"needs \d+ bytes of shared memory(?s:.*)65536 bytes: 'kt' \(line"),
        ("gfx942", "qt in shared, stages 2", "'qt' is not made in a loop"),
        ("gfx942", "acc in shared", "'acc' is carried by a loop"),
        ("gfx942", "p in shared, async, stages 2", "does not come from a load"),
        ("gfx942", "vt in shared, transposed", "only gfx950 and sm_90"),
        ("gfx942", "matrix 8", "have 16 or 32 rows"),
        ("gfx942", "waves 32", "runs up to 16 waves"),
        ("sm_90", "waves 6", "in multiples of 4"),
        ("sm_90", "qt, kt in registers", "one operand of each dot must be in shared memory"),
    ],
)
def test_a_schedule_that_cannot_be_followed(arch, line, cause):
    with pytest.raises(ckdsl.CompileError, match=cause) as refusal:
        lowered(arch, line)
    assert refusal.value.span is not None


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("at = i32(max(max(acc, 0), 0))", "it depends on the dot on line 6"),
        ("x[j + 1] = f16(sum(acc, 0))", "it depends on the store to 'x' on line 7"),
        ("if j == 9:\n            return", "the loop may be left early, on line 8"),
    ],
)
def test_a_dependence_that_forbids_stages_is_named(step, cause):
    algorithm = CHASE.replace("STEP", step)
    assert lowered("gfx942", algorithm=algorithm).buffers()
    with pytest.raises(ckdsl.CompileError, match=cause):
        lowered("gfx942", "kt in shared, stages 2", algorithm=algorithm)


def test_a_tile_that_feeds_itself_cannot_run_ahead():
    algorithm = CHASE.replace("STEP", "state = tanh(acc)\n        acc = state * 0.5")
    with pytest.raises(ckdsl.CompileError, match="each iteration's tile depends on the last one"):
        lowered("gfx942", "state in registers, stages 2", algorithm=algorithm)


def test_a_loop_that_only_accumulates_leaves_its_dot_in_flight():
    algorithm = CHASE.replace("inout ", "").replace("STEP", "at += 64")
    function = lowered("sm_90", algorithm=algorithm)
    assert [op.chained for op in function.body.find(Dot)] == [True]
    assert [op.pending for op in function.body.find(DotWait)] == [1, 0]
    assert not any(op.chained for op in lowered("sm_90").body.find(Dot))
