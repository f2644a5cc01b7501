"""The family bwd, as calls of the library."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.fmha import arrays
from ckdsl.fmha.request import Job, Request
from ckdsl.library.attention import attention, attention_varlen
from ckdsl.library.backward import attention_backward, attention_varlen_backward


def backward_job(request: Request) -> Job:
    features, problem, q = request.features, request.problem, request.q
    out, LSE, dO = request.for_backward
    if request.dtype.itemsize == 1:
        raise ArgumentError(f"backward takes fp32, fp16 or bf16, not {features.data_type}")
    k, v = request.keys_and_values("cu_seqlens_k" if features.is_group else "")
    o, do = (request.tensor(name, x, problem.o_shape(), "cu_seqlens_q") for name, x in (("out", out), ("dO", dO)))
    lse = arrays.cast("LSE", LSE, np.float32)
    if lse.shape != (rows := q.view.shape[q.is_packed : 3]):
        raise ArgumentError(f"'LSE' has the shape {lse.shape}, and this problem needs {rows}")

    operands = [request.operand(tensor) for tensor in (do, q, k, v, o)]
    operands.append(lse if q.is_packed else request.rows_to_library(lse))
    starts = [request.starts("cu_seqlens_q", q), request.starts("cu_seqlens_k", k)] if features.is_group else []
    options = request.options(wants_dbias=features.dbias) | request.indices("seqlens_k")
    wanted = {"deterministic": features.deterministic, "dbias": features.dbias, "dsink": features.sink}
    backward = attention_varlen_backward if features.is_group else attention_backward
    call = partial(backward, *operands, *starts, **options, **wanted)

    def collect(results: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {
            "output": (q.alike(results["dq"]), k.alike(results["dk"]), v.alike(results["dv"])),
            "dbias": _dbias(request, results["dbias"]) if features.dbias else None,
            "dsink": results.get("dsink"),
            "randval": request.rows_to_caller(results.get("store_randval")),
        }

    if not features.store_randval:
        return Job((call,), collect)
    # Backward draws the forward's bytes, and only the forward stores them.
    options |= {"tile": None, "pipeline": "qr", "store_randval": True, "max_seqlen_k": problem.seqlen_k}
    forward = attention_varlen if features.is_group else attention
    return Job((call, partial(forward, *operands[1:4], *starts, **options)), collect)


def _dbias(request: Request, written_out: np.ndarray) -> np.ndarray:
    """Summed back to the shape of the caller's bias."""
    dbias = request.rows_to_caller(written_out)
    assert dbias is not None
    if "bias" in request.keywords:
        shape = np.shape(request.keywords.get("bias"))
        summed = tuple(axis for axis, extent in enumerate((1, 1, 1, 1, *shape)[-dbias.ndim :]) if extent == 1)
        dbias = dbias.astype(np.float32).sum(summed).reshape(shape).astype(dbias.dtype)
    return arrays.widened(dbias)
