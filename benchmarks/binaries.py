"""Shows whether a change alters any instruction of the library's kernels, on any target. No GPU is needed.

    python benchmarks/binaries.py record before.json      # on the old code
    python benchmarks/binaries.py compare before.json     # on the new; exits with 1 if a binary differs

Together, the calls below reach every kernel and every named schedule of the library.
"""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click
import ml_dtypes
import numpy as np
from elftools.elf.elffile import ELFFile

import ckdsl
from ckdsl.builds.pools import ThreadPool
from ckdsl.targets import TARGETS

FUNCTIONS = """
fn same_document(b, h, i, j, *, documents: i32[S]):
    return documents[i] == documents[j]
"""


def array(*shape: int, dtype: Any = np.float16) -> np.ndarray:
    return np.empty(shape, dtype)


def calls(arch: str) -> Iterator[tuple[str, Any, tuple[Any, ...], dict[str, Any]]]:
    """Each call's name, function, arguments and options."""
    fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
    q, small, q8 = (
        array(2, 16, 4096, 128),
        array(2, 16, 4096, 64, dtype=ml_dtypes.bfloat16),
        array(2, 16, 4096, 128, dtype=fp8),
    )
    lse, numbers = array(2, 16, 4096, dtype=np.float32), array(2, dtype=np.int32)
    packed, starts = array(4096, 4, 64), array(3, dtype=np.int32)
    pool, table = array(512, 16, 2, 128), array(2, 256, dtype=np.int32)
    mask = ckdsl.loads(FUNCTIONS)["same_document"].bind(documents=array(4096, dtype=np.int32))
    sinks, bias = array(16, dtype=np.float32), array(4096, 4096)

    yield "forward", ckdsl.attention, (q, q, q), {}
    yield "causal", ckdsl.attention, (small, small, small), {"mask": "top_left", "return_lse": True}
    yield "short causal", ckdsl.attention, (small[:, :, :256],) * 3, {"mask": "top_left"}
    yield "unmasked", ckdsl.attention, (small, small, small), {}
    yield "fp8", ckdsl.attention, (q8, q8, q8), {}
    features = {"bias": bias, "softcap": 20.0, "dropout": 0.1, "seed": 1, "mask_fn": mask, "sink_logits": sinks}
    yield "features", ckdsl.attention, (small, small, small), features
    yield (
        "varlen",
        ckdsl.attention_varlen,
        (packed, packed, packed, starts, starts),
        {"window": (100, 0), "sink_tokens": 4},
    )
    yield "decode", ckdsl.attention_paged, (q[:, :, 0], pool, pool, table, numbers), {"num_splits": 2}
    for pipeline in ("qr", "qr_async", "qs", "qr_async_trload", "v3", "qr_nwarp_sshuffle"):
        if (
            arch == "gfx950"
            or (pipeline, arch) == ("qr_async_trload", "sm_90")
            or pipeline not in ("qr_async_trload", "v3")
        ):
            yield pipeline, ckdsl.attention, (small, small, small), {"pipeline": pipeline, "num_splits": 1}
    for pipeline in ("qr_pagedkv", "batch_prefill_async"):
        yield pipeline, ckdsl.attention_paged, (q, pool, pool, table, numbers), {"pipeline": pipeline}
    gradients = (small, small, small, small, small, lse)
    yield "backward", ckdsl.attention_backward, gradients, {"mask": "top_left", "sink_logits": sinks, "dsink": True}
    yield "append", ckdsl.append_kv, (q[:, :2], q[:, :2], pool, pool.copy(), table, numbers), {}
    yield "quantize", ckdsl.quantize, (q,), {}
    for m, n, k in [
        (4096, 4096, 4096),
        (128, 128, 4096),
        (4096, 8, 4096),
        (4096, 8, 333),
        (4096, 8, 8),
        (8192, 8192, 8),
        (64, 64, 8),
    ]:
        yield f"gemm {m}x{n}x{k}", ckdsl.gemm, (array(m, k), array(n, k).T), {}
    yield "gemm fp8", ckdsl.gemm, (q8[0, 0], q8[0, 0].T), {}


def kernels(pattern: str) -> dict[str, ckdsl.Kernel]:
    found = {}
    for arch in TARGETS:
        for name, function, arguments, options in calls(arch):
            if fnmatch(f"{arch} {name}", pattern):
                steps = function.plan(*arguments, **options, arch=arch).kernels()
                found |= {f"{arch} {name}, launch {number}": kernel for number, kernel in enumerate(steps)}
    return found


def fingerprint(kernel: ckdsl.Kernel) -> dict[str, Any]:
    """The instructions and the resources. Symbols and comments may change freely."""
    sections = ELFFile(io.BytesIO(kernel.binary)).iter_sections()
    code = b"".join(section.data() for section in sections if section.name.startswith(".text"))
    return {"bytes": len(code), "code": hashlib.sha256(code).hexdigest(), **asdict(kernel.resources)}


@click.command()
@click.argument("action", type=click.Choice(["record", "compare"]))
@click.argument("file", type=click.Path(path_type=Path))
@click.option("-k", "pattern", default="*", help="Only the calls whose 'TARGET NAME' matches this glob.")
def main(action: str, file: Path, pattern: str) -> None:
    before = json.loads(file.read_bytes()) if action == "compare" else {}
    chosen = kernels(pattern)
    with ThreadPool() as pool:
        now = dict(zip(chosen, pool.map(fingerprint, chosen.values()), strict=True))
    if action == "record":
        file.write_text(json.dumps(now, indent=1), encoding="utf-8")
        click.echo(f"recorded {len(now)} binaries")
        return
    names = now.keys() | {name for name in before if fnmatch(name.rpartition(",")[0], pattern)}
    changed = sorted(name for name in names if before.get(name) != now.get(name))
    for name in changed:
        click.echo(f"{name}\n  before: {before.get(name)}\n  now:    {now.get(name)}")
    click.echo(f"{len(changed)} of {len(names)} binaries differ")
    raise SystemExit(bool(changed or not names))


if __name__ == "__main__":
    main()
