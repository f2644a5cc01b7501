"""The host's time for a warm call, beside the launch of a Triton kernel with the same tensors, sizes and strides."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ckdsl.bench.attention import Shape, forward
from ckdsl.bench.case import Case, Goal, Trial, Work, checked_error, normal
from ckdsl.bench.models import Model
from ckdsl.bench.products import product
from ckdsl.bench.variants import functions

HOST = Goal("host time", 1.0)


def _add(device: str) -> tuple[Trial, Callable[[], tuple[object, ...]]]:
    x, y, z = (normal([1000], device, torch.float32) for _ in range(3))
    check = partial(checked_error, "z", expected=x.double() + y.double(), bound=1e-6)
    trial = Trial(partial(functions()["add"], x, y, z=z), [z], check, 0, "", lambda: lambda: None)
    return trial, lambda: (x, y, z, len(x), 1024)


def _gemm(device: str) -> tuple[Trial, Callable[[], tuple[object, ...]]]:
    trial = product(128, 128, 128).trial(device)
    (a, b), (c,) = trial.call.args, trial.outputs
    return trial, lambda: (a, b, c, *c.shape, len(b), *a.stride(), *b.stride(), *c.stride())


def _attention(device: str) -> tuple[Trial, Callable[[], tuple[object, ...]]]:
    trial = forward(Shape(Model("tiny", 2, 2, 128, 128, is_causal=False), 1, 128)).trial(device)
    (q, k, v), (o,) = trial.call.args, trial.outputs
    trial = replace(trial, call=partial(trial.call.func, q, k, v, out=o), make_operator=None)
    return trial, lambda: (
        *(q, k, v, o, *q.shape[1:3], k.shape[2]),
        *(*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *o.stride()[:3], 1.0),
    )


CALLS = {"add": _add, "gemm": _gemm, "attention": _attention}


def launch(name: str) -> Case:
    def trial(device: str) -> Trial:
        ours, arguments = CALLS[name](device)

        def make_baseline() -> Work:
            kernel = getattr(importlib.import_module("ckdsl.bench.triton_baselines"), name)

            def work() -> None:
                kernel[(1,)](*arguments())

            return work

        return replace(ours, baseline_name="Triton", make_baseline=make_baseline)

    return Case(name, (HOST,), trial, "host")
