"""Programs with the names, flags and output of the GEMM benchmarks that CK's tile engine builds, for its sweeps."""

from __future__ import annotations

import argparse
import csv
import json
import math
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ckdsl import compiler
from ckdsl.bench.gemm_sweep import Bench, Sizes, checked_error, element_type, rates, result_type
from ckdsl.errors import ArgumentError, Error
from ckdsl.ir.ops import Dot
from ckdsl.ir.types import DType
from ckdsl.library.sources import library_file
from ckdsl.runtime import devices
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel

_DEFAULTS: dict[str, Any] = {
    "m": 3840,
    "n": 4096,
    "k": 2048,
    "stride_a": 0,
    "stride_b": 0,
    "stride_c": 0,
    "split_k": 1,
    "verify": 2,
    "warmup": 50,
    "repeat": 100,
    "timer": True,
    "init": 0,
    "log": False,
    "flush_cache": True,
    "rotating_count": 1000,
    "metric": 0,
    "csv_filename": "",
    "structured_sparsity": False,
    "json_output": False,
}
_RATES = ("latency(ms)", "tflops(TFlops)", "bandwidth(GB/s)")
_CK_NAMES = {"f16": "fp16", "f32": "fp32", "e4m3": "fp8", "e4m3fnuz": "fp8", "e5m2": "bf8", "e5m2fnuz": "bf8"}
_ORDERS = {"r": "RowMajor", "c": "ColumnMajor"}
_EXAMPLE_SIDE, _RAMP = 256, 13


def write(folder: Path, arch: str | None, device: str | None, dtype: str, layout: str) -> list[Path]:
    """One program for each schedule of the library's GEMM. It builds what a shape needs when it runs."""
    device = devices.requested_device(device)
    if (arch := devices.choose_arch(arch, device)) == "cpu":
        raise ArgumentError("the executables are for one GPU target; name it, as in --arch gfx942")
    folder.mkdir(parents=True, exist_ok=True)
    operands = element_type(dtype, arch)
    shape = (1, 1, _EXAMPLE_SIDE, _EXAMPLE_SIDE)
    a, b, c = (np.empty(shape, x.numpy) for x in (operands, operands, result_type(operands)))
    examples = [x if order == "r" else x.mT for x, order in zip((a, b, c), layout, strict=True)]
    template, paths = library_file("gemm")["gemm"], {}
    for schedule in (name for name in template.schedules if not name.startswith("packed")):  # CK's sweep has no 4 bits
        kernel = template.specialize(*examples, arch=arch, schedule=f"{schedule};")
        name = f"gemm_universal_{_ck_name(operands)}_{layout}_{_traits(kernel)}"
        if name not in paths:
            command = [sys.executable, "-m", __name__, name, arch, device, dtype, layout, schedule]
            path = paths[name] = folder / f"benchmark_{name}"
            path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', encoding="utf-8")
            path.chmod(0o755)
    return list(paths.values())


def _ck_name(dtype: DType) -> str:
    return _CK_NAMES.get(dtype.name, dtype.name)


def _traits(kernel: Kernel) -> str:
    """CK's nearest words for how the kernel runs. Every axis may be ragged, which CK calls padded."""
    lowered = compiler.lower_as_built(*kernel.compiler_inputs)
    plan = next(op.planned for op in lowered.body.find(Dot))
    unit, tile = plan.instruction, [kernel.schedule.constants[name].value for name in ("BM", "BN", "BK")]
    order = 1 if [plan.m, plan.n] == tile[:2] else -1
    waves = (*(plan.wave_grid[0] * unit.waves, plan.wave_grid[1])[::order], 1)
    wave_tile = (*(unit.m // unit.waves, unit.n)[::order], unit.k)
    pipeline = "compv4" if any(buffer.stages > 1 for buffer in lowered.buffers()) else "compv3"
    scheduler = "interwave" if kernel.schedule.groups and kernel.schedule.groups.value > 1 else "intrawave"
    persistent = kernel.arch == "sm_90" and kernel.build.config.persistent_workgroups > 0
    triples = ("x".join(map(str, triple)) for triple in (tile, waves, wave_tile))
    return "_".join([pipeline, "default", scheduler, "True", "True", "True", str(persistent), *triples])


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"takes true or false, not '{text}'")
    return text.lower() in ("true", "1")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"takes an integer from 0 to 2**31 - 1, not '{text}'")
    return int(text)


