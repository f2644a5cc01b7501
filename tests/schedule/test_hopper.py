"""Overlap, persistent workgroups and TMA: the structure that each gives a kernel, and the results."""

import re

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.analysis.races import Race, check_races
from ckdsl.ir.ops import Acquire, Copy, DotWait, For, PingPong, Release, Wait
from support import BF16, ROOT

ATTENTION = ckdsl.load(ROOT / "examples" / "attention.ckd")["attention"]


def lowered(kernel):
    return compiler.lower(kernel.function, kernel.schedule, kernel.arch, kernel.variant)


def attention(lines="", **constants):
    return ATTENTION.specialize(arch="sm_90", schedule=f"default; BN = 128; {lines}", **constants)


def codes(block, *wanted):
    return [op.code for op in block.walk() if op.code in wanted]


def last_loop(function):
    return function.body.find(For)[-1].blocks[0]


def library_kernels(function, *shapes, dtype=BF16, **options):
    arrays = [np.zeros(shape, dtype) if isinstance(shape, tuple) else shape for shape in shapes]
    return function.plan(*arrays, arch="sm_90", **options).kernels()


def test_the_softmax_runs_under_the_product_of_the_iteration_before():
    loop = last_loop(lowered(attention()))
    assert codes(loop, "dot", "dot_wait", "scaled_exp", "cast") == [
        "dot",
        "dot",
        "dot_wait",
        "scaled_exp",
        "dot_wait",
        "cast",
    ]
    assert not codes(lowered(attention("overlap off")).body, "dot_wait")


