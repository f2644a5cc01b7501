"""The gradients of attention over one sequence, in float64. test_backward_reference.py checks them."""

from dataclasses import dataclass

import numpy as np

from .reference import seen_product, softmax


@dataclass
class Sequence:
    """Arrays are [heads, tokens, size], or broadcast to [H, Sq, Sk]."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    bias: np.ndarray
    sink_logits: np.ndarray  # -inf for none
    scale: float
    softcap: float | None
    alibi: np.ndarray  # the term to add
    ripple: np.ndarray  # the user's function is s + ripple * sin(s), of finite scores
    seen: np.ndarray
    dropout: np.ndarray  # the factor of each weight

    def gradients(self, do, dlse, o=None):
        """Of sum(o * do) + sum(lse * dlse), by the name of each argument. A given `o` takes the exact one's place."""
        group = len(self.q) // len(self.k)
        k, v = np.repeat(self.k, group, 0), np.repeat(self.v, group, 0)
        scaled = self.scale * self.q @ k.mT
        capped = self.softcap * np.tanh(scaled / self.softcap) if self.softcap else scaled
        moved = capped + self.bias + self.alibi
        angle = np.where(np.isinf(moved), 0, moved)
        weights, _ = softmax(np.where(self.seen, moved + self.ripple * np.sin(angle), -np.inf), self.sink_logits)

        weights = np.where(self.seen, weights, 0)
        d_weights = np.where(self.seen, do @ v.mT * self.dropout, 0)
        through_total = dlse - (weights * d_weights if o is None else o * do).sum(-1)
        d_bias = weights * (d_weights + through_total[..., None]) * (1 + self.ripple * np.cos(angle))
        d_bias = np.where(self.seen, d_bias, 0)
        d_dots = d_bias * self.scale * (1 - (capped / self.softcap) ** 2 if self.softcap else 1)
        sink_weights = np.where(np.isinf(self.sink_logits)[:, None], 0, 1 - weights.sum(-1))

        def over_groups(x):
            return x.reshape(len(self.k), group, *x.shape[1:]).sum(1)

        return {
            "q": seen_product(d_dots, k, self.seen),
            "k": over_groups(seen_product(d_dots.mT, self.q, self.seen.T)),
            "v": over_groups(seen_product((weights * self.dropout).mT, do, self.seen.T)),
            "bias": d_bias,
            "sink_logits": (sink_weights * through_total).sum(-1),
        }
