"""Tiles that share a variable never overwrite each other."""

import pytest
from programs import Program

import ckdsl
from ckdsl import compiler
from ckdsl.backends.ck.tiles import Tiles
from ckdsl.backends.cxx.text import Names, Writer
from ckdsl.ir.ops import For, If
from support import F16, F32, assert_close, every, normal, on, wide

REUSED = ckdsl.loads("""
kernel reused(a: f16[T, 64, 32], b: f16[32, 64], bias: f32[64, 64]) -> (y: f32[T, 64, 64]):
    start = bias[:]
    for t in range(T):
        y[t] = dot(a[t], b[:], start)
""")["reused"]


@on("gfx942")
def test_a_loop_starts_each_dot_from_the_same_tile(arch):
    (a, b), bias = normal(0, F16, (3, 64, 32), (32, 64)), normal(1, F32, (64, 64))
    assert_close(REUSED(a, b, bias, arch=arch), wide(a) @ wide(b) + bias)


def replay(function):
    """Follows both sides of each branch and two iterations of each loop, with the tiles that each variable holds."""
    tiles = Tiles(function, Writer(), Names([]))

    def read(values, held):
        for value in values:
            if value in tiles.inline:
                read(value.op.operands, held)
            elif value.layout:
                assert value in held, f"{value} is overwritten before it is read"

    def write(values, held, sources=()):
        """A copy into the variable that it is in already overwrites nothing."""
        for value, source in zip(values, sources or [None] * len(values), strict=True):
            group = tiles.groups.get(tiles.carried.get(value, value), [])
            if tiles.carried.get(source, source) not in group:
                held = {x for x in held if tiles.carried.get(x, x) not in group}
        return held | set(values)

    def run(block, held):
        for op in block.ops:
            if op.results and op.results[0] in tiles.inline:
                continue
            read(op.operands, held)
            if isinstance(op, For):
                held = write(op.body.args[1:], held, op.operands[1:])
                for _ in range(2):
                    held = write(op.body.args[1:], run(op.body, held), op.body.yields)
                held |= set(op.results)
            elif isinstance(op, If):
                held = set.intersection(*(write(op.results, run(side, held), side.yields) for side in op.blocks))
            else:
                held = write(op.results, held)
        read(block.yields, held)
        return held

    tiles.carried = {x: y for op in function.body.find(For) for x, y in zip(op.results, op.body.args[1:], strict=True)}
    run(function.body, set())


@pytest.mark.parametrize("seed", every(20, range(200)))
def test_no_tile_of_a_random_program_is_lost(seed):
    replay(Program(seed, "gfx942").accepted(lambda program: compiler.lower(*program.specialize().compiler_inputs)))


def test_the_replay_sees_a_lost_tile(monkeypatch):
    function = compiler.lower(*REUSED.specialize(arch="gfx942").compiler_inputs)
    replay(function)
    monkeypatch.setattr("networkx.Graph.has_edge", lambda *_: False)
    with pytest.raises(AssertionError, match="overwritten before it is read"):
        replay(function)
