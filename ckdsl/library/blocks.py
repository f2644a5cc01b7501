"""Block masks: which blocks of the scores attention visits, and in which of those it calls `mask_fn`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import I32, U8, cdiv
from ckdsl.library import scores
from ckdsl.library.function import LibraryFunction
from ckdsl.library.options import Options
from ckdsl.library.planner import Arguments, Planner, integer
from ckdsl.runtime.arrays import is_array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.host_copies import copy_beside, home_of
from ckdsl.runtime.plan import View

FULL, PARTIAL = 1, 2  # as in blocks.ckd
GRAIN, LARGEST_BLOCK = 16, 1024

Block = tuple[int, int]


@dataclass(frozen=True, eq=False)
class BlockMask:
    """What `block_mask` gives. kernels/blocks.ckd describes the lists."""

    by_rows: Any  # [B, H, blocks of rows, 1 + blocks of keys]
    by_keys: Any  # and the reverse, for the backward
    block: Block
    _copies: dict[object, BlockMask] = field(default_factory=dict, repr=False)

    def to(self, array: Any) -> BlockMask:
        """The same mask, in arrays of the kind and on the device of `array`. Each copy is made once."""
        if (home := home_of(array)) == home_of(self.by_rows):
            return self
        if home not in self._copies:
            self._copies[home] = BlockMask(
                copy_beside(self.by_rows, array), copy_beside(self.by_keys, array), self.block
            )
        return self._copies[home]

    def options_beside(self, array: Any) -> dict[str, Any]:
        mask = self.to(array)
        return {"blocks_by_rows": mask.by_rows, "blocks_by_keys": mask.by_keys, "block_size": self.block}


def block_mask(
    mask_fn: Any = None,
    B: int | None = None,
    H: int | None = None,
    Sq: int | None = None,
    Sk: int | None = None,
    block: int | Block = 128,
    arch: str | None = None,
    *,
    counts: Any = None,
    indices: Any = None,
    full_counts: Any = None,
    full_indices: Any = None,
    device: str = "auto",
) -> BlockMask:
    """Finds the blocks in which `mask_fn` shows something, or takes them from `counts` and `indices`.

    `B` or `H` may be None or 1, for a mask that is the same along that axis. `counts` is [B, H, blocks of rows], and
    `indices` has one more axis, whose first `counts` entries are blocks of keys. `mask_fn` is never called in the
    blocks of `full_counts` and `full_indices`.
    """
    size = block_size("block", block)
    listed = {"counts": counts, "indices": indices, "full_counts": full_counts, "full_indices": full_indices}
    if (mask_fn is None) == all(x is None for x in listed.values()):
        raise ArgumentError("a block mask comes either from 'mask_fn', or from 'counts' and 'indices'")
    by_rows, by_keys = _list_blocks(mask_fn, (B, H, Sq, Sk), size, arch, device, **listed)
    return BlockMask(by_rows, by_keys, size)


@LibraryFunction
def _list_blocks(
    mask_fn: Any, shape: tuple[Any, ...], block: Block, arch: str | None, device: str, **listed: Any
) -> PlannedCall:
    bound = getattr(mask_fn, "arguments", {}).values()
    planner = Planner([x for x in (*bound, *listed.values()) if is_array(x)], arch, device, debug=False)
    kinds = _marked(planner, shape, block, listed) if mask_fn is None else _classified(planner, mask_fn, shape, block)
    results = []
    for name, view in (("by_rows", kinds), ("by_keys", kinds.arranged(0, 1, 3, 2))):
        results.append(planner.make(name, I32, (*view.shape[:3], view.shape[3] + 1), fill=0))
        planner.launch(
            "blocks", "compact", None, {"general": ("kinds", "lists")}, {"kinds": view, "lists": results[-1]}
        )
    return planner.finish(*results)


def _classified(planner: Planner, mask_fn: Any, shape: tuple[Any, ...], block: Block) -> View:
    constants, arguments = scores.user_functions(planner, Options(mask_fn=mask_fn))
    batch, heads = (1 if size is None else integer(name, size, 1) for name, size in zip("BH", shape, strict=False))
    queries, keys = integer("Sq", shape[2]), integer("Sk", shape[3])
    kinds = planner.make("kinds", U8, (batch, heads, cdiv(queries, block[0]), cdiv(keys, block[1])))
    constants |= {"ROWS": block[0], "KEYS": block[1], "general": ("kinds",)}
    planner.launch("blocks", "classify", None, constants, arguments | {"Sq": queries, "Sk": keys, "kinds": kinds})
    return kinds


def _marked(planner: Planner, shape: tuple[Any, ...], block: Block, listed: dict[str, Any]) -> View:
    """Without `Sk`, there are as many blocks of keys as a row of indices can hold."""
    lists: dict[int, Arguments] = {}
    for kind, prefix in ((PARTIAL, ""), (FULL, "full_")):
        counts, indices = listed[f"{prefix}counts"], listed[f"{prefix}indices"]
        if (counts is None) != (indices is None):
            raise ArgumentError(f"'{prefix}counts' and '{prefix}indices' go together")
        if counts is not None:
            lists[kind] = {
                "counts": planner.indices(f"{prefix}counts", counts, "B H row_blocks"),
                "indices": planner.indices(f"{prefix}indices", indices, f"B H row_blocks {prefix}listed"),
            }
    sizes = planner.sizes
    if shape[2] is not None and cdiv(integer("Sq", shape[2]), block[0]) != sizes["row_blocks"]:
        raise ArgumentError(f"{shape[2]} queries do not make {sizes['row_blocks']} blocks of {block[0]} rows")
    widest = max(sizes.get("listed", 0), sizes.get("full_listed", 0))
    columns = widest if shape[3] is None else cdiv(integer("Sk", shape[3]), block[1])
    kinds = planner.make("kinds", U8, (sizes["B"], sizes["H"], sizes["row_blocks"], columns), fill=0)
    planner.debug = shape[3] is None  # or an index past that guess would be lost in silence
    for kind, arguments in lists.items():
        constants = {"KIND": kind, "general": ("counts", "indices", "kinds")}
        planner.launch("blocks", "mark", None, constants, arguments | {"kinds": kinds})
    return kinds


def block_size(name: str, block: object) -> Block:
    sides = block if isinstance(block, tuple | list) else (block, block)
    if len(sides) != 2 or any(integer(name, side, GRAIN, LARGEST_BLOCK) % GRAIN for side in sides):
        raise ArgumentError(
            f"'{name}' must be a multiple of {GRAIN}, or a pair (rows, keys) of them, not {block!r:.60}"
        )
    return int(sides[0]), int(sides[1])


def within_block(tile: tuple[int, int], block: Block | None) -> tuple[int, int]:
    """The tile, with a power of 2 in place of each side that does not divide the block's."""
    pairs = zip(tile, block or tile, strict=True)
    rows, keys = (math.gcd(1 << side.bit_length() - 1, whole) if whole % side else side for side, whole in pairs)
    return rows, keys


def take_blocks(planner: Planner, options: Options, queries: int | None, keys: int | None) -> tuple[View, View, Block]:
    """The lists by rows and by keys, and a block's size. A length is None if only the device knows it."""
    block = block_size("block_size", options.block_size)
    by_rows = planner.take("blocks_by_rows", options.blocks_by_rows, "mask_B mask_H row_blocks rows_list", [I32])
    by_keys = planner.take("blocks_by_keys", options.blocks_by_keys, "mask_B mask_H key_blocks keys_list", [I32])
    sizes = planner.sizes
    if sizes["mask_B"] not in (1, sizes["B"]) or not sizes["mask_H"] or sizes["H"] % sizes["mask_H"]:
        raise ArgumentError(
            f"'block_mask' is for {sizes['mask_B']} sequences of {sizes['mask_H']} heads, and the call has "
            f"{sizes['B']} of {sizes['H']}; it needs one sequence or all, and a number of heads that divides the call's"
        )
    for length, what, count, size in zip((queries, keys), ("queries", "keys"), (by_rows, by_keys), block, strict=True):
        if length is not None and length > count.shape[2] * size:
            raise ArgumentError(f"'block_mask' covers {count.shape[2] * size} {what}, and the call has {length}")
    return by_rows, by_keys, block
