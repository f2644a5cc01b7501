"""Brings the layouts of queries and caches into the kernels' one form, [entries, heads, tokens, size]."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ckdsl.errors import ArgumentError
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.planner import FLOATS, Arguments, Planner, rank
from ckdsl.runtime.plan import View
from ckdsl.runtime.shapes import Declared


@dataclass(frozen=True)
class AxisOrder:
    """The caller's names for the axes that come before the head size, and which are entries, heads and tokens."""

    axes: str
    order: tuple[int | None, ...]

    def renamed(self, heads: str, tokens: str) -> AxisOrder:
        return AxisOrder(self.axes.format(heads=heads, tokens=tokens), self.order)

    def without_heads(self) -> AxisOrder:
        """For an array that is the same for every head. `rows` gives it one head."""
        heads, names = self.order[1], self.axes.split()
        assert heads is not None
        order = tuple(None if axis is None or axis == heads else axis - (axis > heads) for axis in self.order)
        return AxisOrder(" ".join(names[:heads] + names[heads + 1 :]), order)

    def rows(self, view: View) -> View:
        """Arranges an array that has these axes, and perhaps more."""
        return view.arranged(*self.order, *range(len(self.axes.split()), len(view.shape)))


BATCH = AxisOrder("B {heads} {tokens}", (0, 1, 2))
GROUP = AxisOrder("{tokens} {heads}", (None, 1, 0))
ONE_TOKEN = AxisOrder("B {heads}", (0, 1, None))
# Where results have one number for each row of a group, the heads come first.
GROUP_STATISTICS = AxisOrder("{heads} {tokens}", (None, 0, 1))


@dataclass
class Keys:
    """The keys and values of a call, and how each sequence finds its own."""

    k: View
    v: View
    capacity: int  # no sequence is longer
    typical: int  # an estimate of a length, from the shapes
    page_size: int | None = None
    arguments: Arguments = field(default_factory=dict)

    @property
    def is_vectorized(self) -> bool:
        return len(self.k.shape) == 5

    def first(self, count: int) -> Keys:
        """The first tokens of each entry."""
        k, v = (x._replace(shape=(*x.shape[:2], count, x.shape[3])) for x in (self.k, self.v))
        return replace(self, k=k, v=v, capacity=count, typical=count)


def take_starts(planner: Planner, name: str, starts: object) -> View:
    """Prefix sums, which also settle the batch size."""
    view = planner.indices(name, starts, "B+1")
    if not view.shape[0]:
        raise ArgumentError(f"'{name}' is empty; it holds B + 1 numbers")
    if planner.sizes.get("B", view.shape[0] - 1) != view.shape[0] - 1:
        raise ArgumentError(f"'{name}' must hold B + 1 = {planner.sizes['B'] + 1} numbers, not {view.shape[0]}")
    planner.sizes.learn([Declared(name, [("add", "B", 1)], view.shape)])
    return view


def take_lengths(planner: Planner, name: str, lengths: object) -> View | None:
    """Lengths, or their prefix sums."""
    view, batch = planner.optional_indices(name, lengths, None), planner.sizes["B"]
    if view is not None and view.shape not in ((batch,), (batch + 1,)):
        raise ArgumentError(
            f"'{name}' must hold B = {batch} lengths or their prefix sums, but its shape is {view.shape}"
        )
    return view


def take_pools(planner: Planner, k_pool: object, v_pool: object) -> tuple[View, View | None]:
    """Linear or vectorized pools, told apart by their axes. Defines the size `page`."""
    if rank(k_pool) != 5:
        k = planner.take("k_pool", k_pool, "pages page Hk D", FLOATS)
        v = planner.optional("v_pool", v_pool, "pages page Hk Dv", [k.dtype])
        return k.arranged(0, 2, 1, 3), v and v.arranged(0, 2, 1, 3)
    k = planner.take("k_pool", k_pool, "pages Hk D/x page x", FLOATS)
    v = planner.take("v_pool", v_pool, "pages Hk page/x Dv x", [k.dtype])
    sizes, x = planner.sizes, VECTOR_BYTES // k.dtype.size
    if (sizes["x"], sizes["D/x"] * x, sizes["page/x"] * x) != (x, sizes["D"], sizes["page"]):
        raise ArgumentError(
            f"vectorized pools are [pages, Hk, D/x, page, x] and [pages, Hk, page/x, Dv, x], "
            f"with x = {x} and D = {sizes['D']}; these are {k.shape} and {v.shape}"
        )
    return k, v


def take_table(planner: Planner, block_table: object, kv_indptr: object) -> Arguments:
    """A vLLM table, or with `kv_indptr` an SGLang one."""
    if not planner.sizes["page"]:
        raise ArgumentError("a page must hold at least one token")
    if kv_indptr is None:
        if rank(block_table) == 1:
            raise ArgumentError("a 'block_table' with one axis needs 'kv_indptr', to say where each sequence begins")
        return {"table": planner.indices("block_table", block_table, "B max_pages")}
    table = planner.indices("block_table", block_table, "listed_pages")
    return {"table": table.arranged(None, 0), "page_starts": take_starts(planner, "kv_indptr", kv_indptr)}


def pool_arguments(k: View, v: View | None) -> Arguments:
    return {"k_vectors": k, "v_vectors": v} if len(k.shape) == 5 else {"k": k, "v": v}
