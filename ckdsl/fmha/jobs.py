"""The job of any family, and the example jobs whose kernels make up a library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckdsl.fmha.append import append_job
from ckdsl.fmha.backward import backward_job
from ckdsl.fmha.features import Features
from ckdsl.fmha.forward import forward_job
from ckdsl.fmha.keywords import Keywords
from ckdsl.fmha.records import FmhaProblem
from ckdsl.fmha.request import Job, Request


def make_job(features: Features, problem: FmhaProblem, keywords: Keywords, tensors: Sequence[object]) -> Job:
    make = {"bwd": backward_job, "appendkv": append_job}.get(features.api, forward_job)
    job = make(Request(features, problem, keywords, tensors))
    keywords.check_all_read(features)
    return job


def example_jobs(features: Features) -> Iterator[Job]:
    """Between them, they need every kernel that any lengths, or any number of splits or of sink tokens, can need."""
    has_rows_of_keys = features.bias == "bias" or features.dbias or features.vlayout == "c"
    settings: list[Mapping[str, Any]] = [{}]
    if features.sink and features.mask != "no" and features.api != "appendkv":
        settings.append({"sink_tokens": 1})
    if features.api == "splitkv":
        settings += [{**setting, "num_splits": 1} for setting in settings]
    for keys in (32, 33) if has_rows_of_keys else (32,):  # such rows are aligned, or not
        problem = FmhaProblem(2, 2, 2, 32, keys, features.hdim_q, features.hdim_v)
        q, k, v, o = (problem.q_shape(), problem.k_shape(), problem.v_shape(), problem.o_shape())
        tensors = [np.zeros(shape) for shape in (q, k, v, o, o[:3], o)]
        for setting in settings:
            yield make_job(features, problem, Keywords(setting), tensors)
