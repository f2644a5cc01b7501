"""Two properties, over seeded mixtures of features: a NaN that a row sees shows, and junk that no row sees does not."""

import ml_dtypes
import numpy as np
import pytest

from support import AMD, needs_hopper, wide

from . import reference
from .backward_scenarios import BackwardTrial
from .features import BACKWARD_FEATURES, FEATURES, combined
from .scenarios import BLOCK, NO_PAGE, Trial

BANDS = [
    {},
    {"mask": "top_left"},
    {"mask": "top_left", "window": (11, 6)},
    {"mask": "bottom_right", "window": (31, 0)},
    {"mask": "bottom_right", "window": (70, 0), "sink_tokens": 5},
    {"mask": "generic", "window": (3, 2), "sink_tokens": 40},
]


def mixture(seed, features):
    """Up to four features under a band, with lengths that leave many keys unseen."""
    rng = np.random.default_rng(seed)
    free = [name for name in features if not FEATURES[name].keys() & {"mask", "queries", "key_room"}]
    fields = BANDS[seed % len(BANDS)] | {
        "queries": tuple(rng.integers(1, rng.choice([5, 90]), 2).tolist()),
        "keys": (int(rng.integers(130, 300)), int(rng.integers(1, 130))),
    }
    while True:
        scenario = combined(*rng.choice(free, rng.integers(1, 5), replace=False), **fields, skip=None)
        if scenario and Trial(scenario).seen(0).any():
            return scenario


def seeds(on_amd):
    """Builds are slow, so by default AMD takes only a few."""
    runs = [pytest.param("cpu", seed, marks=[] if seed < 24 else pytest.mark.slow) for seed in range(48)]
    runs += [pytest.param("sm_90", seed, marks=needs_hopper) for seed in range(48)]
    for seed in range(30):
        runs.append(pytest.param(AMD[seed % len(AMD)], seed, marks=[] if seed in on_amd else pytest.mark.slow))
    return pytest.mark.parametrize(("arch", "seed"), runs)


forward_seeds, backward_seeds = seeds(on_amd=(3, 16, 17)), seeds(on_amd=())


def edited(kind, scenario, edit_tokens, edit_descales=lambda name, blocks: None):
    """A trial whose operands and descales are changed before they are laid out."""

    class Edited(kind):
        def _operand(self, name, *arguments):
            true, stored = super()._operand(name, *arguments)
            edit_tokens(name, true, stored)
            return true, stored

        def _block_descales(self, name, blocks):
            edit_descales(name, blocks)
            return super()._block_descales(name, blocks)

    return Edited(scenario)


def run_forward(trial, arch):
    trial.function(*trial.arguments, **trial.options, arch=arch)
    return trial


# A NaN that is seen.


