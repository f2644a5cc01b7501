"""Times the build of one stock CK attention instance: python benchmarks/stock_ck.py [ARCH...]

The instance is the forward kernel for fp16, head size 128, batch mode, no mask and no bias. It goes through the same
hipcc as ckdsl's kernels, with CK's own options, and as with them only its device code is built.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ckdsl.backends.ck.toolchain import find_toolchain

# CK has no asynchronous pipeline for gfx1201, and no instance at all for gfx1100.
PIPELINES = {
    "gfx90a": "qr_async_vr_psddv",
    "gfx942": "qr_async_vr_psddv",
    "gfx950": "qr_async_vr_psddv",
    "gfx1201": "qr_vr_npad",
}
CK_OPTIONS = (
    "-DCK_TILE_FMHA_FWD_FAST_EXP2=1",
    "-fgpu-flush-denormals-to-zero",
    "-fno-offload-uniform-block",
    *("-mllvm", "--lsr-drop-solution=1"),
    *("-mllvm", "-enable-post-misched=0"),
)


def example_folder() -> Path:
    return find_toolchain().ck_root / "example/ck_tile/01_fmha"


def instance_source(arch: str) -> str:
    """The C++ that CK's own generator writes for the instance."""
    if arch not in PIPELINES:
        raise ValueError(f"stock CK has no attention for {arch}, only for {', '.join(PIPELINES)}")
    pattern = f"*_d128_fp16_batch_*_{PIPELINES[arch]}_nlogits_nbias_nmask_nlse_ndropout_nskip_*"
    with tempfile.TemporaryDirectory() as folder:
        options = ["--targets", arch, "-d", "fwd", "--optdim", "128", "-f", pattern, "-o", folder]
        subprocess.run([sys.executable, "-B", example_folder() / "generate.py", *options], check=True)
        (instance,) = Path(folder).glob(pattern)
        return instance.read_text()


def build(source: str, arch: str) -> bytes:
    """The code object of a generated instance."""
    return find_toolchain().compile(source, arch, flags=[f"-I{example_folder()}", *CK_OPTIONS])


def build_seconds(arch: str = "gfx942") -> float:
    """The time that hipcc takes over the instance; generating it is not counted."""
    source = instance_source(arch)
    start = time.perf_counter()
    build(source, arch)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(find_toolchain().hipcc.version)
    for target in sys.argv[1:] or ["gfx942"]:
        print(f"{target} {PIPELINES[target]}: {build_seconds(target):.1f} s")
