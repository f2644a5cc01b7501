"""Chooses how an attention call runs: its pipeline, its tile, and how many ways its keys are split."""

from __future__ import annotations

from dataclasses import dataclass

from ckdsl.errors import ArgumentError, one_of
from ckdsl.ir.types import BF16, DType, cdiv, round_up
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.options import Options
from ckdsl.library.planner import flag, integer
from ckdsl.library.sources import tile_of
from ckdsl.runtime.devices import ARCHS
from ckdsl.targets import TARGETS, architecture_of

MOST_SPLITS = 128  # as in attention.ckd
# Tiles for calls that have only a few rows for each KV head.
SHORT_TILES = (16, 64)
# Schedules with larger tiles, by an element's bytes and the largest head. Each has its speed for each score, as a
# percentage of the usual one's, without a mask and with one. Hopper's are timed, and AMD's are modelled.
LARGER_TILES: dict[str, dict[tuple[int, int], dict[str, tuple[int, int]]]] = {
    "sm_90": {
        (2, 64): {"tall": (115, 108), "long": (109, 112)},
        (2, 96): {"long": (105, 107)},
        (1, 64): {"tall": (128, 116), "long": (112, 108)},
        (1, 128): {"long": (107, 107)},
        (1, 256): {"long": (135, 130)},
    },
    "gfx942": {(2, 128): {}, (2, 256): {"tall": (114, 103)}},
    "gfx950": {(2, 128): {}, (2, 256): {"tall": (150, 130)}},
}
# For a Hopper call to be worth such a build. Elsewhere it is half the processors. A taller tile needs twice as many.
FEWEST_PROGRAMS = 128
WIDEST_TILE = 128  # the most keys in a tile of `wide`, which must lie within a page
LOW_GAIN = 97  # the speed of RDNA's `low`, as a percentage of `wide`'s
# A split is worth combining if it has so many keys, and so many for each row of its tile.
FEWEST_KEYS, KEYS_PER_ROW = 256, 8
# Stands in for the multiprocessors of a GPU, in a call with host arrays.
NOMINAL_PROCESSORS = 16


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
    transposes_values: bool  # with turning.ckd, beforehand


def choose(
    problem: AttentionShape, options: Options, arch: str, processors: int | None
) -> tuple[str | None, dict[str, object], int]:
    """The schedule, the constants that go with it, and the number of splits."""
    pipeline, architecture = _pipeline(options.pipeline, problem, arch), architecture_of(arch)
    group = problem.heads // problem.kv_heads
    is_short = pipeline.is_for_decode and problem.queries <= SHORT_TILES[0]
    if options.pack_heads is None:
        packs = is_short and group > 1 and not problem.has_dropout
    else:
        packs = flag("pack_heads", options.pack_heads)
    if packs and problem.has_dropout:
        raise ArgumentError("'pack_heads' does not go with dropout, whose bytes are drawn for the rows of one head")
    rows = problem.queries * (group if packs else 1)

    tile = tile_constants(options.tile)
    schedule = pipeline.schedule
    # With few keys and no heads to pack, a short tile would save less than its build costs.
    if not tile and is_short and (packs or problem.page_size or problem.keys >= 4 * FEWEST_KEYS):
        tile = {"BM": min(_tile(schedule, arch, problem)[0], SHORT_TILES[rows > SHORT_TILES[0]])}
    elif not tile and options.pipeline is None and problem.is_plain and not problem.page_size:
        fewest = FEWEST_PROGRAMS if architecture == "Hopper" else (processors or NOMINAL_PROCESSORS) // 2
        schedule = _fastest_tile(problem, rows, arch, fewest)
    tile_rows = tile.get("BM") or _tile(schedule, arch, problem)[0]
    has_small_heads = problem.dtype.size <= 2 and problem.size + problem.value_size <= 256
    if schedule is None and architecture in ("CDNA", "RDNA") and has_small_heads and options.tile is None:
        is_wide = problem.is_plain and not tile and (problem.page_size or 0) % WIDEST_TILE == 0
        schedule = "decode" if tile_rows == SHORT_TILES[0] else "wide" if is_wide else None
        is_crowded = schedule is None and not tile and problem.has_dropout and architecture == "RDNA"
        if is_crowded or (schedule == "wide" and _gains_by_a_low_tile(problem, rows, arch)):
            schedule, tile_rows = "low", _tile("low", arch, problem)[0]

    splits = 0 if options.num_splits is None else integer("num_splits", options.num_splits, 0, MOST_SPLITS)
    if not splits and (pipeline.is_for_decode or options.num_splits is not None):
        programs = problem.batch * (problem.kv_heads if packs else problem.heads) * cdiv(rows, tile_rows)
        # Fed by TMA, one program keeps a multiprocessor busy. Otherwise it takes two.
        gathers = (problem.page_size or 0) % 8
        resident = 1 if architecture == "Hopper" and not gathers else 8 if schedule == "decode" else 2
        to_fill = resident * (processors or NOMINAL_PROCESSORS) // max(programs, 1)
        worthwhile = problem.keys // max(FEWEST_KEYS, KEYS_PER_ROW * tile_rows)
        splits = max(min(to_fill, worthwhile, MOST_SPLITS), 2 if options.pipeline == "splitkv" else 1)
    return schedule, {"PACK": packs, **tile}, max(splits, 1)


def _fastest_tile(problem: AttentionShape, rows: int, arch: str, fewest: int) -> str | None:
    itemsize, sizes = problem.dtype.size, (problem.size, problem.value_size)
    kinds = [x for (size, head), x in LARGER_TILES.get(arch, {}).items() if size == itemsize and max(sizes) <= head]
    if not kinds or any(size * itemsize % VECTOR_BYTES for size in sizes):  # only aligned copies feed such tiles
        return None
    usual = _tile(None, arch, problem)
    best, least, speed = None, _work(problem, rows, *usual), 100
    for name, gains in kinds[0].items():
        height, width = _tile(name, arch, problem)
        if problem.batch * problem.heads * rows >= fewest * height * (1 + (height > usual[0])):
            work, gain = _work(problem, rows, height, width), gains[problem.mask_edges > 0]
            if work * speed < least * gain:
                best, least, speed = name, work, gain
    return best


def _gains_by_a_low_tile(problem: AttentionShape, rows: int, arch: str) -> bool:
    """It wastes fewer scores. They are dear where the dots are slow, and where each takes several steps to round."""
    target = TARGETS[arch]
    has_slow_dots = any(unit.repeats_halves for unit in target.instructions)
    if target.architecture != "RDNA" or not (has_slow_dots or problem.dtype is BF16):
        return False
    low, wide = (_work(problem, rows, _tile(name, arch, problem)[0], 1) for name in ("low", "wide"))
    return 100 * low <= LOW_GAIN * wide


def _work(problem: AttentionShape, rows: int, height: int, width: int) -> int:
    """In proportion to the scores that such tiles hold, with padding and what lies beyond a mask's edges."""
    if not problem.mask_edges:
        return round_up(rows, height) * round_up(problem.keys, width)
    # Twice the keys of an average row, which sees half of them under a diagonal.
    seen = problem.keys if problem.band is None else min(problem.keys, 2 * problem.band)
    return round_up(rows, height) * (seen + problem.mask_edges * (height + width))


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
    sizes = {"D": problem.size, "DV": problem.value_size, "PAGE": problem.page_size}
    return tile_of("attention", schedule, arch, T=problem.dtype, **sizes)
