"""CK's own forward attention, generated and built from the installed headers, gives the right answer."""

import math
import struct
import subprocess
import sys

import numpy as np
import pytest

from ckdsl.backends.emulator import CodeObject, Kind, launch
from ckdsl.backends.rocm.toolchain import find_toolchain

from .building import lanes_of, poisoned
from .triton_kernels import reference_attention

CK_OPTIONS = (
    "-DCK_TILE_FMHA_FWD_FAST_EXP2=1",
    "-fgpu-flush-denormals-to-zero",
    "-fno-offload-uniform-block",
    *("-mllvm", "--lsr-drop-solution=1"),
    *("-mllvm", "-enable-post-misched=0"),
)


def build(arch, rows, pipeline, folder):
    example = find_toolchain().ck_root / "example/ck_tile/01_fmha"
    pattern = f"*_d128_fp16_batch_b{rows}x*_{pipeline}_nlogits_nbias_nmask_nlse_ndropout_nskip_*"
    options = ["--targets", arch, "-d", "fwd", "--optdim", "128", "-f", pattern, "-o", folder]
    subprocess.run([sys.executable, "-B", example / "generate.py", *options], check=True)
    (instance,) = folder.glob(pattern)
    return CodeObject(find_toolchain().compile(instance.read_text(), arch, flags=[f"-I{example}", *CK_OPTIONS]))


def pack_arguments(q, k, v, o):
    """CK's FmhaFwdBatchModeKargs, for an instance with no mask, bias, LSE or dropout."""
    tensors = (q, k, v, o)
    sizes = (q.shape[2], k.shape[2], q.shape[3], v.shape[3], q.shape[1], q.shape[1] // k.shape[1])
    scale = q.shape[3] ** -0.5 * math.log2(math.e)
    strides = [tensor.strides[axis] // tensor.itemsize for axis in (2, 1, 0) for tensor in tensors]
    return struct.pack("<4Q6if8i4x4i16x", *(tensor.ctypes.data for tensor in tensors), *sizes, scale, *strides)


@pytest.mark.slow  # each of CK's instances takes half a minute to build
@pytest.mark.parametrize(
    ("arch", "rows", "pipeline", "queries", "keys"),
    [
        ("gfx942", 128, "qr_async_vr_psskddv", 200, 333),
        ("gfx90a", 128, "qr_async_vr_psskddv", 200, 333),
        ("gfx950", 128, "qr_async_vr_psskddv", 200, 333),
        ("gfx950", 128, "qr_async_trload_vr_npad", 256, 384),
        ("gfx1201", 64, "qr_vr_psskddv", 200, 333),
    ],
)
def test_forward(arch, rows, pipeline, queries, keys, tmp_path):
    code = build(arch, rows, pipeline, tmp_path)
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 4, queries, 128)).astype(np.float16)
    k, v = (rng.standard_normal((2, 2, keys, 128)).astype(np.float16) for _ in range(2))
    o = poisoned(q.shape, np.float16)
    (name,) = code.kernels
    grid, block = (4, -(-queries // rows), 2), (4 * lanes_of(arch), 1, 1)
    # qr_async passes a barrier before it has waited for its LDS reads, and other waves then overwrite those cells.
    allow = [Kind.UNFINISHED_READ] if pipeline.startswith("qr_async_vr") else []
    launch(code, name, grid, block, [pack_arguments(q, k, v, o)], memory=[q, k, v, o], allow=allow)

    k, v = k.repeat(2, axis=1), v.repeat(2, axis=1)
    # The weights are rounded toward zero, by one epsilon at most, and the result to nearest.
    bound = 1.5 * np.finfo(np.float16).eps * reference_attention(q, k, abs(v))
    assert (abs(o - reference_attention(q, k, v)) <= bound).all()