def test_ptxas_leaves_vector_work_between_the_waits():
    kernel = attention()
    code = compiler.disassemble(kernel.build)
    (between,) = re.findall(r"(?s)DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code)
    assert between.count("FMNMX") >= 64
    assert kernel.resources.spilled_bytes == 0


def test_overlap_that_would_spill_is_left_out_unless_asked_for():
    def is_rotated(lines):
        return any(op.start for op in lowered(attention(f"BM = 192; {lines}")).body.find(For))

    assert not is_rotated("")
    assert is_rotated("overlap on")


def test_warpgroups_ping_pong_around_their_exponentials_alone():
    kernel = attention("groups 2; overlap off")
    loop = last_loop(lowered(kernel))
    assert codes(loop, "dot", "ping_pong", "scaled_exp") == ["dot", "ping_pong", "scaled_exp", "ping_pong", "dot"]
    (held,) = re.findall(r"(?s)BAR.SYNC\S* R\d+, 0x100(.*?)BAR.ARV", compiler.disassemble(kernel.build))
    assert held.count("MUFU.EX2") >= 64 and "GMMA" not in held and "SHFL" not in held


def test_the_race_check_catches_a_ping_pong_barrier_that_is_never_signalled():
    function = lowered(attention("groups 2"))
    loop = last_loop(function)
    take, give = (op for op in loop.ops if isinstance(op, PingPong))
    ops = loop.ops
    for loop.ops in ([op for op in ops if op is not take], [*(op for op in ops if op is not give), give]):
        with pytest.raises(Race, match="ping-pong"):
            check_races(function)


def test_ping_pong_needs_two_warpgroups():
    with pytest.raises(ckdsl.CompileError, match="need 8 waves, and there are 12"):
        lowered(attention("groups 2; waves 12; BM = 192"))


def test_workgroups_are_persistent_and_store_through_tma():
    function = lowered(attention())
    assert codes(function.body, "persistent_loop", "tma_store", "barrier", "store") == [
        "persistent_loop",
        "persistent_loop",
        "tma_store",
    ]
    assert not codes(lowered(attention("persistent off")).body, "persistent_loop")


def test_a_refusal_to_persist_gives_its_cause():
    assert lowered(attention("persistent on; producer off")).notes == [
        "the workgroups are not persistent: there is no producer wave"
    ]


@pytest.mark.parametrize("lines", ["", "persistent off"])
def test_the_race_check_catches_each_deletion_from_an_overlapped_loop(lines):
    function = lowered(attention(lines))
    blocks = [block for op in function.body.walk() for block in op.blocks]
    # Without persistence, nothing fills a stage again after the loop.
    victims = [(b, op) for b in blocks for op in b.ops if isinstance(op, Wait | Acquire | DotWait | Release)]
    victims = [(b, op) for b, op in victims if not isinstance(op, Release) or b.args or function.persistent]
    assert len(victims) >= 11
    for block, op in victims:
        position = block.ops.index(op)
        block.ops.remove(op)
        with pytest.raises(Race):
            check_races(function)
        block.ops.insert(position, op)


@pytest.mark.parametrize(("page", "boxes"), [(16, 16), (24, 8), (4, None)])
def test_pages_are_copied_as_boxes(page, boxes):
    lists = np.zeros((1, 8), np.int32), np.ones(1, np.int32)
    (kernel,) = library_kernels(ckdsl.attention_paged, (1, 2, 256, 64), *[(8, page, 2, 64)] * 2, *lists)
    copies = [op for op in lowered(kernel).body.walk() if isinstance(op, Copy) and op.tensor.name != "q"]
    assert {(op.engine, op.boxes) for op in copies} == {("tma" if boxes else "warpgroup", boxes)}


def test_packed_sequences_come_by_tma_and_are_clipped():
    starts = np.array([0, 100, 300], np.int32)
    (kernel,) = library_kernels(ckdsl.attention_varlen, *[(300, 2, 64)] * 3, starts, starts)
    function = lowered(kernel)
    assert {op.engine for op in function.body.find(Copy)} == {"tma"}
    assert codes(last_loop(function), "clip") == ["clip"]


def test_fp8_weights_stay_in_registers():
    _, kernel = library_kernels(ckdsl.attention, *[(1, 32, 512, 128)] * 3, dtype="float8_e4m3fn", num_splits=1)
    assert not codes(last_loop(lowered(kernel)), "write", "barrier")
    before_a_dot = re.findall(r"(?s)F2FP.SATFINITE(.*?)GMMA", compiler.disassemble(kernel.build))
    assert before_a_dot and not any(re.search(r"\bPRMT", code) for code in before_a_dot)


def test_the_backward_writes_ds_under_a_dot_and_shares_its_fence():
    *_, kernel, _ = library_kernels(ckdsl.attention_backward, *[(4, 16, 4096, 128)] * 5, np.zeros((4, 16, 4096), "f"))
    loop = [loop for loop in lowered(kernel).body.find(For) if codes(loop.body, "dot")][-1]
    assert "dot barrier" in " ".join(codes(loop.body, "dot", "dot_wait", "barrier"))
    assert not any(release.fences for release in loop.body.find(Release))


GATHER = """
kernel f(a: f16[_R, K], rows: i32[M], b: f16[128, K]) -> (c: f16[M, 128]):
    grid i in range(0, M, 128)
    acc = zeros([128, 128])
    for k in range(0, K, 64):
        acc += dot(a[{rows}, k:k + 64], b[:, k:k + 64].T)
    c[i:i + 128] = f16(acc)
"""


@pytest.mark.parametrize(
    ("rows", "engine"), [("rows[i:i + 128] * 2", "warpgroup"), ("sort(rows[i:i + 128])", "direct")]
)
def test_the_producer_gathers_if_its_lanes_can_find_their_own_rows(rows, engine):
    function = lowered(ckdsl.loads(GATHER.format(rows=rows))["f"].specialize(arch="sm_90"))
    assert {op.engine for op in function.body.find(Copy)} == {engine, "tma"}
    assert bool(codes(last_loop(function), "barrier")) == (engine == "direct")


@pytest.mark.parametrize(("row", "is_boxed"), [("i", True), ("i // 2", False), ("0", False)])
def test_a_store_in_a_loop_takes_tma_only_if_no_iterations_overlap(row, is_boxed):
    source = "kernel f(a: f16[M, 64]) -> (c: f32[M, 64] = 0):\n    for i in range(0, M, 64):\n"
    source += f"        c[{row}:{row} + 64] = dot(a[i:i + 64], a[0:64].T)\n"
    found = {op.code for op in lowered(ckdsl.loads(source)["f"].specialize(arch="sm_90")).body.walk()}
    assert ("tma_store" in found) == is_boxed
