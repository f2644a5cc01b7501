"""ckdsl worker"""

from __future__ import annotations

import functools
import json
import sys
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import click
import numpy as np

from ckdsl.cli import verbose
from ckdsl.errors import ArgumentError, Error, one_of
from ckdsl.fmha import FmhaProblem, FmhaResult, FmhaRunner
from ckdsl.fmha.config_json import as_object, parse_json
from ckdsl.fmha.features import APIS
from ckdsl.library.planner import integer
from ckdsl.runtime.driver import find_gpu

# The runner's name for each key of `cfg`.
_SHARED = {"data_type": "data_type", "mask_int": "mask_type", "bias_int": "bias_type", "has_dropout": "has_dropout"}
_FORWARD = ("api_family", "has_lse", "has_logits", "has_sink", "has_skip", "page_size", "kv_layout", "kv_lookup")
_BACKWARD = {"has_dbias": "has_dbias", "deterministic": "is_deterministic", "is_store_randval": "is_store_randval"}
_INPUTS = ("Q", "K", "V", "out", "LSE", "dO")
_SEED, _SPREAD = 42, 0.1


@click.command("worker")
@click.option(
    "--save",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write each item's inputs and results there, as IDX.npz.",
)
@verbose
def command(save: Path | None) -> None:
    """Time FMHA libraries for CK's sweeps: one JSON document on stdin, and a line of JSON for each of its items."""
    document = as_object("the input", parse_json(sys.stdin.buffer.read(), "the input"))
    items = document.get("items", [document])
    if not isinstance(items, list):
        raise ArgumentError("'items' must be a list")
    if save is not None:
        save.mkdir(parents=True, exist_ok=True)
    for index, item in enumerate(items):
        try:
            inputs, result = _run(as_object("an item", item))
        except Error as error:
            inputs, result = (), FmhaResult(False, error=str(error))
        if result.success:
            if save is not None:
                _save(save / f"{index}.npz", inputs, result)
            line = {"ms": result.time_ms, "tflops": result.tflops, "device": result.device}
        else:
            line = {"error": result.error}
        click.echo(json.dumps({"idx": index, "ok": result.success, **line}))
        if not result.success and (gpu := find_gpu()):
            gpu.synchronize()  # after a fault this ends the worker, and its parent tries the rest in a new one


def _run(item: dict[str, Any]) -> tuple[tuple[np.ndarray, ...], FmhaResult]:
    shape, cfg = as_object("'shape'", item.get("shape")), as_object("'cfg'", item.get("cfg", {}))
    problem = FmhaProblem(*(integer(field.name, shape.get(field.name)) for field in fields(FmhaProblem)))
    path = item.get("so_path", cfg.get("so_path"))
    if not isinstance(path, str):
        raise ArgumentError("'so_path' must name a library, in the item or in its 'cfg'")
    runner = FmhaRunner.from_library(path)

    is_backward = cfg.get("api_family", APIS[runner.config.family]) == "bwd"
    names = _SHARED | (_BACKWARD if is_backward else {key: key for key in _FORWARD})
    keywords = {name: cfg[key] for key, name in names.items() if key in cfg}
    if "mode" in cfg:
        keywords["is_group_mode"] = one_of("mode", cfg["mode"], ("batch", "group")) == "group"
    inputs = _inputs(astuple(problem), shape.get("dtype") == "fp32", is_backward)
    run: Any = runner.run_bwd if is_backward else runner.run
    return inputs, run(*inputs, problem, **keywords)


@functools.lru_cache(maxsize=1)  # a sweep sends each shape many times in a row
def _inputs(sizes: tuple[int, ...], is_fp32: bool, is_backward: bool) -> tuple[np.ndarray, ...]:
    problem, generator = FmhaProblem(*sizes), np.random.RandomState(_SEED)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        return (_SPREAD * generator.standard_normal(shape)).astype(np.float32 if is_fp32 else np.float16)

    try:
        inputs = draw(problem.q_shape()), draw(problem.k_shape()), draw(problem.v_shape())
        if not is_backward:
            return inputs
        out = draw(problem.o_shape())
        return *inputs, out, generator.standard_normal(out.shape[:3]).astype(np.float32), draw(out.shape)
    except (MemoryError, ValueError):
        raise ArgumentError(f"there is no memory for the inputs of {problem}") from None


def _save(path: Path, inputs: tuple[np.ndarray, ...], result: FmhaResult) -> None:
    arrays: dict[str, Any] = {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}
    if isinstance(result.output, tuple):
        arrays |= dict(zip(("dQ", "dK", "dV"), result.output, strict=True))
    arrays |= zip(_INPUTS, inputs, strict=False)
    np.savez(path, **arrays)
