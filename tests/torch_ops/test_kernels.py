"""Users' kernels as operators."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ckdsl
from ckdsl.torch import op
from support import ROOT
from torch_support import check, compare, devices, ints, places, randn

MODULE = ckdsl.loads("""
PARTS = 2

fn by_row(rows, *, gains: f32[N], shift: f32):
    return gains[rows] + shift

kernel scale[T = f16, D = 64, GAIN = None, SUMS = false](x: T[N, D], factor: f32 = 2.0, bias: T[D] = None) -> (
    y: T[N, D], sums: f32[N] if SUMS,
):
    grid i in range(0, N, 8)
    t = f32(x[i:i + 8]) * factor
    if GAIN is not None:
        t *= GAIN(i + arange(8))[:, None]
    if bias is not None:
        t += f32(bias)
    y[i:i + 8] = T(t)
    if SUMS:
        sums[i:i + 8] = sum(t, 1)

kernel histogram(x: i32[N], inout calls: i32[1]) -> (counts: i32[_Bins] = 0):
    grid i in range(N)
    atomic_add(counts[x[i]], 1)
    if i == 0:
        calls[0] = calls[0] + 1

kernel ends[tune BM = 4](starts: i32[B + 1]) -> (out: i32[cdiv(B, BM), PARTS]):
    grid i in range(0, B, BM)
    out[i // BM] = starts[i + arange(PARTS)]

schedule pairs for ends:
    BM = 2

kernel square(x: f32[N]) -> (y: f32[N]):
    grid i in range(0, N, 64)
    y[i:i + 64] = x[i:i + 64] ** 2
""")


def data(*shapes, **options):
    return [x.detach() for x in randn(*shapes, **options)]


@places
def test_a_kernel_from_a_file(arch, device):
    rms_norm = op(ckdsl.load(ROOT / "examples/rms_norm.ckd")["rms_norm"], **({"arch": arch} if arch else {}))
    x, weight = data((37, 80), (80,), device=device)
    check(rms_norm(x, weight), torch.rms_norm(x.double(), [80], weight.double(), 1e-6))
    torch.library.opcheck(rms_norm, (x, weight))


@devices
def test_defaults_optional_tensors_and_outputs(device):
    x, bias = data((9, 16), (16,), device=device)
    check(op(MODULE["scale"])(x), 2 * x.double())
    with_sums = op(MODULE["scale"], SUMS=True)
    y, sums = with_sums(x, bias=bias, factor=3)
    check(y, 3 * x.double() + bias)
    check(sums, (3 * x.double() + bias).sum(1))
    torch.library.opcheck(with_sums, (x, 0.5, bias))


@devices
def test_the_parameters_of_a_function_constant(device):
    x, gains = data((9, 16), (9,), dtype=torch.float32, device=device)
    scale = op(MODULE["scale"], GAIN=MODULE["by_row"].bind(shift=1.0))
    check(scale(x, gains=gains), 2 * x.double() * (gains[:, None] + 1))
    torch.library.opcheck(scale, (x,), {"gains": gains})


@devices
def test_a_written_tensor_and_a_free_size(device):
    histogram, calls = op(MODULE["histogram"]), ints([0], device)
    compiled = torch.compile(lambda x: histogram(x, calls, _Bins=len(x) - 1), fullgraph=True, backend="aot_eager")
    assert compiled(ints([2, 0, 2, 2], device)).tolist() == [1, 0, 3]
    assert compiled(ints([3, 3, 1, 0, 0], device)).tolist() == [2, 1, 0, 2] and calls.item() == 2
    torch.library.opcheck(histogram, (ints([1, 0], device), calls, 3))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_shapes_that_follow_from_a_schedule(is_compiled):
    template = MODULE["ends"]
    ends = op(template.compile(schedule="pairs", arch="cpu")) if is_compiled else op(template, schedule="pairs")
    starts = torch.arange(6, dtype=torch.int32)
    assert ends(starts).tolist() == [[0, 1], [2, 3], [4, 5]]
    torch.library.opcheck(ends, (starts,))


def test_sizes_stay_symbolic_and_constants_do_not():
    scale, backend = op(MODULE["scale"]), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: scale(x).flatten(), fullgraph=True, dynamic=True, backend=backend)
    for x, graphs in zip(data((9, 16), (21, 16), (9, 24)), (1, 1, 2), strict=True):
        check(compiled(x), 2 * x.double().flatten())
        assert backend.frame_count == graphs


def test_a_name_and_a_gradient():
    square = op(MODULE["square"], "ckdsl_tests::square")
    square.register_autograd(
        lambda ctx, dy: 2 * ctx.saved_tensors[0] * dy,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    compare(torch.ops.ckdsl_tests.square, torch.square, randn((70,), dtype=torch.float32))


def test_kernels_of_one_name_stay_apart():
    text = "kernel f(x: f32[4]) -> (y: f32[4]):\n    y[:] = x + {}\n"
    operators = [op(ckdsl.loads(text.format(step))["f"]) for step in (1.0, 2.0, 1.0)]
    assert [each(torch.zeros(4))[0].item() for each in operators] == [1, 2, 1]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: op(MODULE["by_row"]), "takes a kernel"),
        (lambda: op(MODULE["scale"], SUM=True), "did you mean 'SUMS'"),
        (lambda: op(MODULE["scale"], factor=1.0), "pass it to the operator"),
        (lambda: op(MODULE["square"].compile(arch="cpu"), arch="cpu"), "was fixed"),
        (lambda: op(MODULE["square"])(torch.zeros(4, 4)), "must have the axes"),
        (lambda: op(MODULE["histogram"])(ints([0], "cpu"), ints([0], "cpu")), "no argument determines"),
        (lambda: op(MODULE["histogram"])(ints([0], "meta"), ints([0], "meta")), "no argument determines"),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        attempt()
