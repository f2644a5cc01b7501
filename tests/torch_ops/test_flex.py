"""The reference is torch's own evaluation of each mod over all the scores, and a softmax in float64."""

import functools
import importlib.util
import math
import random

import pytest
import torch
import torch.nn.functional as F
from attn_gym import masks, mods
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask
from torch.utils.checkpoint import checkpoint

import ckdsl
from ckdsl.torch import flex_attention, flex_source
from support import AMD, ROOT, needs_hopper
from torch_support import check, needs_cuda, randn, widened

spec = importlib.util.spec_from_file_location("gym", ROOT / "benchmarks/gym.py")
spec.loader.exec_module(gym := importlib.util.module_from_spec(spec))
GYM = list(gym.variants(1, 1, 64, "cpu"))
SHAPES = (2, 4, 37, 16), (2, 2, 50, 16), (2, 2, 50, 16)


class Gathers(torch.overrides.TorchFunctionMode):
    """torch's own mode for this has no derivative where an index leaves axes over."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(isinstance(part, torch.Tensor) for part in index):
                return torch.ops.aten.index(args[0], [torch.as_tensor(part, device=args[0].device) for part in index])
        return func(*args, **(kwargs or {}))


def reference(q, k, v, score_mod=None, mask_mod=None, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    axes = [torch.arange(size, device=q.device) for size in scores.shape]
    with Gathers():
        if score_mod:
            scores = theirs._vmap_for_bhqkv(score_mod, prefix=(0,))(scores, *axes).double()
        if mask_mod:
            scores = scores.masked_fill(~theirs._vmap_for_bhqkv(mask_mod, prefix=())(*axes), -math.inf)
    return torch._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def gradients(o, inputs):
    do = randn(o.shape, dtype=torch.float16, device=o.device, seed=99).detach().to(o.dtype)
    return torch.autograd.grad(o, inputs, do, materialize_grads=True)


def compare(make_mod, *tables, mask_mod=None, attend=flex_attention, shapes=SHAPES, **options):
    """`make_mod` gives a score_mod of the tables, so that the reference can have them in float64."""
    inputs = [*randn(*shapes, dtype=torch.float32), *tables]
    blocks = mask_mod and create_block_mask(mask_mod, None, None, shapes[0][2], shapes[1][2], "cpu", 16)
    wide = [widened(x) for x in inputs]
    got = attend(*inputs[:3], make_mod(*inputs[3:]), blocks, enable_gqa=True, **options)
    expected = reference(*wide[:3], make_mod(*wide[3:]), mask_mod, options.get("scale"))[0]
    check(got, expected)
    wanted = [[x for x in side if x.requires_grad] for side in (inputs, wide)]
    for pair in zip(*map(gradients, (got, expected), wanted), strict=True):
        check(*pair)


def test_the_list_of_gyms_functions_is_whole():
    exported = [name for module in (masks, mods) for name in dir(module) if name.startswith("generate_")]
    assert not [name for name in exported if name + "(" not in (ROOT / "benchmarks/gym.py").read_text()]


def places():
    for name in GYM:
        yield pytest.param(name, None, "cpu")
        yield pytest.param(name, None, "cuda", marks=[needs_cuda, needs_hopper])
        for arch in AMD:
            yield pytest.param(name, arch, "cpu", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "arch", "device"), [*places()])
def test_attention_gym(name, arch, device):
    length, size, block, dtype = (
        (64, 16, 16, torch.float32) if arch is None and device == "cpu" else (256, 64, 64, torch.float16)
    )
    ours, wide = (gym.variants(2, 2, length, device, kind)[name]() for kind in (torch.float32, torch.float64))
    extents = (2, 2) if ours.is_per_head else (None, None)
    blocks = ours.mask_mod and create_block_mask(ours.mask_mod, *extents, length, length, device, block)
    inputs = randn(*[(2, 2, length, size)] * 3, dtype=dtype, device=device)
    got = flex_attention(*inputs, ours.score_mod, blocks, arch=arch)
    expected = reference(*(exact := [widened(x) for x in inputs]), wide.score_mod, wide.mask_mod)[0]
    check(got, expected)
    for pair in zip(
        gradients(got, [*inputs, *ours.learned]), gradients(expected, [*exact, *wide.learned]), strict=True
    ):
        check(*pair, dtype)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_reference_is_torchs_flex_attention():
    q, k, v = (x.detach() for x in randn(*SHAPES, dtype=torch.float64))
    score_mod, mask_mod = mods.generate_alibi_bias(4), lambda b, h, i, j: (i > j) & (j % 3 != h)
    blocks = create_block_mask(mask_mod, None, 4, 37, 50, "cpu")
    got = theirs.flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)
    assert torch.allclose(got, reference(q, k, v, score_mod, mask_mod)[0], atol=1e-12)


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return (x * 0).round() + x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def in_place(s, b, h, i, j):
    s = s * 2
    s += (i - j).abs_().float().log1p_()
    return s


SCORES = {
    "identity": lambda s, b, h, i, j: s,
    "no_score": lambda s, b, h, i, j: (i - j) / 7,
    "in_place": in_place,
    "detach": lambda s, b, h, i, j: s * s.detach().sigmoid(),
    "custom_backward": lambda s, b, h, i, j: StraightThrough.apply(s),
    "activations": lambda s, b, h, i, j: F.silu(s) + F.softplus(s) + F.relu(s) + F.leaky_relu(s) + F.elu(s),
    "powers": lambda s, b, h, i, j: s**2 / 4 + 2**s / 4 + (s * s + 1) ** -0.3 + (-1.0) ** j + 2 ** (h + 1) / (j + 1),
    "hidden_by_where": lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf).masked_fill(j == 3, -1e30),
    "clamps": lambda s, b, h, i, j: s.clamp(-1, 1) + s.clamp_min(0.3) + torch.max(s, -s) + torch.sub(s, i, alpha=0.01),
    "casts": lambda s, b, h, i, j: (
        s + ((i - j) / 3).long() + (j * 37).to(torch.uint8) / 200 + (i * 37.1).bfloat16() % 2
    ),
    "a_table_of_its_own": lambda s, b, h, i, j: s * torch.tensor([1.0, 0.5, 2.0, -1.0])[h] + torch.tensor(0.5),
    "a_hash": lambda s, b, h, i, j: s + ((i * 2654435761 + j * 40503) % 97 ^ (j << 33) >> 31) / 50,
}


@pytest.mark.parametrize("name", SCORES)
def test_score_mods(name):
    compare(lambda: SCORES[name])


LEARNED = {
    "relative": ((4, 86), lambda x: lambda s, b, h, i, j: s + x[h, i - j + 49]),
    "negative_indices": ((86,), lambda x: lambda s, b, h, i, j: s + x[i - j]),
    "chained": ((4, 37, 50), lambda x: lambda s, b, h, i, j: s + x[h][i][j]),
    "rows_and_keys": ((2, 50), lambda x: lambda s, b, h, i, j: s * x[0, i] + x[1, j] * x[b, j]),
    "one_number": ((), lambda x: lambda s, b, h, i, j: (s * x).tanh()),
    "prepared": ((4,), lambda x: lambda s, b, h, i, j: s * x.softmax(0).flip(0)[h]),
    "part_of_a_row": ((50, 2), lambda x: lambda s, b, h, i, j: s * x[j][0] + x[j][-1] + x[..., 0][j]),
    "embedding": ((9, 4), lambda x: lambda s, b, h, i, j: s + F.embedding((i - j) % 9, x)[h]),
    "two_views": ((2, 50, 3), lambda x: lambda s, b, h, i, j: s + (x[0][i] - x[1][j]).square().mean()),
}


@pytest.mark.parametrize("name", LEARNED)
def test_captured_tensors_get_gradients(name):
    shape, make_mod = LEARNED[name]
    compare(make_mod, randn(shape, dtype=torch.float32, seed=5), mask_mod=lambda b, h, i, j: i + 13 >= j, scale=0.3)


@pytest.mark.parametrize("seed", range(8))
def test_integer_arithmetic_is_that_of_int64(seed):
    draw = random.Random(seed)

    def expression(depth):
        if not depth:
            return draw.choice(["i", "j", "h", "(i - j)"])
        a, b, number = expression(depth - 1), expression(depth - 1), draw.choice([-7, 3, 16, 40503])
        forms = [f"({a} {sign} {b})" for sign in "+-&|^"] + [f"({a} {sign} {number})" for sign in ("*", "*", "//", "%")]
        forms += [f"torch.div({a}, {b} | 1, rounding_mode='trunc')", f"torch.fmod({a}, {b} | 1)", f"({a} << 13)"]
        return draw.choice([*forms, f"torch.where({a} < {b}, {a}, {number})", f"{a}.int().long()", f"(~{a}).abs()"])

    mod = eval(f"lambda s, b, h, i, j: s + ({expression(3)} + {expression(3)}) % 5")
    compare(lambda: mod)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_torch_compile(backend):
    def attend(q, k, v, _, blocks, enable_gqa):
        slopes = q.mean((0, 2, 3))  # of the graph's own making
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - k.shape[2]), blocks, None, enable_gqa)

    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    for length in (50, 40, 45):
        q, k, v = randn(SHAPES[0], *[(2, 2, length, 16)] * 2, dtype=torch.float32)
        blocks = create_block_mask(masks.generate_sliding_window(length - 30), None, None, 37, length, "cpu", 16)
        got, expected = (function(q, k, v, None, blocks, True) for function in (compiled, attend))
        check(got, expected)
        for pair in zip(gradients(got, [q, k, v]), gradients(expected, [q, k, v]), strict=True):
            check(*pair)


def test_compiled_as_torchs_own_is():
    attend = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    compare(LEARNED["relative"][1], randn((4, 86), dtype=torch.float32), mask_mod=masks.causal_mask, attend=attend)


def test_another_tensor_or_integer_makes_no_other_source():
    def source(table, shift):
        return flex_source(lambda s, b, h, i, j: s + table[j + shift])

    assert len({source(torch.randn(size), 3) for size in (60, 70, 80)}) == 1
    assert len({source(torch.randn(99), shift) for shift in range(20)}) <= 5
    for shift in (21, -4):
        compare(lambda x, shift=shift: lambda s, b, h, i, j: s + x[j + shift], torch.randn(99))


def test_the_source_can_be_read_and_used():
    slopes = torch.rand(4)
    source = flex_source(lambda s, b, h, i, j: s + slopes[h] * (j - i), masks.causal_mask)
    assert "x0[h]" in source and "i >= j" in source and "i64" not in source
    q, k, v = (x.detach() for x in randn(*SHAPES, dtype=torch.float32))
    got = ckdsl.attention(q, k, v, score_fn=ckdsl.loads(source)["score"].bind(x0=slopes), arch="cpu")
    check(got, reference(q.double(), k.double(), v.double(), lambda s, b, h, i, j: s + slopes[h] * (j - i))[0])


def test_the_lists_of_a_block_mask_count_and_may_be_rewritten():
    q, k, v = (x.detach() for x in randn(*[(1, 1, 32, 16)] * 3, dtype=torch.float32))
    indices = torch.tensor([[[[1, 0], [0, 1]]]], dtype=torch.int32)
    blocks = BlockMask.from_kv_blocks(torch.ones(1, 1, 2, dtype=torch.int32), indices, BLOCK_SIZE=16)
    for mask_mod in (lambda b, h, i, j: i // 16 != j // 16, lambda b, h, i, j: i // 16 == j // 16):
        check(flex_attention(q, k, v, block_mask=blocks), reference(*map(widened, (q, k, v)), None, mask_mod)[0])
        indices.copy_(indices.flip(-1))


def test_lse_shared_keys_and_rows_that_see_nothing():
    q, k, v = inputs = randn((3, 2, 20, 16), (1, 2, 30, 16), (1, 2, 30, 8), dtype=torch.float32)
    blocks = create_block_mask(mask_mod := lambda b, h, i, j: i > j + b, 3, None, 20, 30, "cpu", (16, 32))
    o, aux = flex_attention(q, k, v, block_mask=blocks, return_aux=AuxRequest(lse=True))
    expected, lse = reference(*(wide := [widened(x) for x in inputs]), None, mask_mod)
    check(o, expected)
    assert torch.equal(aux.lse.isinf(), lse.isinf()) and aux.max_scores is None
    assert torch.equal(flex_attention(q, k, v, block_mask=blocks, return_lse=True)[1], aux.lse)
    rows = reference(wide[0][:, :, 3:], *wide[1:], None, lambda b, h, i, j: mask_mod(b, h, i + 3, j))[1]
    for pair in zip(gradients(aux.lse[:, :, 3:], [q, k]), gradients(rows, wide[:2]), strict=True):
        check(*pair)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes(context):
    bias, inputs = torch.randn(50), randn(*SHAPES, dtype=torch.bfloat16)
    with context():
        blocks = create_block_mask(masks.causal_mask, None, None, 37, 50, "cpu")
        got = flex_attention(*inputs, score_mod := lambda s, b, h, i, j: s + bias[j], blocks, enable_gqa=True)
    check(got, reference(*map(widened, inputs), score_mod, masks.causal_mask)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda s, b, h, i, j: s.lgamma()}, "'score_mod' cannot run in a kernel: it calls .*lgamma"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.rand_like(s)}, "it calls .*(rand|uniform)"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, "torch cannot trace 'score_mod'"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(3)}, "must give one number"),
        ({"score_mod": "alibi"}, "must be a function"),
        ({"enable_gqa": False}, "pass enable_gqa=True"),
        ({"kernel_options": {"BLOCK_M": 64}}, "BLOCK_M"),
        ({"return_aux": AuxRequest(max_scores=True)}, "max_scores"),
        ({"block_mask": lambda: create_block_mask(masks.causal_mask, 1, 1, 64, 64, "cpu")}, r"is for \(64, 64\)"),
        ({"block_mask": lambda: create_block_mask(masks.causal_mask, 1, 1, 37, 50, "cpu", 8)}, "16"),
    ],
)
def test_what_is_refused_is_named(options, message):
    options = {name: x() if name == "block_mask" else x for name, x in options.items()}
    with pytest.raises(ckdsl.ArgumentError, match=message):
        flex_attention(*randn(*SHAPES), **{"enable_gqa": True} | options)


class Biased(torch.nn.Module):
    """Its mod is a method, which reads a layer, a buffer and two numbers."""

    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.table, self.gain, self.reach = attend, torch.nn.Embedding(9, 4), 0.5, 4
        self.register_buffer("shifts", torch.tensor([0, 3]))

    def mod(self, score, b, h, i, j):
        return score * self.gain + self.table.weight[(i - j + self.shifts[b]).clamp(-self.reach, self.reach) + 4, h]

    def forward(self, q, k, v):
        return self.attend(q, k, v, self.mod)


WRAPPERS = {
    "eager": lambda model, inputs: model,
    "checkpoint": lambda model, inputs: functools.partial(checkpoint, model, use_reentrant=False),
    "dynamic": lambda model, inputs: torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True),
    "compiled checkpoint": lambda model, inputs: torch.compile(
        lambda *x: checkpoint(model, *x, use_reentrant=False), backend="aot_eager", fullgraph=True
    ),
    "strict export": lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
    "export": lambda model, inputs: torch.export.export(model, inputs, strict=False).module(),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_module_whose_settings_change(name):
    ours, theirs = (
        Biased(functools.partial(flex_attention, enable_gqa=True)),
        Biased(lambda *x: reference(*x)[0]).double(),
    )
    for gain, reach in [(0.5, 4), (0.7, 3), (0.9, 2), (0.9, 1), (0.3, 0)]:
        ours.gain, ours.reach = theirs.gain, theirs.reach = gain, reach
        inputs = tuple(randn((2, 4, 1 + reach, 16), *SHAPES[1:], dtype=torch.float32))
        got, expected = WRAPPERS[name](ours, inputs)(*inputs), theirs(*map(widened, inputs))
        check(got, expected)
        if reach:
            check(*(gradients(o, [model.table.weight])[0] for o, model in ((got, ours), (expected, theirs))))


def test_a_mod_that_is_no_function_and_a_graph_that_breaks():
    def shifted(score, b, h, i, j, table):
        return score + table[j]

    def attend(*inputs, **options):
        torch._dynamo.graph_break()
        return flex_attention(*inputs, **options)

    for function in (attend, torch.compile(attend, backend="aot_eager")):
        compare(lambda x: functools.partial(shifted, table=x), randn((50,), dtype=torch.float32), attend=function)


def test_a_narrow_table_and_determinism():
    table, inputs = randn((50,), dtype=torch.bfloat16), randn(*SHAPES, dtype=torch.bfloat16)
    score_mod = lambda s, b, h, i, j: s + table[j]  # noqa: E731
    got, expected = flex_attention(*inputs, score_mod, enable_gqa=True), reference(*map(widened, inputs), score_mod)[0]
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(ckdsl.ArgumentError, match="not deterministic"):
            got.sum().backward(retain_graph=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (gradients(got, [table])[0] - (wanted := gradients(expected, [table])[0])).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("name", ["flex_attention", "list_blocks"])
def test_the_operators_are_well_behaved(name):
    table, blocks = randn((50,), dtype=torch.float32), create_block_mask(masks.causal_mask, 1, 1, 37, 50, "cpu", 16)
    listing = [blocks.kv_num_blocks, blocks.kv_indices], 37, 50, [16, 16], None
    source = flex_source(lambda s, b, h, i, j: s + table[j], backward=True)
    inputs, lists = randn(*SHAPES, dtype=torch.float32), torch.ops.ckdsl.list_blocks(*listing)
    call = *inputs, [table], lists, [], [16, 16], source, None, None
    torch.library.opcheck(getattr(torch.ops.ckdsl, name), listing if name == "list_blocks" else call)


def test_without_dynamo():
    with torch.compiler.set_stance("force_eager"), pytest.raises(ckdsl.ArgumentError, match="switched off"):
        flex_source(SCORES["identity"])