def with_a_nan(kind, scenario, target, rng):
    """A trial with one NaN in the input `target`, where some row of sequence 0 sees it."""
    rows, keys = np.nonzero(kind(scenario).seen(0))
    pair = rng.integers(len(rows))
    row, key = rows[pair], keys[pair]
    operand, _, descale = target.partition("_")

    def token_of(name):
        return row if name == "q" else key

    def edit_tokens(name, true, stored):
        if name == operand:
            true[0][0, token_of(name), 5] = np.nan
            stored[0][0, token_of(name), 5] = 0 if descale else np.nan

    def edit_descales(name, blocks):
        if name == operand and descale:
            blocks[0][0, token_of(name) // (scenario.page if scenario.page and name != "q" else BLOCK)] = np.nan

    trial = edited(kind, scenario, edit_tokens, edit_descales)
    if target == "bias":
        trial.bias[0, 0, row, key] = np.nan
    elif target in ("alibi", "sink_logits"):
        trial.options[target].flat[0] = np.nan
    elif target in ("do", "dlse"):
        getattr(trial, target)[0][0, row, 0] = np.nan
    return trial


def inputs_of(scenario):
    optional = {
        "v": not scenario.latent,
        "bias": scenario.bias is not None,
        "alibi": scenario.alibi is not None,
        "sink_logits": scenario.sink_logits,
        "k_descale": scenario.descales == "block",
        "v_descale": scenario.descales == "block" and not scenario.latent,
    }
    return ["q", "k", *(name for name, exists in optional.items() if exists)]


def assert_nans_show(got, expected):
    """A NaN may also reach the other rows of a tile, but never another head's."""
    got, expected = np.isnan(wide(got)), np.isnan(expected)
    assert got[expected].all()
    assert not got[2:].any()


@forward_seeds
@np.errstate(invalid="ignore")
def test_a_nan_that_a_row_sees_reaches_the_result(arch, seed):
    scenario, rng = mixture(seed, FEATURES), np.random.default_rng(seed)
    for target in inputs_of(scenario):
        trial = run_forward(with_a_nan(Trial, scenario, target, rng), arch)
        weights, lse = reference.softmax(trial.scores(0), trial.options.get("sink_logits"))
        out = reference.seen_product(weights, np.repeat(trial.v[0], 2, 0), trial.seen(0))
        assert np.isnan(out).any(), target
        assert_nans_show(trial._rows_of(trial.out, 0)[:, : scenario.queries[0]], out)
        assert_nans_show(trial._rows_of(trial.lse, 0)[:, : scenario.queries[0]], lse)


@backward_seeds
@np.errstate(invalid="ignore")
def test_a_nan_that_a_row_sees_reaches_the_gradients(arch, seed):
    scenario, rng = mixture(seed, BACKWARD_FEATURES), np.random.default_rng(seed)
    for target in [*inputs_of(scenario), "do"]:
        trial = with_a_nan(BackwardTrial, scenario, target, rng)
        trial.forward("cpu").backward(arch, deterministic=seed % 4 < 2)
        expected = trial.sequence(0).gradients(wide(trial.do[0]), trial.dlse[0][..., 0])
        assert np.isnan(expected["q"]).any(), target
        for name in "qkv":
            assert_nans_show(trial.by_sequence(name)[0][:, : expected[name].shape[1]], expected[name])
        if "dsink" in trial.results:
            assert_nans_show(trial.results["dsink"], expected["sink_logits"])
        if "dbias" in trial.results:
            rows, keys = expected["bias"].shape[1:]
            assert_nans_show(
                trial.results["dbias"].reshape(-1, *trial.bias.shape[2:])[:4, :rows, :keys], expected["bias"]
            )


# Junk that is not seen.


def junk(rng, like, is_finite=False):
    numbers = [-7, float(ml_dtypes.finfo(like.dtype).max), *([] if is_finite else [np.nan, np.inf, -np.inf])]
    with np.errstate(over="ignore", invalid="ignore"):
        return rng.choice(numbers, like.shape).astype(like.dtype)


def with_junk(kind, scenario, clean, rng):
    """A trial like `clean`, with junk in each key, descale, page number and bias that no row sees.

    The forward multiplies a value that only `mask_fn` hides by a weight of zero, so there the junk is finite.
    """
    seen = [clean.seen(b) for b in range(clean.batch)]
    masked = [clean.band(b).any(0) & clean.same_document(b).any(0) & ~seen[b].any(0) for b in range(clean.batch)]

    def unseen(b, block=1):
        keys = seen[b].any(0) | (masked[b] & (kind is Trial))
        return ~np.pad(keys, (0, -len(keys) % block)).reshape(-1, block).any(1)

    def edit_tokens(name, true, stored):
        for b, tokens in enumerate(stored if name != "q" else ()):
            tokens[:, masked[b]] = junk(rng, tokens[:, masked[b]], is_finite=name == "v" or scenario.latent)
            tokens[:, unseen(b)] = junk(rng, tokens[:, unseen(b)])

    def edit_descales(name, blocks):
        for b, descales in enumerate(blocks if name != "q" else ()):
            idle = unseen(b, scenario.page or BLOCK)
            descales[:, idle] = junk(rng, descales[:, idle])

    trial = edited(kind, scenario, edit_tokens, edit_descales)
    for b, (rows, keys) in enumerate(zip(scenario.queries, scenario.keys, strict=True)):
        if scenario.bias is not None:
            bias = trial._rows_of(trial.bias, b)[:, :rows, :keys]
            bias[:, ~seen[b]] = junk(rng, bias[:, ~seen[b]])
        if scenario.page and not scenario.sglang and scenario.window and scenario.mask != "top_left":
            freed = np.flatnonzero(unseen(b, scenario.page) & (not scenario.documents))
            trial.arguments[3][b, freed] = rng.choice([-1, 0, NO_PAGE], len(freed))
    return trial


@forward_seeds
def test_junk_that_no_row_sees_changes_no_bit_of_the_result(arch, seed):
    scenario = mixture(seed, FEATURES)
    clean = run_forward(Trial(scenario), arch)
    clean.verify()
    dirty = run_forward(with_junk(Trial, scenario, clean, np.random.default_rng(seed)), arch)
    assert dirty.out.tobytes() == clean.out.tobytes()
    assert dirty.lse.tobytes() == clean.lse.tobytes()


@backward_seeds
def test_junk_that_no_row_sees_changes_no_bit_of_the_gradients(arch, seed):
    scenario, is_deterministic = mixture(seed, BACKWARD_FEATURES), seed % 4 < 2
    clean = BackwardTrial(scenario).forward("cpu").backward(arch, deterministic=is_deterministic)
    clean.verify()
    dirty = with_junk(BackwardTrial, scenario, clean, np.random.default_rng(seed))
    dirty.out[...], dirty.lse[...] = clean.out, clean.lse
    dirty.backward(arch, deterministic=is_deterministic)
    if arch == "sm_90" and not is_deterministic:  # a GPU adds dq up in no fixed order
        dirty.verify()
        del dirty.results["dq"]
    for name, result in dirty.results.items():
        # A gradient of zero may have either sign.
        np.testing.assert_array_equal(wide(result), wide(clean.results[name]), name)
