"""The generated C++ is for people too, and nothing that a user writes can break out into it."""

import re
import subprocess
from functools import cache

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.backends.ck.distribution import encoding
from ckdsl.backends.rocm.hipcc import PRELUDE
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.ir.registers import Digit, Layout
from support import F32, ROOT, normal, on

HOSTILE = """
kernel main(float: f32[NULL], größe: f32[NULL], lane: f32, errno: i32) -> (shared: f32[NULL]):
    grid threadIdx in range(0, NULL, 64)  # ends in a backslash \\
    r = float[threadIdx:threadIdx + 64] * lane  # */ #error ??/
    FOR, window, M_PI = r + größe[threadIdx:threadIdx + 64], f32(errno), r * 2.0
    assert errno < 9, "\\"); abort(); //"
    static_for, sequence, RDistribution = FOR + 0.0, window + 0.0, M_PI + 0.0
    shared[threadIdx:threadIdx + 64] = static_for + sequence + RDistribution
"""

# A file, a kernel, a target and a schedule, with the whole tiles that it has to copy.
KERNELS = {
    ("examples/attention.ckd", "attention", "gfx942", "qr_async"): ["peak = next_peak"],
    ("examples/attention.ckd", "attention", "gfx1201", None): ["peak = next_peak"],
    ("kernels/attention.ckd", "attention", "gfx950", "v3"): ["unscaled_s = scores"],  # two are in flight
    ("kernels/gemm.ckd", "gemm", "gfx90a", None): [],
    ("examples/linear_gelu.ckd", "linear_gelu", "gfx1100", None): [],
}
each_kernel = pytest.mark.parametrize("case", KERNELS, ids=lambda case: f"{case[1]}-{case[2]}")


@cache
def source_of(file, kernel, arch, schedule):
    return compiler.generate(*ckdsl.load(ROOT / file)[kernel].specialize(arch=arch, schedule=schedule).compiler_inputs)


def body_of(case):
    """Without its comments."""
    return re.sub(r"//.*", "", source_of(*case).partition('extern "C"')[2])


@each_kernel
def test_lines_are_of_ordinary_length(case):
    assert [line for line in source_of(*case).splitlines() if len(line) > 120] == []


def test_no_helper_has_a_long_line():
    for folder in ("ck", "cxx"):
        assert max(map(len, (ROOT / "backends" / folder / "prelude.hpp").read_text().splitlines())) <= 120


@each_kernel
def test_the_body_is_made_of_cks_parts(case):
    body = body_of(case)
    for part in ("make_tile_window(", "load_tile(window)", "store_tile(window", "WarpGemm{}(", "static_for<"):
        assert part in body
    assert "FOR(" not in source_of(*case) and "float_bits" not in body
    assert not re.search(r"\b(float|b?f16|bool|int) \w+\[\d+\];", body)
    distributions = set(re.findall(r"static_distributed_tensor<\w+, (\w+)>", body))
    assert len(distributions) >= 3 and any(name.endswith("Distribution") for name in distributions)
    assert all(source_of(*case).count(f"using {name} = ") == 1 for name in distributions)


@each_kernel
def test_no_tile_is_copied_idly(case):
    body = body_of(case)
    tiles = {name for found in re.findall(r"> (\w+);|auto (\w+) = tile_", body) for name in found}
    copies = re.findall(r"[ {] (\w+)(?:\.thread_buf_(?:\[r])?)? = (\w+)(?:\.thread_buf_(?:\[[^]]*])?)?;", body)
    assert [f"{to} = {source}" for to, source in copies if source in tiles] == KERNELS[case]


@each_kernel
def test_each_way_into_a_buffer_is_named_once(case):
    body = body_of(case)
    accesses = re.findall(r"(?:load_vector|store_vector|load_transposed|lds_window|async_load_unseen)[^;]*;", body)
    assert accesses
    assert [text for text in accesses if re.search(r"\b(lane|wave|swizzled)\b", text)] == []
    addresses = re.findall(r"return [^;]*_buffer\(\)[^;]*;", body)
    assert len(set(addresses)) == len(addresses) > 0


def test_ck_reads_an_encoding_as_its_layout():
    """A kernel's build never expands the encodings of its tiles."""
    lanes = (Digit(4, 1, 8), Digit(8, 0, 4), Digit(2))
    layouts = [
        Layout(2, (Digit(2, 0, 32), Digit(2, 1, 32)), lanes, (Digit(8, 1, 1), Digit(4, 0, 1))),
        Layout(1, (Digit(4, 0, 32),), (Digit(32, 0, 1), Digit(2))),
    ]
    lines = [PRELUDE, "using namespace ck_tile;", 'extern "C" __global__ void checks() {']
    for layout in layouts:
        lines.append(f"{{ constexpr auto map = make_static_tile_distribution({encoding(layout)}{{}}).ps_ys_to_xs_;")
        for wave, lane, r in [(1, 37, layout.size - 1), (2, 14, layout.size // 3)]:
            ys = np.unravel_index(r, [digit.size for digit in reversed(layout.registers)] or [1])
            found = f"map.calculate_bottom_index(make_multi_index({', '.join(map(str, [wave, lane, *ys]))}))"
            expected = layout.thread_coordinates()[wave * 64 + lane] + layout.register_coordinates()[r]
            lines += [f"if ({found}[{axis}] != {x}) misplaced();" for axis, x in enumerate(expected)]
        lines.append("}")
    lines.insert(2, '__device__ __attribute__((error("misplaced"))) void misplaced();')  # unless it is folded away
    assert find_toolchain().compile("\n".join([*lines, "}"]), "gfx942").startswith(b"\x7fELF")


@on("gfx942", "sm_90")
def test_any_names_and_comments(arch):
    x, y = normal(0, F32, (100,), (100,))
    np.testing.assert_allclose(ckdsl.loads(HOSTILE)["main"](x, y, 0.5, 3, arch=arch), 1.5 * x + y + 3, atol=1e-5)


def test_the_source_builds_by_hand_from_ck_tile_parts(tmp_path):
    kernel = ckdsl.load(ROOT / "examples" / "attention.ckd")["attention"].compile(arch="gfx942", schedule="qr_async")
    for part in ("async_load_tile(lds_window(", "AccDistribution> acc;", "auto next_peak = ", "// attention.ckd:"):
        assert part in kernel.source
    (tmp_path / "kernel.hip").write_text(kernel.source)
    subprocess.run(find_toolchain().command("gfx942", source=tmp_path / "kernel.hip"), shell=True, check=True)
    assert (tmp_path / "kernel.co").read_bytes().startswith(b"\x7fELF")
