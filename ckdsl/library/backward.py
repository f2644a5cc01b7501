"""Attention backward, over a batch and over packed sequences."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import F32
from ckdsl.library import forward, masks, pipelines, scores
from ckdsl.library.backward_splits import MOST_SPLITS, Walk, choose_splits
from ckdsl.library.blocks import take_blocks, within_block
from ckdsl.library.costs import Gpu, coarse
from ckdsl.library.function import LibraryFunction
from ckdsl.library.layouts import BATCH, GROUP, GROUP_STATISTICS, AxisOrder, Keys, take_lengths, take_starts
from ckdsl.library.options import Options
from ckdsl.library.planner import FLOATS, WIDE_FLOATS, Arguments, Planner, flag, integer, real
from ckdsl.library.sources import tile_of
from ckdsl.runtime.arrays import is_array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import estimate
from ckdsl.targets import TARGETS, Target

# The forward's options that bear on gradients, or that are only hints.
_SHARED = (
    *("scale", "mask", "window", "sink_tokens", "softcap", "bias", "alibi", "sink_logits"),
    *("score_fn", "mask_fn", "keys_fn", "dropout", "seed", "offset", "seqlens_q", "max_seqlen_q", "max_seqlen_k"),
    *("blocks_by_rows", "blocks_by_keys", "block_size"),
    *("tile", "num_splits", "arch", "device", "debug"),
)
# These hold one number for each row, so their alignment is not worth a build.
_ALWAYS_GENERAL = ("lse", "dlse", "blocks")
STATS = 4  # as in backward.ckd


@dataclass
class BackwardOptions(Options):
    """The options beyond the forward's. docs/backward.md describes them."""

    seqlens_k: Any = None
    deterministic: bool = False
    atomics: bool | None = None
    slope_fn: Any = None
    gradient_fn: Any = None
    dlse: Any = None
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dbias: Any = False
    dsink: Any = False


_KNOWN = {*_SHARED, *inspect.get_annotations(BackwardOptions)}


@LibraryFunction
def attention_backward(do: Any, q: Any, k: Any, v: Any, o: Any, lse: Any, **given: Any) -> PlannedCall:
    """(dq, dk, dv) for `o, lse = attention(q, k, v, return_lse=True)` under the same options."""
    options = BackwardOptions.of("attention_backward", given, _KNOWN)
    return _Backward(options, (do, q, k, v, o, lse), None).plan()


@LibraryFunction
def attention_varlen_backward(
    do: Any, q: Any, k: Any, v: Any, o: Any, lse: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **given: Any
) -> PlannedCall:
    """(dq, dk, dv) for `attention_varlen`."""
    options = BackwardOptions.of("attention_varlen_backward", given, _KNOWN)
    return _Backward(options, (do, q, k, v, o, lse), (cu_seqlens_q, cu_seqlens_k)).plan()


