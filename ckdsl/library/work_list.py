"""Plans the launches around a ragged batch: kernels/work_list.ckd before it, and `combine_listed` after."""

from __future__ import annotations

import math

from ckdsl.ir.types import F32, I32
from ckdsl.library.pipelines import FEWEST_KEYS, Choice
from ckdsl.library.planner import Arguments, Planner
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import minimum

ITEMS_PER_PROCESSOR = 2
KEYS_PER_ROW = 8  # of its tile, that an item must have to be worth merging
SEGMENT = 2048  # keys. Batch-invariant bits depend on it
SEGMENT_SLOTS = 1 << 16  # rows of partial results, for all heads
COMBINERS_PER_PROCESSOR = 16
# A row of partial results holds its sums, its peak and its total, and is padded to keep its alignment.
PARTIAL_EXTRAS = 4
_FOR_LIST = (
    *("starts_q", "lengths_q", "skip_up_to", "starts_k", "lengths_k", "page_starts", "last_page_lengths"),
    *("top_left", "left", "right", "sink_tokens"),
)
_FOR_COMBINE = ("starts_q", "lengths_q", "sink_logits", "o", "lse")


def launch_listed(
    planner: Planner, choice: Choice, constants: dict[str, object], arguments: Arguments, capacity: int
) -> None:
    """No sequence has more keys than `capacity`."""
    rows = choice.rows
    q, sizes, segment = arguments["q"], planner.sizes, constants.get("SEGMENT")
    assert isinstance(q, View)
    batch, units = sizes["B"], sizes["Hk" if constants["PACK"] else "H"]
    per_token, tokens = sizes["H"] // units, q.shape[2]
    # The same bounds as `count_tiles`, and then as the kernel's division of the batch.
    tiles = tokens * per_token // rows + batch if arguments["starts_q"] else -(-tokens * per_token // rows) * batch
    shares = ITEMS_PER_PROCESSOR * choice.resident * planner.processors // units + 1
    slots = SEGMENT_SLOTS // units + 1 if segment else shares * minimum(rows, tokens * per_token)
    items = planner.make("items", I32, (1 + tiles + shares * (2 if segment else 1), 8))
    merges = planner.make("merges", I32, (1 + slots // 2, 4))
    pieces = planner.make("pieces", F32, (units, slots, sizes["Dv"] + PARTIAL_EXTRAS))

    listing: Arguments = {name: arguments.get(name) for name in _FOR_LIST}
    listing |= {"batch": batch, "Nq": tokens, "Nk": capacity, "rows_per_token": per_token}
    listing |= {"shares": shares, "fewest_keys": FEWEST_KEYS, "keys_per_row": KEYS_PER_ROW, "slots": slots}
    shape = {"BM": rows, "PAGE": constants["PAGE"], "SEGMENT": segment}
    planner.launch("attention", "list_work", None, shape, listing | {"items": items, "merges": merges})

    listed: Arguments = {"items": items, "pieces": pieces}
    planner.launch("attention", "attention", choice.schedule, constants | {"BM": rows}, arguments | listed)

    final: Arguments = {name: arguments.get(name) for name in _FOR_COMBINE}
    final |= {
        "pieces": pieces,
        "merges": merges,
        "programs": minimum(COMBINERS_PER_PROCESSOR * planner.processors, math.prod(q.shape[:3])),
    }
    form = {"PACK": constants["PACK"], "IN_ORDER": bool(segment), "general": ("lse",)}
    planner.launch("attention", "combine_listed", "in_order" if segment else None, form, final)
