"""Chooses how an attention call runs: its pipeline, its tile, and how many ways its keys are split."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ckdsl.errors import ArgumentError, one_of
from ckdsl.ir.types import DType, cdiv, round_up
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.blocks import within_block
from ckdsl.library.costs import CHAIN_CYCLES, MERGED_ROW_CYCLES, SPARSE_SHARE, Gpu, Loop, coarse, with_a_build
from ckdsl.library.options import Options
from ckdsl.library.planner import flag, integer
from ckdsl.library.sources import tile_of
from ckdsl.runtime.devices import ARCHS
from ckdsl.targets import TARGETS, Target, architecture_of

MOST_SPLITS = 128  # as in work_list.ckd
FEW_SPLITS = 16  # with more, `combine` gains by reading many of one row's at once
# Tiles for calls that have only a few rows for each KV head.
SHORT_TILES = (16, 32, 64)
FEWEST_KEYS = 256  # of a split that is worth combining
MOST_SEQUENCES = 2048  # to list on the device. That takes time as their square, and so many fill a GPU with no splits
MOST_PACKED_QUERIES = 1024  # of a mean sequence. Past that, packing slows its prefills more than it saves on padding
WIDEST_TILE = 128  # the most keys in a tile of `wide`, which must lie within a page
SHORT_SHARE = 0.8  # of the keys, padding included: `short` takes as long for so many as `wide` does for all
PING_PONG_WAITING = 1.3  # times the usual: a warpgroup then overlaps nothing with its own dots


@dataclass(frozen=True)
class Pipeline:
    schedule: str | None
    archs: tuple[str, ...] = ARCHS
    hardware: str = ""  # what the other targets lack
    is_paged: bool = False
    is_for_decode: bool = False  # it packs heads and splits keys, where the shape gains by that


_TRANSPOSING = [target for target in TARGETS.values() if target.reads_transposed]
_AUTOMATIC = Pipeline(None, is_for_decode=True)
PIPELINES = {
    "qr": Pipeline("qr"),
    "qr_async": Pipeline("qr_async"),
    "qs": Pipeline("qs"),
    "qr_async_trload": Pipeline(
        "qr_async_trload", (*(x.name for x in _TRANSPOSING), "cpu"), "transposing reads of shared memory"
    ),
    "v3": Pipeline(
        "v3",
        (*(x.name for x in _TRANSPOSING if x.transposing_reads), "cpu"),
        "transposing reads and wave groups out of phase",
    ),
    "qr_nwarp_sshuffle": Pipeline("qr_nwarp_sshuffle", is_for_decode=True),
    "splitkv": Pipeline("qr", is_for_decode=True),
    "qr_pagedkv": Pipeline("qr_pagedkv", is_paged=True),
    "pagedkv": Pipeline("qr_pagedkv", is_paged=True),
    "batch_prefill_async": Pipeline("batch_prefill_async", is_paged=True),
}
_ALIASES = {"qr_async_trload_v3": "v3"}


@dataclass(frozen=True)
class AttentionShape:
    """What the shapes say of a call. Its lengths may be estimates, so they bear on speed alone."""

    dtype: DType
    size: int
    value_size: int
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    page_size: int | None
    has_dropout: bool
    mask_edges: int  # of the band of keys that a row sees
    band: int | None  # its width, if it has two
    is_plain: bool  # a band is all that it has besides the products and their softmax
    extras: int  # the features that take registers, such as a bias. A softcap counts twice
    transposes_values: bool  # with turning.ckd, beforehand
    kv_dtype: DType
    mean_queries: int
    most_queries: int  # that one sequence may have
    most_keys: int
    is_ragged: bool  # only the device knows how many keys each sequence has, and they are not its queries
    block: tuple[int, int] | None = None  # of a block mask
    block_heads: int = 1  # that have a mask of their own
    lists_keys: bool = False  # for each query
    is_latent: bool = False

    @property
    def is_sparse(self) -> bool:
        return self.block is not None or self.lists_keys


@dataclass(frozen=True)
class Choice:
    schedule: str | None
    constants: dict[str, object]
    rows: int  # of a tile
    keys: int
    resident: int  # programs that it takes to keep a multiprocessor busy
    splits: int = 1
    is_listed: bool = False  # work_list.ckd splits the keys, on the device


def choose(problem: AttentionShape, options: Options, arch: str, processors: int) -> Choice:
    pipeline, is_invariant = _pipeline(options.pipeline, problem, arch), options.batch_invariant
    group, gpu = problem.heads // problem.kv_heads, Gpu.of(arch, processors)
    queries = problem.most_queries if problem.is_ragged else problem.queries
    is_short = pipeline.is_for_decode and queries <= SHORT_TILES[0]
    is_ragged = pipeline.is_for_decode and problem.is_ragged
    may_decode = is_ragged and problem.batch > 1
    is_ragged = is_ragged and problem.mean_queries < MOST_PACKED_QUERIES
    packs = _packs(problem, options, gains=group > 1 and (is_short or is_invariant or is_ragged))
    rows = group if problem.lists_keys else queries * (group if packs else 1)

    # Only the sum of a row's weights would depend on the tile's height, and wgmma sums alike in any.
    sums_by_matrix = is_invariant and architecture_of(arch) == "Hopper" and problem.dtype.size == 2
    tile = tile_constants(options.tile)
    # With few keys and no heads to pack, a short tile would save less than its build costs.
    is_short = problem.lists_keys or (is_short and bool(packs or problem.page_size or problem.keys >= 4 * FEWEST_KEYS))
    if is_short and not tile:
        heights = () if is_invariant and not sums_by_matrix else SHORT_TILES[:: 1 if gpu.target.async_dots else 2]
        usual = _tile(pipeline.schedule, arch, problem)[0]
        if sums_by_matrix and problem.kv_dtype.size == 1 and rows <= SHORT_TILES[1]:
            heights = SHORT_TILES[:1]  # two workgroups fit, with the same keys in a tile
            usual = heights[0]
        tile = {"BM": min([usual, *(height for height in heights if rows <= height)])}
    schedules = (
        [pipeline.schedule]
        if pipeline.schedule or options.tile
        else _schedules(problem, tile, arch, is_invariant, processors)
    )
    constants = {"PACK": packs, **({"MATRIX_SUM": True} if sums_by_matrix else {})}
    choices = [_choice(problem, schedule, tile, constants, arch) for schedule in schedules]

    splits = 0 if options.num_splits is None else integer("num_splits", options.num_splits, 0, MOST_SPLITS)
    is_automatic = not splits and (pipeline.is_for_decode or options.num_splits is not None)
    programs = problem.batch * (problem.kv_heads if packs else problem.heads) * cdiv(rows, choices[0].rows)
    may_straggle = may_decode and _may_straggle(problem, programs, choices[0].resident * processors)
    is_listed = _is_listed(problem, options, is_invariant or may_straggle)
    fewest = 2 if is_automatic and options.pipeline == "splitkv" else 1
    most = MOST_SPLITS if is_automatic and not (is_listed or is_invariant) else 1
    if len(choices) == most == 1:
        return replace(choices[0], splits=max(splits, 1), is_listed=is_listed)
    sizes = _Sizes(
        coarse(problem.batch * (problem.kv_heads if packs else problem.heads), 1),
        coarse(rows),
        coarse(problem.keys, FEWEST_KEYS, 2) if is_short else coarse(problem.keys, 64),
    )
    if problem.lists_keys:
        sizes = sizes._replace(walks=sizes.walks * coarse(problem.queries, 1))
    costs = [_fastest_split(problem, sizes, choice, most, gpu) for choice in choices]
    best = min(range(len(choices)), key=lambda n: with_a_build(costs[n][0]) if n else costs[n][0])
    return replace(choices[best], splits=splits or max(costs[best][1], fewest), is_listed=is_listed)


def combining_schedule(problem: AttentionShape, splits: int, processors: int) -> str | None:
    rows = problem.batch * problem.heads * problem.mean_queries
    return "many_rows" if splits <= FEW_SPLITS and rows >= 2 * processors else None


def _packs(problem: AttentionShape, options: Options, gains: bool) -> bool:
    obstacle = _obstacle_to_packing(problem)
    if options.pack_heads is None:
        return problem.lists_keys or (gains and not obstacle)
    if not (packs := flag("pack_heads", options.pack_heads)) and problem.lists_keys:
        raise ArgumentError("'key_indices' serves all the heads of a group, so 'pack_heads' cannot be False")
    if packs and obstacle:
        raise ArgumentError(f"'pack_heads' does not go with {obstacle}")
    return packs


def _may_straggle(problem: AttentionShape, programs: int, room: int) -> bool:
    """Whether splitting all sequences alike, until the GPU is full, may leave one a part that outlasts a work list."""
    keys = problem.most_keys // (2 * FEWEST_KEYS)
    return bool(keys > 0 and keys * programs > room)


def _is_listed(problem: AttentionShape, options: Options, gains: bool) -> bool:
    given = {"'pipeline'": options.pipeline, "'num_splits'": options.num_splits, "'workspace'": options.workspace}
    obstacles = [name for name, value in given.items() if value is not None] + ["sparse keys"] * problem.is_sparse
    if options.work_list is None:
        return gains and not obstacles and problem.batch <= MOST_SEQUENCES
    if flag("work_list", options.work_list) and obstacles:
        raise ArgumentError(f"'work_list' does not go with {obstacles[0]}")
    return bool(options.work_list)


def _schedules(
    problem: AttentionShape, tile: dict[str, int], arch: str, is_invariant: bool, processors: int
) -> list[str | None]:
    """Those that have the registers for this call, the usual one first."""
    architecture, itemsize, sizes = architecture_of(arch), problem.dtype.size, (problem.size, problem.value_size)
    is_plain = problem.is_plain and not tile
    may_vary = is_plain and not (is_invariant or problem.is_sparse)
    usual = _tile(None, arch, problem)
    fills_the_gpu = may_vary and problem.batch * problem.heads * problem.queries >= usual[0] * processors
    if architecture in ("CDNA", "RDNA") and (is_invariant or not tile) and _is_crowded(problem, TARGETS[arch]):
        return ["short"]
    if architecture in ("CDNA", "RDNA") and itemsize <= 2 and sum(sizes) <= 256:
        if tile.get("BM") == SHORT_TILES[0]:
            return ["decode"]
        if problem.is_plain and (is_invariant or not tile) and (problem.page_size or 0) % WIDEST_TILE == 0:
            first = "short" if fills_the_gpu and _is_much_padded(problem, arch) else "wide"
            return [first, "low"] if may_vary and architecture == "RDNA" else [first]
        return [None]
    # Only aligned copies feed the larger tiles.
    is_fed = (
        itemsize <= 2
        and not problem.page_size
        and max(sizes) <= 256
        and not any(x * itemsize % VECTOR_BYTES for x in sizes)
    )
    larger = ("tall", "long") if fills_the_gpu and is_fed else ()
    return [None, *(name for name in larger if _tile(name, arch, problem) != usual)]


def _is_crowded(problem: AttentionShape, target: Target) -> bool:
    """Whether its features leave no registers for the scores of the usual number of keys."""
    channels = problem.size + problem.value_size
    if channels > 256:
        return False
    if target.architecture == "RDNA":
        # Dropout's bits do not fit beside another feature, or beside large operands that take twice the registers.
        repeats = target.instructions[0].repeats_halves and channels > 128
        return problem.has_dropout and (problem.extras > 1 or repeats)
    prefetches_in_registers = target.direct_bytes < VECTOR_BYTES
    return prefetches_in_registers and problem.dtype.size == 2 and channels > 128 and problem.extras > 2


def _is_much_padded(problem: AttentionShape, arch: str) -> bool:
    """Whether `short` walks so many fewer keys than `wide` that it is faster, as in cross-attention to a prompt."""
    short, wide = (_tile(schedule, arch, problem)[1] for schedule in ("short", "wide"))
    if problem.is_ragged or problem.mask_edges or problem.keys > round(wide / (1 - SHORT_SHARE)):
        return False
    keys = coarse(problem.keys, short)
    return keys <= SHORT_SHARE * round_up(keys, wide)


def _choice(
    problem: AttentionShape, schedule: str | None, tile: dict[str, int], given: dict[str, bool], arch: str
) -> Choice:
    usual = _tile(schedule, arch, problem)
    rows, keys = tile.get("BM", usual[0]), tile.get("BN", usual[1])
    constants: dict[str, object] = {**given, **tile}
    if problem.block:
        rows, keys = within_block((rows, keys), (rows, problem.block[1]) if given["PACK"] else problem.block)
        constants |= {"BM": rows, "BN": keys}
    if problem.lists_keys:
        constants["HOP"] = False
    if architecture_of(arch) != "Hopper":
        return Choice(schedule, constants, rows, keys, 8 if schedule == "decode" else 1 if schedule == "tall" else 2)
    # Fed by TMA, one program keeps a multiprocessor busy, unless it is small and has much else to do.
    gathers = (problem.page_size or 0) % 8 or problem.lists_keys
    is_small = rows < 64 and (problem.size + problem.value_size) * problem.kv_dtype.size <= 256
    return Choice(schedule, constants, rows, keys, 2 if gathers or is_small else 1)


class _Sizes(NamedTuple):
    walks: int  # sequences times heads, or groups of heads
    rows: int
    keys: int


def _fastest_split(problem: AttentionShape, sizes: _Sizes, choice: Choice, most: int, gpu: Gpu) -> tuple[float, int]:
    """The fewest cycles, and the number of splits that takes them."""
    channels, rows, keys = problem.size + problem.value_size, choice.rows, choice.keys
    key_bytes = (problem.size if problem.is_latent else channels) * problem.kv_dtype.size
    is_ping_pong = choice.schedule == "long" and channels * problem.dtype.size <= 512
    # Without wgmma, each wave reads the whole of K and V, for 16 rows or with a tall tile for 32.
    readers = 0 if gpu.target.async_dots else cdiv(rows, 32 if rows >= 128 and gpu.target.lanes == 64 else 16)
    loop = Loop(
        (rows, keys),
        channels,
        problem.dtype.size,
        loaded=keys * key_bytes,
        ends=min(rows, sizes.rows) * channels * problem.dtype.size // 6,  # most of which overlaps the next program
        has_softmax=True,
        shared_bytes=readers * keys * channels * problem.dtype.size,
        waiting=int(CHAIN_CYCLES * (PING_PONG_WAITING if is_ping_pong else 1))
        * (gpu.target.async_dots or rows == SHORT_TILES[0]),
        resident=choice.resident,
    )
    iterations, longest = float(cdiv(sizes.keys, keys)), 1.0
    if problem.mask_edges:
        # A diagonal hides half of a square, and each edge cuts some tiles.
        seen = (
            sizes.keys - min(sizes.rows, sizes.keys) / 2
            if problem.band is None
            else min(sizes.keys, coarse(problem.band))
        )
        mean = min(iterations, (seen + problem.mask_edges * (rows + keys) / 2) / keys)
        iterations, longest = mean, iterations / mean if problem.band is None and mean else 1.0
    if problem.block:
        iterations *= SPARSE_SHARE
    programs = sizes.walks * cdiv(sizes.rows, rows)
    sharers = 1 if choice.constants["PACK"] else problem.heads // problem.kv_heads
    memory = sizes.walks // max(coarse(sharers, 1), 1) * sizes.keys * key_bytes
    partial_bytes = sizes.walks * sizes.rows * problem.value_size * 4
    merged_rows = sizes.walks * sizes.rows * MERGED_ROW_CYCLES / gpu.processors

    def cycles(splits: int) -> float:
        walk = gpu.cycles(loop, programs * splits, iterations / splits, memory, longest)
        return with_a_build(walk + gpu.merge_cycles(splits, partial_bytes) + merged_rows) if splits > 1 else walk

    counts = gpu.split_counts(programs, choice.resident, min(most, sizes.keys // FEWEST_KEYS))
    return min((cycles(splits), splits) for splits in counts)


def _obstacle_to_packing(problem: AttentionShape) -> str | None:
    if problem.has_dropout:
        return "dropout, whose bytes are drawn for the rows of one head"
    if problem.block and (problem.kv_heads % problem.block_heads or problem.most_queries > problem.block[0]):
        return "a block mask that differs within a group of heads, or has several blocks of rows"
    return None


def _pipeline(name: str | None, problem: AttentionShape, arch: str) -> Pipeline:
    if name is None:
        return _AUTOMATIC
    if isinstance(name, str) and name == "appendkv":
        raise ArgumentError("the pipeline 'appendkv' computes no attention; ckdsl.append_kv runs it")
    name = one_of("pipeline", name, [*PIPELINES, *_ALIASES])
    pipeline = PIPELINES[_ALIASES.get(name, name)]
    if reason := _obstacle(pipeline, problem, arch):
        fitting = [other for other in PIPELINES if not _obstacle(PIPELINES[other], problem, arch)]
        raise ArgumentError(f"the pipeline '{name}' {reason}; these fit: {', '.join(fitting)}")
    return pipeline


def _obstacle(pipeline: Pipeline, problem: AttentionShape, arch: str) -> str | None:
    if arch not in pipeline.archs:
        able = " and ".join(other for other in pipeline.archs if other != "cpu")
        return f"needs {pipeline.hardware}, so it runs on {able} and not on {arch}"
    if pipeline.hardware and problem.dtype.size != 2 and arch != "cpu":
        return f"needs transposing reads, which take f16 or bf16 and not {problem.dtype}"
    if pipeline.is_paged and problem.page_size is None:
        return "reads a page table, so it is for ckdsl.attention_paged"
    return None


def tile_constants(tile: object) -> dict[str, int]:
    if tile is None:
        return {}
    if not isinstance(tile, tuple | list) or len(tile) != 2:
        raise ArgumentError(f"'tile' must be a pair (rows, keys), not {tile!r:.60}")
    rows, keys = (integer("tile", extent, 16, 256) for extent in tile)
    if rows % 16 or keys % 16:
        raise ArgumentError(f"a tile's rows and keys must be multiples of 16, not {tuple(tile)}")
    return {"BM": rows, "BN": keys}


def _tile(schedule: str | None, arch: str, problem: AttentionShape) -> tuple[int, int]:
    sizes = {"D": problem.size, "DV": problem.value_size, "PAGE": problem.page_size, "LATENT": problem.is_latent}
    return tile_of("attention", "attention", schedule, arch, T=problem.dtype, **sizes)