class _Backward:
    """Plans one call. Views are in the kernels' form, [entries, heads, tokens, ...]."""

    def __init__(self, options: BackwardOptions, tensors: tuple[Any, ...], starts: tuple[Any, Any] | None) -> None:
        self.options = options
        self.query_axes = queries = GROUP.renamed("H", "total_q") if starts else BATCH.renamed("H", "Sq")
        self.key_axes = keys = GROUP.renamed("Hk", "total_k") if starts else BATCH.renamed("Hk", "Sk")
        self.lse_axes = statistics = GROUP_STATISTICS.renamed("H", "total_q") if starts else queries
        self.planner = planner = Planner(tensors, options.arch, options.device, options.debug)
        do, q, k, v, o, lse = tensors
        self.q = queries.rows(planner.take("q", q, f"{queries.axes} D", WIDE_FLOATS))
        self.k = keys.rows(planner.take("k", k, f"{keys.axes} D", [self.q.dtype]))
        self.v = keys.rows(planner.take("v", v, f"{keys.axes} Dv", [self.q.dtype]))
        self.o = queries.rows(planner.take("o", o, f"{queries.axes} Dv", WIDE_FLOATS))
        self.do = queries.rows(planner.take("do", do, f"{queries.axes} Dv", [self.q.dtype]))
        self.lse = statistics.rows(planner.take("lse", lse, statistics.axes, [F32]))
        forward.check_operands(planner, self.q, Keys(self.k, self.v, 0, 0))
        self.rows: Arguments = {
            "starts_q": starts and take_starts(planner, "cu_seqlens_q", starts[0]),
            "lengths_q": take_lengths(planner, "seqlens_q", options.seqlens_q),
        }
        self.keys: Arguments = {
            "starts_k": starts and take_starts(planner, "cu_seqlens_k", starts[1]),
            "lengths_k": take_lengths(planner, "seqlens_k", options.seqlens_k),
        }
        is_square = partial(masks.is_square, planner, self.rows | self.keys, self.q.shape[2], self.k.shape[2])
        if options.score_fn is None and (options.slope_fn is not None or options.gradient_fn is not None):
            raise ArgumentError("'slope_fn' and 'gradient_fn' differentiate 'score_fn', which is not given")
        self.constants, self.arguments = scores.user_functions(planner, options)
        self.constants |= pipelines.tile_constants(options.tile)
        self.blocks: dict[bool, View] = {}  # by whether they are listed by keys
        if options.block_size is not None:
            lengths = [None if any(x.values()) else of.shape[2] for x, of in ((self.rows, self.q), (self.keys, self.k))]
            self.blocks[False], self.blocks[True], self.constants["BLOCK"] = take_blocks(planner, options, *lengths)
        self.arguments |= {
            "q": self.q,
            "k": self.k,
            "v": self.v,
            "do": self.do,
            **self.rows,
            **self.keys,
            **masks.band(options.mask, options.window, options.sink_tokens, is_square),
            **scores.score_arguments(planner, options, self.q.shape[:3], self.k.shape[2], starts is None),
            **scores.dropout_arguments(planner, options),
            "scale": self.q.shape[-1] ** -0.5 if options.scale is None else real("scale", options.scale),
        }

    def plan(self) -> PlannedCall:
        self._add_statistics()
        return self.planner.finish(*self._add_dq_dk_dv(), self._add_dbias(), self._add_dsink())

    def _add_statistics(self) -> None:
        planner, statistics = self.planner, self.lse_axes
        dlse = planner.optional("dlse", self.options.dlse, statistics.axes, [F32])
        self.arguments["stats"] = stats = planner.make("stats", F32, (*self.lse.shape, STATS))
        rows: Arguments = {"do": self.do, "o": self.o, "lse": self.lse, "dlse": dlse and statistics.rows(dlse)}
        self._launch("dot_do_o", {}, rows | {"stats": stats})
        self._walk("shares", {"stats": None, "new_stats": stats})

    def _add_dq_dk_dv(self) -> tuple[View, View, View]:
        dq = self._gradient("dq", self.options.dq, self.query_axes, "D", self.rows)
        dk = self._gradient("dk", self.options.dk, self.key_axes, "D", self.keys)
        dv = self._gradient("dv", self.options.dv, self.key_axes, "Dv", self.keys)
        if not self._uses_atomics():
            # The scores are made twice, which needs no memory and no order among programs.
            self._walk_keys(dk, dv, None)
            self._walk("rows", {"dq": dq})
        else:
            dq_sum = self.planner.make("dq_sum", F32, dq.shape, 0.0)
            self._walk_keys(dk, dv, dq_sum)
            self._launch("convert_dq", {}, {"dq_sum": dq_sum, "dq": dq, "scale": self.arguments["scale"], **self.rows})
        return dq, dk, dv

    def _uses_atomics(self) -> bool:
        options, target = self.options, TARGETS.get(self.planner.arch)
        is_deterministic = flag("deterministic", options.deterministic)
        if options.atomics is None:
            return not (is_deterministic or (target and (target.slow_atomics or self._crowds_out_dq(target))))
        if flag("atomics", options.atomics) and is_deterministic:
            raise ArgumentError("'atomics' add in no fixed order, so they do not go with 'deterministic'")
        return bool(options.atomics)

    def _crowds_out_dq(self, target: Target) -> bool:
        channels = self.q.shape[3] + self.v.shape[3]
        if target.async_dots:
            # Large heads leave no registers for a tile of keys that is long enough to hide the atomics.
            return bool(self.q.dtype.size == 2 and channels > 256)
        # Where each operand takes twice the registers, dQ would spill beside dropout's bits and a bias.
        is_doubled = target.instructions[0].repeats_halves
        return bool(is_doubled and "drop_rate" in self.arguments and "bias" in self.arguments and channels > 128)

    def _walk_keys(self, dk: View, dv: View, dq_sum: View | None) -> None:
        planner, sizes, asked = self.planner, self.planner.sizes, self.options.num_splits
        differs_by_head = self.options.keys_fn is not None or (self.blocks and sizes["Hk"] % sizes["mask_H"])
        # Each iteration is then of another head. Only TMA makes its addresses for nothing.
        is_free = Gpu.of(planner.arch, planner.processors).target.has_tma
        together = is_free and estimate(sizes["H"]) > estimate(sizes["Hk"]) and not differs_by_head
        splits = (asked is not None and integer("num_splits", asked, 0, MOST_SPLITS)) or self._splits(
            dq_sum is not None
        )
        parts = totals = {"dk": dk, "dv": dv}
        if splits > 1:
            parts = {
                name: planner.make(f"{name}_parts", x.dtype, (splits * x.shape[0], *x.shape[1:]))
                for name, x in totals.items()
            }
        self._walk("keys", {**parts, "dq_sum": dq_sum}, TOGETHER=together, SPLIT=splits > 1)
        for name in totals if splits > 1 else ():
            self._launch("add_parts", {}, {"parts": parts[name], "total": totals[name], **self.keys})

    def _splits(self, has_dq: bool) -> int:
        planner, bounds = self.planner, (self.arguments["left"], self.arguments["right"])
        batch, group = coarse(planner.sizes["B"], 1), coarse(planner.sizes["H"] // planner.sizes["Hk"], 1)
        queries, keys = (coarse(x.shape[0] * x.shape[2] // max(batch, 1), 64) for x in (self.q, self.k))
        walk = Walk(
            groups=batch * coarse(planner.sizes["Hk"], 1),
            group=group,
            queries=queries,
            keys=keys,
            sizes=(int(self.q.shape[3]), int(self.v.shape[3])),
            itemsize=self.q.dtype.size,
            tile=self._tile("keys"),
            has_dq=has_dq,
            is_triangle=sum(bound is not None for bound in bounds) == 1,
            is_sparse=bool(self.blocks) or self.options.keys_fn is not None,
            is_ragged=any(self.rows.values()),
        )
        return choose_splits(walk, Gpu.of(planner.arch, planner.processors))

    def _tile(self, owns: str) -> tuple[int, int]:
        sizes = {"T": self.q.dtype, "D": int(self.q.shape[3]), "DV": int(self.v.shape[3])}
        tile = self.options.tile or tile_of(
            "backward", "dq_dk_dv", self._schedule(owns), self.planner.arch, OWNS=owns, **sizes
        )
        return within_block(tile, self.options.block_size)

    def _schedule(self, owns: str) -> str | None:
        return "low" if owns == "keys" and "drop_rate" in self.arguments else None

    def _gradient(self, name: str, given: object, layout: AxisOrder, size: str, sequences: Arguments) -> View:
        """The kernels leave what lies outside every sequence alone, so a new array that may have any starts at 0."""
        fill = 0.0 if any(sequences.values()) else None
        return layout.rows(self.planner.output(name, given, f"{layout.axes} {size}", self.q.dtype, fill))

    def _add_dbias(self) -> View | None:
        if not _is_wanted("dbias", self.options.dbias, "bias", self.options.bias):
            return None
        planner, bias = self.planner, self.arguments["bias"]
        assert isinstance(bias, View)
        shape = planner.arrays["bias"].shape
        if not is_array(self.options.dbias):
            dbias = planner.make("dbias", bias.dtype, shape, 0.0 if self.rows["starts_q"] else None)
        elif (dbias := planner.take("dbias", self.options.dbias, None, FLOATS)).shape != shape:
            raise ArgumentError(f"'dbias' must have the shape of 'bias', {shape}, not {dbias.shape}")
        dbias = dbias.broadcast((1, 1, 1, 1, *shape)[-4:])
        is_summed = [have != full for have, full in zip(dbias.shape, bias.shape, strict=True)]
        self._walk("bias", {"dbias": dbias}, SUM_ROWS=is_summed[2], SUM_KEYS=is_summed[3])
        return dbias

    def _add_dsink(self) -> View | None:
        if not _is_wanted("dsink", self.options.dsink, "sink_logits", self.options.sink_logits):
            return None
        dsink = self.planner.output("dsink", self.options.dsink if is_array(self.options.dsink) else None, "H", F32)
        needed = {name: self.arguments.get(name) for name in ("sink_logits", "stats")}
        self._launch("sink_gradient", {}, needed | self.rows | {"dsink": dsink})
        return dsink

    def _walk(self, owns: str, results: Arguments, **constants: object) -> None:
        if self.blocks:
            constants |= dict(zip(("BM", "BN"), self._tile(owns), strict=True))
            results = results | {"blocks": self.blocks[owns == "keys"]}
        self._launch(
            "dq_dk_dv", {**self.constants, "OWNS": owns, **constants}, self.arguments | results, self._schedule(owns)
        )

    def _launch(
        self, kernel: str, constants: Mapping[str, object], arguments: Arguments, schedule: str | None = None
    ) -> None:
        general = tuple(name for name in _ALWAYS_GENERAL if arguments.get(name))
        self.planner.launch("backward", kernel, schedule, {**constants, "general": general}, arguments)


def _is_wanted(name: str, request: object, source_name: str, source: object) -> bool:
    wanted = is_array(request) or flag(name, request)
    if wanted and source is None:
        raise ArgumentError(f"'{name}' is the gradient of '{source_name}', which is not given")
    return wanted
