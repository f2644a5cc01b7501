"""Copies by the tensor memory accelerator."""

from __future__ import annotations

from ckdsl.backends.cuda import ptx
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import linear, nest, register_coordinate, total, wave_coordinate
from ckdsl.backends.cxx.memory import conjunction
from ckdsl.backends.cxx.text import bare
from ckdsl.builds.build import TensorMap
from ckdsl.ir import affine
from ckdsl.ir.nodes import Op
from ckdsl.ir.ops import Copy, Index, TensorAccess, TmaStore
from ckdsl.ir.types import cdiv
from ckdsl.ir.views import buffer_of
from ckdsl.layout.subtiles import SUBTILE_ROWS
from ckdsl.schedule.warp_specialize import WARPGROUP

MOST_BOX_ROWS = 256


class Tma:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.out, self.memory = emitter, emitter.out, emitter.memory

    def load(self, op: Copy, full: str, slot: str) -> None:
        """`full` names the mbarriers that tell of its arrival."""
        view = op.operands[0]
        buffer = buffer_of(view)
        columns, rows, _ = buffer.layout.terms
        count, size = view.shape[rows.dim] // op.boxes if op.boxes else 1, 3 * len(op.axes)
        ends = [len(op.operands) - later * size for later in reversed(range(count))]
        accesses = [op.with_operands(op.operands[:end]).indices for end in ends]
        share = view.shape[rows.dim] // len(accesses)
        boxes = cdiv(share, MOST_BOX_ROWS)
        while boxes > 1 and rows.size % (8 * boxes):
            boxes += 1
        height = share if boxes == 1 else rows.size // boxes
        panels = cdiv(view.shape[columns.dim], columns.size)
        head, jn, im = nest(jn=panels, im=boxes)
        steps = {columns.dim: linear((jn, columns.size)), rows.dim: linear((im, height))}
        nbytes = len(accesses) * panels * boxes * height * columns.size * buffer.dtype.size
        self.out.line(f"{full}.expect({slot}, {nbytes});")
        for number, indices in enumerate(accesses):
            tensor_map, corner = self._box(op, indices, (columns.dim, columns.size), height, steps)
            within = linear((jn, rows.size * columns.size), (im, height * columns.size))
            to = bare(total([self.memory.stage(view), within, str(number * share * columns.size)]))
            load = self.emitter.declared(*ptx.tma_load(len(corner)))
            self.out.line(f"{head}{load}({to}, {tensor_map}, {full}.of({slot}), {', '.join(corner)});")

    def clip(self, op: Op) -> None:
        view, (offset, lo, hi) = op.operands[0], (bare(self.emitter.element(x)) for x in op.operands[1:])
        buffer, waves = buffer_of(view), self.emitter.function.waves
        columns, rows, panels = buffer.layout.terms
        form = (
            columns.size * buffer.dtype.size,
            view.shape[rows.dim],
            rows.size,
            panels.size,
            waves if waves % WARPGROUP else WARPGROUP,
        )
        ends = ", ".join(f"saturated(i64({end}) - ({offset}))" for end in (lo, hi))
        self.out.line(f"keep_rows<{', '.join(map(str, form))}>({bare(self.memory.stage(view))}, {ends}, wave);")

    def store(self, op: TmaStore) -> None:
        tile, view = op.operands[:2]
        epilogue_buffer, layout, width = buffer_of(view), tile.distribution, op.columns
        per_subtile, source = SUBTILE_ROWS * width // self.emitter.target.lanes, self.emitter.values.array(tile)
        steps = {
            dim: total([wave_coordinate(layout, dim), register_coordinate(layout, dim, f"(jn * {per_subtile})")])
            for dim in (0, 1)
        }
        tensor_map, corner = self._box(op, op.indices, (self.emitter.context.inner_dim(op), width), SUBTILE_ROWS, steps)
        store = self.emitter.declared(*ptx.tma_store(len(corner), op.adds))
        subtile = f"shared_address({self.memory.buffers[epilogue_buffer]}) + wave * {epilogue_buffer.shape[1]}"
        subtile += (
            f" + jn % {epilogue_buffer.stages} * {epilogue_buffer.stage_bytes}" if epilogue_buffer.stages > 1 else ""
        )
        # Two subtiles share one fence, which is slow. A longer tile alternates between the stages instead.
        count = layout.size // per_subtile
        batch = count if count <= epilogue_buffer.stages else 1
        with self.out.braces(f"FOR(im, {count // batch})"):
            each = f"FOR(jn, {count}) if (jn / {batch} == im)"
            self.out.line(
                f"if (im == 0) wait_for_subtiles<0>(); else wait_for_subtiles<{epilogue_buffer.stages - 1}>();"
            )
            self.out.line(
                f"{each} fill_subtile<{width * tile.dtype.size}>({subtile}, &{source}[jn * {per_subtile}], lane);"
            )
            self.out.line("fence_async_proxy(); __syncwarp();")
            self.out.line(f"{each} {store}({tensor_map}, {subtile}, {', '.join(corner)});")

    def _box(
        self, op: TensorAccess, indices: list[Index], columns: tuple[int, int], height: int, steps: dict[int, str]
    ) -> tuple[str, list[str]]:
        """The name of an access's tensor map, and a box's corner in it: `steps` from the access's own.

        `columns` is the tile's dense axis, and the box's extent along it.
        """
        emitter, tensor, (inner, width) = self.emitter, op.tensor, columns
        # TMA steps fastest along a map's second axis, so the rows come there, whatever their stride.
        ranks = {inner: 0, 1 - inner: 1, None: 2}
        axes = sorted(range(len(indices)), key=lambda axis: (ranks[indices[axis].dim], -axis))
        box = tuple(1 if (dim := indices[axis].dim) is None else width if dim == inner else height for axis in axes)
        key = TensorMap(tensor.name, tuple(axes), box, width * tensor.dtype.size)
        if key not in emitter.tensor_maps:
            emitter.tensor_maps[key] = emitter.names.fresh(f"{tensor.name}_map")

        def start(axis: int) -> str:
            index, offset = indices[axis], emitter.element(indices[axis].offset)
            if index.dim is not None:
                return bare(total([offset, steps[index.dim]]))
            narrowed = isinstance(op, Copy) and not affine.spans_axis(index, tensor.shape[axis])
            inside = self.memory.bounds(index, offset, ()) if narrowed else []
            return f"{conjunction(inside)} ? {offset} : -1" if inside else bare(offset)

        return emitter.tensor_maps[key], list(map(start, axes))
