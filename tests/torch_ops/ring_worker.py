"""One rank of test_ring.py: ring_worker.py STORE RANK RANKS [ARCH]."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist

import ckdsl.torch
from torch_support import check, randn, reference, widened

store, rank, ranks, arch = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), [*sys.argv, None][4]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)


def compare(group, causal, layout, **options):
    own, size = dist.get_rank(group), dist.get_world_size(group)
    parts = torch.arange(18 * size).chunk(2 * size)
    mine = torch.cat([parts[own], parts[-1 - own]] if layout == "zigzag" else parts[2 * own : 2 * own + 2])
    shapes = [(2, heads, 18 * size, channels) for heads, channels in ((4, 32), (2, 32), (2, 16), (4, 16))]
    *whole, do = randn(*shapes, dtype=torch.float16 if arch else torch.float32)
    wide, local = [widened(x) for x in whole], [x.detach()[:, :, mine].requires_grad_() for x in whole]
    expected = reference(*wide, is_causal=causal, enable_gqa=True, **options)
    got = ckdsl.torch.ring_attention(*local, group, causal, layout, arch=arch, **options)
    ours = got, *torch.autograd.grad(got, local, do[:, :, mine])
    for x, y in zip(ours, (expected, *torch.autograd.grad(expected, wide, do.double())), strict=True):
        check(x, y[:, :, mine])


for causal, layout in itertools.product((False, True), ("contiguous", "zigzag")):
    compare(None, causal, layout)

# A group whose ranks are not the world's. With two processes it is a ring of one.
others = dist.new_group(list(range(1, ranks)))
if rank:
    compare(others, True, "zigzag", scale=0.3)
else:
    with pytest.raises(ckdsl.ArgumentError, match="not in 'group'"):
        ckdsl.torch.ring_attention(*torch.zeros(3, 1, 1, 4, 16), others)
    with pytest.raises(ckdsl.ArgumentError, match="an even number"):
        ckdsl.torch.ring_attention(*torch.zeros(3, 1, 1, 5, 16), causal=True, layout="zigzag")
dist.barrier()
dist.destroy_process_group()
