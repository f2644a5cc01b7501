"""Ring attention between processes of this machine, over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckdsl.torch
from support import ROOT, slow


@pytest.mark.parametrize("words", ["2", *slow("3", "4", "3 gfx942")])
def test_it_equals_attention_on_one_device(words, tmp_path):
    ranks, *arch = words.split()
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, Path(__file__).with_name("ring_worker.py"), tmp_path / "store"]
    workers = [subprocess.Popen([*command, str(rank), ranks, *arch], env=environment) for rank in range(int(ranks))]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize(("layout", "message"), [("striped", "zigzag"), ("zigzag", "init_process_group")])
def test_mistakes(layout, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.torch.ring_attention(*torch.zeros(3, 1, 1, 4, 16), layout=layout)
