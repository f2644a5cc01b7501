"""What forward, backward and appending share: a run's arrays, and its options in the library's terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from ckdsl.deploy.library import Library
from ckdsl.errors import ArgumentError
from ckdsl.fmha import arrays
from ckdsl.fmha.arrays import Tensor, cast
from ckdsl.fmha.features import DATA_TYPES, Features, switch
from ckdsl.fmha.keywords import Keywords
from ckdsl.fmha.records import FmhaProblem
from ckdsl.library.planner import integer
from ckdsl.library.scores import alibi_slopes
from ckdsl.runtime.execute import PlannedCall

DROP_RATE, DROP_SEED = 0.2, 1  # the dispatcher's
# These stand in for missing data. They keep a feature's work in the kernel, and change no result.
LOOSE_CAP = 2.0**20
WIDE_BOUND = 2**30


@dataclass(frozen=True)
class Job:
    calls: tuple[partial[Any], ...]  # of the library's functions; only the first is timed
    # From the calls' results by name, to fields of an FmhaResult.
    collect: Callable[[Mapping[str, np.ndarray]], dict[str, Any]]

    def plans(self, library: Library | None = None) -> Iterator[PlannedCall]:
        """With a library, the plans launch its kernels, or raise `MissingKernel`."""
        for call in self.calls:
            function: Any = call.func
            yield (function if library is None else library.function(function)).plan(*call.args, **call.keywords)


class Request:
    def __init__(self, features: Features, problem: FmhaProblem, keywords: Keywords, tensors: Sequence[object]) -> None:
        """`tensors` are Q, K and V, and for backward also O, LSE and dO."""
        for field in fields(FmhaProblem):
            integer(field.name, getattr(problem, field.name))
        self.features, self.problem, self.keywords = features, problem, keywords
        self.dtype = arrays.element_type(DATA_TYPES[features.data_type][0], features.arch, tensors[:3])
        self._is_bhsd = switch("perm", keywords.get("perm", 1))
        Q, self.K, self.V, *self.for_backward = tensors
        self.q = self.tensor("Q", Q, problem.q_shape(), "cu_seqlens_q")

    def tensor(
        self, name: str, given: object, shape: tuple[int | None, ...], starts: str = "", by_columns: bool = False
    ) -> Tensor:
        """The layout that the keywords state comes first, and BHSD serves if the shape fits only that."""
        layouts = ["BHSD"] if self._is_bhsd else ["BSHD", "BHSD"]
        if by_columns:
            layouts.insert(0, "BHDS" if self._is_bhsd else "BDHS")
        if starts in self.keywords:
            layouts, shape = [*(axes[1:] for axes in layouts), "SHD"], (1, shape[1], None, shape[3])
        return Tensor.of(name, cast(name, given, self.dtype), shape, layouts)

    def keys_and_values(self, starts: str = "", any_length: bool = False) -> tuple[Tensor, Tensor]:
        batch, heads, tokens, size = self.problem.k_shape()
        by_columns = "is_v_rowmajor" in self.keywords and self.features.vlayout == "c"
        k = self.tensor("K", self.K, (batch, heads, None if any_length else tokens, size), starts)
        v = self.tensor("V", self.V, (batch, heads, k.view.shape[2], self.problem.hdim_v), starts, by_columns)
        return k, v

    def operand(self, tensor: Tensor) -> np.ndarray:
        return tensor.packed if self.features.is_group else tensor.view

    def starts(self, name: str, tensor: Tensor) -> np.ndarray:
        """Where each sequence of a group begins."""
        if tensor.is_packed:
            return arrays.indices(name, self.keywords.get(name))
        return arrays.prefix_sums(np.full(len(tensor.view), tensor.view.shape[2]))

    def indices(self, *names: str) -> dict[str, np.ndarray]:
        return {name: arrays.indices(name, self.keywords.get(name)) for name in names if name in self.keywords}

    def rows_to_library(self, array: np.ndarray) -> np.ndarray:
        """An array that begins [entries, heads, rows]."""
        return arrays.pack_rows(array) if self.features.is_group else array

    def rows_to_caller(self, array: np.ndarray | None) -> np.ndarray | None:
        if array is None or not self.features.is_group or self.q.is_packed:
            return array
        return arrays.unpack_rows(array, self.problem.batch, self.problem.seqlen_q)

    def options(self, wants_dbias: bool = False) -> dict[str, Any]:
        """The options that forward and backward share."""
        features, given, heads = self.features, self.keywords, self.problem.nhead_q
        # Debugging checks lengths and tables on a GPU too. Timed launches go without it.
        options = {"arch": features.arch, "debug": True, "tile": features.tile}
        options |= {"scale": given.get("scale", self.problem.scale)} | self._mask() | self.indices("seqlens_q")
        if wants_dbias or features.bias == "bias" or "bias" in given:
            options["bias"] = self._bias(wants_dbias)
        if features.bias == "alibi" or "alibi" in given:
            options["alibi"] = cast("alibi", given.get("alibi", alibi_slopes(heads)), np.float32)
        if features.logits:
            options["softcap"] = given.get("softcap", LOOSE_CAP)
        if features.sink:
            options["sink_logits"] = cast("sink_logits", given.get("sink_logits", [-np.inf] * heads), np.float32)
        options |= {"seed": given.get("seed", DROP_SEED), "offset": given.get("offset")}
        if features.dropout:
            options["dropout"] = given.get("dropout", DROP_RATE)
        return options

    def _mask(self) -> dict[str, Any]:
        features, sink_tokens = self.features, self.keywords.get("sink_tokens")
        if features.mask == "no":
            return {}
        window = self.keywords.window or (-1, 0)
        if features.mask == "generic" or features.sink:  # so that one build serves every window
            window = WIDE_BOUND if window[0] < 0 else window[0], WIDE_BOUND if window[1] < 0 else window[1]
        return {"mask": features.mask, "window": window, "sink_tokens": sink_tokens}

    def _bias(self, has_gradient: bool) -> np.ndarray:
        """With its rows and columns written out, so that how it broadcasts never calls for another build."""
        dtype = self.dtype if self.dtype.itemsize > 1 else np.dtype(np.float32)
        entries, heads, rows, _ = self.q.view.shape
        bias = cast("bias", self.keywords.get("bias", np.zeros((entries, heads, 1, 1)) if has_gradient else 0), dtype)
        shape = (1, 1, 1, 1, *bias.shape)[-4:]
        columns = shape[3] if self.q.is_packed and shape[3] > 1 else self.problem.seqlen_k
        full = (entries, heads, rows, columns)
        if bias.ndim > 4 or any(have not in (1, want) for have, want in zip(shape, full, strict=True)):
            raise ArgumentError(f"'bias' has the shape {bias.shape}, which does not broadcast to {full}")
        stored = (entries if self.features.is_group else shape[0], shape[1], rows, columns)
        return self.rows_to_library(np.broadcast_to(bias, stored).copy())
