"""The float64 gradients, against finite differences and against torch's autograd."""

import numpy as np
import pytest

from .backward_reference import Sequence
from .reference import band

VARIABLES = ["q", "k", "v", "bias", "sink_logits"]
cases = pytest.mark.parametrize("softcap", [None, 1.5])


def example(softcap):
    rng = np.random.default_rng(0)
    draw = rng.standard_normal
    seen = band(7, 5, -2, 2, 0)  # two rows see only their sink
    dropout = (rng.random((4, 7, 5)) < 0.8) / 0.8
    arrays = [draw(shape) for shape in [(4, 7, 6), (2, 5, 6), (2, 5, 3), (4, 7, 5), 4]]
    sequence = Sequence(*arrays, 0.4, softcap, draw((4, 7, 5)), draw((4, 1, 1)), seen, dropout)
    return sequence, draw((4, 7, 3)), draw((4, 7))


def loss(xp, x, do, dlse):
    """From the definition, in numpy or in torch. `x` maps the fields of a Sequence."""
    total = 0
    for h in range(4):
        s = x["scale"] * x["q"][h] @ x["k"][h // 2].T
        s = x["softcap"] * xp.tanh(s / x["softcap"]) if x["softcap"] else s
        s = s + x["bias"][h] + x["alibi"][h]
        weights = xp.exp(s + x["ripple"][h] * xp.sin(s)) * x["seen"]
        sums = weights.sum(1) + xp.exp(x["sink_logits"][h])
        o = (weights / sums[:, None] * x["dropout"][h]) @ x["v"][h // 2]
        total = total + (o * do[h]).sum() + (xp.log(sums) * dlse[h]).sum()
    return total


@cases
@pytest.mark.parametrize("name", VARIABLES)
def test_against_finite_differences(softcap, name):
    sequence, do, dlse = example(softcap)
    value = getattr(sequence, name)
    for index, slope in np.ndenumerate(sequence.gradients(do, dlse)[name]):
        step = np.zeros_like(value)
        step[index] = 1e-6
        high, low = (loss(np, vars(sequence) | {name: value + sign * step}, do, dlse) for sign in (1, -1))
        assert slope == pytest.approx((high - low) / 2e-6, abs=1e-7)


@cases
def test_against_autograd(softcap):
    torch = pytest.importorskip("torch")
    sequence, do, dlse = example(softcap)
    arrays = {name: x for name, x in vars(sequence).items() if isinstance(x, np.ndarray)}
    tensors = {name: torch.tensor(x, requires_grad=name in VARIABLES) for name, x in arrays.items()}
    loss(torch, vars(sequence) | tensors, torch.tensor(do), torch.tensor(dlse)).backward()
    for name, gradient in sequence.gradients(do, dlse).items():
        np.testing.assert_allclose(gradient, tensors[name].grad.numpy(), rtol=1e-10, atol=1e-12)
