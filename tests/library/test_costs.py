"""What the cost model's choices must be like, whatever its constants are."""

import random

import pytest

from ckdsl.ir.types import BF16, cdiv
from ckdsl.library import gemm_tiles
from ckdsl.library.backward_splits import Walk, choose_splits
from ckdsl.library.costs import Gpu, coarse

GPUS = pytest.mark.parametrize(("arch", "processors"), [("sm_90", 132), ("gfx942", 304), ("gfx1100", 96)])


@GPUS
@pytest.mark.parametrize("groups", [1, 2, 512])
def test_the_backward_is_split_only_to_fill_the_gpu(arch, processors, groups):
    walk = Walk(groups, 16, 2048, 2048, (128, 128), 2, (64, 128), True, False, False, False)
    splits = choose_splits(walk, Gpu.of(arch, processors))
    assert splits == 1 if groups == 512 else groups * 16 * splits >= 0.7 * processors


@GPUS
def test_a_long_product_keeps_the_gpu_busy(arch, processors):
    rng = random.Random(0)
    for _ in range(40):
        rows, columns = rng.randrange(17, 5000), rng.randrange(1024, 9000)
        choice = gemm_tiles.choose(
            gemm_tiles.Product(1, rows, columns, 16384, BF16, False, True), None, arch, processors
        )
        tile = {**gemm_tiles.constants_of("gemm", "gemm", choice.schedule, arch, T=BF16, BLOCKS=False), **choice.tile}
        tiles = cdiv(rows, tile["BM"]) * cdiv(columns, tile["BN"])
        assert tiles * choice.splits >= processors / 2
        assert choice.splits == 1 or tiles < 4 * processors


def test_a_coarse_length_is_a_little_longer_and_takes_few_values():
    lengths = {length: coarse(length) for length in range(128, 20000)}
    assert all(length <= rounded <= 1.125 * length for length, rounded in lengths.items())
    assert len(set(lengths.values())) < 64
