"""The host's time for a warm call, beside the launch of a Triton kernel with the same tensors, sizes and strides."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch

from ckdsl.bench.attention import Forward, Shape
from ckdsl.bench.case import Goal, Limit, Tensor, Trial, Work, checked_error, normal
from ckdsl.bench.products import Product
from ckdsl.bench.variants import functions

HOST = Goal("host time", 1.0)


def _add(device: str) -> tuple[Trial, Callable[[], tuple[object, ...]]]:
    x, y, z = (normal([1000], device, torch.float32) for _ in range(3))

    def check(got: Tensor) -> float:
        return checked_error("z", got, x.double() + y.double(), 1e-6)

    trial = Trial(partial(functions()["add"], x, y, z=z), [z], check, 0, "", lambda: lambda: None)
    return trial, lambda: (x, y, z, len(x), 1024)


def _gemm(device: str) -> tuple[Trial, Callable[[], tuple[object, ...]]]:
    trial = Product(128, 128, 128).trial(device)
    (a, b), (c,) = trial.call.args, trial.outputs
    return trial, lambda: (a, b, c, *c.shape, len(b), *a.stride(), *b.stride(), *c.stride())


def _attention(device: str) -> tuple[Trial, Callable[[], tuple[object, ...]]]:
    trial = Forward(Shape(1, 2, 128, 128)).trial(device)
    (q, k, v), (o,) = trial.call.args, trial.outputs
    return trial, lambda: (
        *(q, k, v, o, *q.shape[1:3], k.shape[2]),
        *(*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *o.stride()[:3], 1.0),
    )


CALLS = {"add": _add, "gemm": _gemm, "attention": _attention}


@dataclass(frozen=True)
class Launch:
    name: str
    goals: ClassVar[tuple[Goal, ...]] = (HOST,)
    limit: ClassVar[Limit] = "host"

    def trial(self, device: str) -> Trial:
        trial, arguments = CALLS[self.name](device)

        def make_baseline() -> Work:
            kernel = getattr(importlib.import_module("ckdsl.bench.triton_baselines"), self.name)

            def launch() -> None:
                kernel[(1,)](*arguments())

            return launch

        return replace(trial, baseline_name="Triton", make_baseline=make_baseline)