def _parse(name: str, words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"benchmark_{name}", allow_abbrev=False)
    readers: dict[type, Any] = {bool: _switch, int: _count, str: str}
    for flag, default in _DEFAULTS.items():
        choices = range(3) if flag in ("verify", "init", "metric") else None
        parser.add_argument(
            f"-{flag}", type=readers[type(default)], default=default, choices=choices, metavar=str(default) or "FILE"
        )
    return parser.parse_args(words)


def main(name: str, arch: str, device: str, dtype: str, layout: str, schedule: str, *words: str) -> int:
    """As in CK, a problem that the kernel does not take gives no JSON and the status 0."""
    flags = _parse(name, words)
    try:
        result = _benchmark(Bench(arch, device, dtype, layout), schedule, flags)
        print(json.dumps({"name": name, **result}, indent=1), flush=True)
        if flags.csv_filename:
            row = {"name": name, "device": result["device"], **result["problem"], **result["perf_result"]}
            _append_row(flags.csv_filename, row)
    except ArgumentError as error:
        print(f"{name} does not support this problem: {error.message}", file=sys.stderr)
    except (Error, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _benchmark(bench: Bench, schedule: str, flags: argparse.Namespace) -> dict[str, Any]:
    m, n, k = sizes = Sizes(flags.m, flags.n, flags.k)
    dense = [shape[order == "r"] for shape, order in zip([(m, k), (k, n), (m, n)], bench.layout, strict=True)]
    strides = [getattr(flags, f"stride_{x}") or least for x, least in zip("abc", dense, strict=True)]
    if flags.structured_sparsity:
        raise ArgumentError("ckdsl has no structured sparsity")
    if not all(sizes) or any(stride < least for stride, least in zip(strides, dense, strict=True)):
        raise ArgumentError("a size is 0, or a stride is shorter than its matrix's lines")
    if flags.init:
        # A ramp starts again after a few steps, or it would overflow a narrow type.
        bench.pools[...] = (np.arange(bench.pools.shape[1]) % _RAMP + 1) / 8 if flags.init == 1 else 1
    a, b, c = bench.matrices(sizes, strides)
    call, seconds = bench.run(a, b, c, flags.split_k, schedule)
    if flags.log:
        print(*(f"{kernel.name}: {kernel.resources}" for kernel in call.kernels()), sep="\n", file=sys.stderr)
    if flags.verify:
        checked_error(a, b, c, k if flags.init else math.sqrt(k))
    if not flags.json_output:
        print(f"ckdsl's gemm, schedule {schedule}, on {bench.runner}{', verified' if flags.verify else ''}")
    if bench.timer is None:
        print("ckdsl: this ran once, and its time is the emulator's, not a GPU's", file=sys.stderr)
    else:
        seconds = _seconds(bench, call, flags)
    types = {"a": bench.dtype, "b": bench.dtype, "acc": element_type("fp32", bench.arch), "c": bench.out_dtype}
    problem = {
        "split_k": flags.split_k,
        **sizes._asdict(),
        **{f"stride_{x}": stride for x, stride in zip("abc", strides, strict=True)},
        **{f"dtype_{x}": _ck_name(dtype) for x, dtype in types.items()},
        **{f"layout_{x}": _ORDERS[order] for x, order in zip("abc", bench.layout, strict=True)},
        "structured_sparsity": False,
    }
    performance = dict(zip(_RATES, rates(a, b, c, seconds), strict=True))
    return {"device": bench.runner, "problem": problem, "perf_result": performance}


def _seconds(bench: Bench, call: PlannedCall, flags: argparse.Namespace) -> float:
    assert bench.timer is not None
    repeat, launch = max(flags.repeat, 1), call.resident(bench.timer.gpu)
    for _ in range(flags.warmup):
        launch()
    if flags.timer:
        return bench.timer.race([launch], repeat, flags.flush_cache)[0]
    bench.timer.gpu.synchronize()
    start = time.perf_counter()
    for _ in range(repeat):
        launch()
    bench.timer.gpu.synchronize()
    return float((time.perf_counter() - start) / repeat)


def _append_row(path: str, row: dict[str, Any]) -> None:
    with open(path, "a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(row))
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
