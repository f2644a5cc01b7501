"""What a program must give, and how far rounding may move each element.

A schedule may change a result by rounding and no more. How much that is depends on the element: a difference in the
last place can tip a cast to fp8, and a large scale magnifies it. So this measures it, as Monte Carlo arithmetic does.
The interpreter runs the kernel again with each inexact operation jittered, by a noise and then by its negative, so a
cast that could tip does in one of the two.
"""

import itertools
import re
from pathlib import Path

import ml_dtypes
import numpy as np

import ckdsl
from programs.program import INEXACT

JITTER = Path(__file__).with_name("jitter.ckd").read_text()
PAIRS, MARGIN = 12, 4  # of jittered runs; and the factor on the farthest that any of them moved an element
FLOOR = 1e-5  # of 1 + |x|, for the additions and multiplications, which are not jittered
LARGEST_TILE, STRIDE = 2**16, 101  # each operation reads the noise from its own multiple of the stride


class Reference:
    def __init__(self, program):
        self.program = program
        self.exact = self._interpret(ckdsl.loads(INEXACT + program.body)["random"])

    def _interpret(self, kernel, **more):
        outputs = self.program.draft.fresh_outputs(1)
        kernel(**self.program.draft.arguments, **outputs, **more, arch="cpu")
        return outputs

    def _jittered_runs(self):
        arch, starts = self.program.arch, itertools.count(0, STRIDE)

        def stand_in(call):
            noise = f"noise[{next(starts)}:]"
            has_its_own = call[1] in ("dot", "sum", "inexact")
            return f"jittered_{call[1]}({noise}, " if has_its_own else f"jittered_function({noise}, {call[1]}, "

        body = re.sub(r"\b(dot|sum|inexact|exp2?|log|tanh|sigmoid|rsqrt)\(", stand_in, self.program.body)
        # docs/schedules.md: gfx90a reads a denormal operand as zero, and wgmma sums fp8 products with about 14 bits.
        target = (
            f"SMALLEST_F16_OPERAND = 2.0 ** {-14 if arch == 'gfx90a' else -126}\n"
            f"FP8_DOT_ROUNDING = 2.0 ** {-11 if arch == 'sm_90' else -18}\n"
        )
        kernel = ckdsl.loads(target + JITTER + body.replace("random(", "random(noise: f32[_Noise],"))["random"]
        rng, size = np.random.default_rng(0), LARGEST_TILE + next(starts)
        for _ in range(PAIRS):
            noise = (rng.uniform(0.5, 1, size) * rng.choice([-1, 1], size)).astype(np.float32)
            yield self._interpret(kernel, noise=noise)
            yield self._interpret(kernel, noise=-noise)

    def wrong_elements(self, outputs):
        """For each output that has any, their mask. Each run can only excuse more, so most programs need few."""
        wrong = dict.fromkeys(outputs, True)
        for run in itertools.chain([self.exact], self._jittered_runs()):
            wrong = {name: mask & ~_agrees(outputs[name], self.exact[name], run[name]) for name, mask in wrong.items()}
            if not (wrong := {name: mask for name, mask in wrong.items() if mask.any()}):
                break
        return wrong

    def check(self, outputs):
        for name, mask in self.wrong_elements(outputs).items():
            first = tuple(np.argwhere(mask)[0].tolist())
            got, exact = outputs[name][first], self.exact[name][0, *first[1:]]
            raise AssertionError(
                f"{mask.sum()} of the {mask.size} elements of {name} are wrong on {self.program.arch}. "
                f"At {first} it has {got}, not {exact}.\n\n{self.program.source}"
            )


def _agrees(got, exact, jittered):
    """A NaN or an infinity must be where the interpreter has the same."""
    last_place = float(ml_dtypes.finfo(got.dtype).eps)
    got, exact, jittered = (array.astype(np.float32) for array in (got, exact, jittered))
    with np.errstate(invalid="ignore", over="ignore"):
        moved = np.nan_to_num(np.abs(jittered - exact), nan=0, posinf=0)
        tolerance = MARGIN * moved + FLOOR + (FLOOR + last_place) * np.abs(exact)
        is_near = np.isfinite(exact) & (np.abs(got - exact) <= tolerance)
    return is_near | (got == jittered) | (np.isnan(got) & np.isnan(jittered))
