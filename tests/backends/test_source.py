"""The generated C++ is for people too, and nothing that a user writes can break out into it."""

import subprocess

import numpy as np

import ckdsl
from ckdsl.backends.rocm.toolchain import find_toolchain
from support import F32, ROOT, normal, on

HOSTILE = """
kernel main(float: f32[NULL], größe: f32[NULL], lane: f32, errno: i32) -> (shared: f32[NULL]):
    grid threadIdx in range(0, NULL, 64)  # ends in a backslash \\
    r = float[threadIdx:threadIdx + 64] * lane  # */ #error ??/
    FOR, window, M_PI = r + größe[threadIdx:threadIdx + 64], f32(errno), r * 2.0
    assert errno < 9, "\\"); abort(); //"
    shared[threadIdx:threadIdx + 64] = FOR + window + M_PI
"""


@on("gfx942", "sm_90")
def test_any_names_and_comments(arch):
    x, y = normal(0, F32, (100,), (100,))
    np.testing.assert_allclose(ckdsl.loads(HOSTILE)["main"](x, y, 0.5, 3, arch=arch), 1.5 * x + y + 3, atol=1e-5)


def test_the_source_builds_by_hand_from_ck_tile_parts(tmp_path):
    kernel = ckdsl.load(ROOT / "examples" / "attention.ckd")["attention"].compile(arch="gfx942", schedule="qr_async")
    for part in ("make_tile_window", "async_load_tile", "WarpGemm", "next_peak", "// attention.ckd:"):
        assert part in kernel.source
    (tmp_path / "kernel.hip").write_text(kernel.source)
    subprocess.run(find_toolchain().command("gfx942", source=tmp_path / "kernel.hip"), shell=True, check=True)
    assert (tmp_path / "kernel.co").read_bytes().startswith(b"\x7fELF")
