"""The options that change scores and weights: bias, alibi, soft cap, sinks, dropout and the user's functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import DTYPES, F32, I64, U64, Shape
from ckdsl.library.options import Options
from ckdsl.library.planner import FLOATS, Arguments, Planner, integer, real
from ckdsl.runtime.arrays import is_array
from ckdsl.runtime.helper import Helper

_FUNCTIONS = {
    "SCORE": ("score_fn", "s, b, h, i, j"),
    "MASK": ("mask_fn", "b, h, i, j"),
    "KEYS": ("keys_fn", "b, h, first, last"),
    "SLOPE": ("slope_fn", "s, b, h, i, j"),
    "GRADIENT": ("gradient_fn", "ds, s, b, h, i, j"),
}
_SMALLEST_CAP = float(np.finfo(np.float32).tiny)


def alibi_slopes(heads: int) -> NDArray[np.float32]:
    """The standard slopes: a geometric series over a power of two of heads, and one between its terms for the rest."""
    count = integer("heads", heads, 1)
    power = 1 << count.bit_length() - 1
    exponents = np.concatenate([8 * (np.arange(power) + 1), 4 * (2 * np.arange(count - power) + 1)])
    return (2.0 ** (-exponents / power)).astype(np.float32)


def score_arguments(planner: Planner, options: Options, rows: Shape, keys: int, is_exact: bool) -> Arguments:
    """`rows` is [entries, heads, tokens]. Unless `is_exact`, `keys` is only a bound on the lengths."""
    arguments: Arguments = {"sink_logits": planner.optional("sink_logits", options.sink_logits, "H", [F32])}
    if options.softcap is not None and (softcap := real("softcap", options.softcap)):
        if softcap < _SMALLEST_CAP:
            raise ArgumentError(f"'softcap' must be positive, or 0 for none, not {softcap}")
        arguments["softcap"] = softcap
    if bias := planner.optional("bias", options.bias, None, FLOATS):
        columns = keys if is_exact or bias.shape[-1:] in ((), (1,)) else bias.shape[-1]
        arguments["bias"] = bias.broadcast((*rows, columns))
    if slopes := planner.optional("alibi", options.alibi, None, [F32]):
        arguments["slopes"] = slopes.broadcast((planner.sizes["B"], planner.sizes["H"]))
    return arguments


def dropout_arguments(planner: Planner, options: Options) -> Arguments:
    rate = real("dropout", options.dropout)
    if not 0 <= np.float32(rate) < 1:
        raise ArgumentError(f"'dropout' is the chance of dropping a weight, from 0 to below 1, not {rate}")
    if not rate and options.store_randval is False:
        return {}
    if options.seed is None:
        raise ArgumentError(
            "dropout needs a 'seed': a new one for each call, and the same one again for that call's backward"
        )
    # A weight is kept if its byte is at most floor(255 * (1 - rate)), as in CK. The kernels scale by 1 / (1 - rate),
    # so the mean is exact only if they are given the share of bytes that this really drops.
    kept = int(np.float32(255) * (1 - np.float32(rate))) + 1
    arguments: Arguments = {"drop_rate": 1 - kept / 256}
    for name, value in (("seed", options.seed), ("offset", options.offset)):
        if is_array(value):
            word = planner.take(name, value, None, [U64, I64])
            if word.shape not in ((), (1,)):
                raise ArgumentError(f"'{name}' must hold one number, but its shape is {word.shape}")
            arguments[f"{name}_word"] = word.arranged()._replace(dtype=U64)
        else:
            arguments[name] = integer(name, value, 0, 2**64 - 1)
    return arguments


def user_functions(planner: Planner, options: Options) -> tuple[dict[str, object], Arguments]:
    """The functions as constants, and what is bound to them as arguments."""
    constants: dict[str, object] = {}
    arguments: Arguments = {}
    for constant, (option, usage) in _FUNCTIONS.items():
        if (function := getattr(options, option, None)) is None:
            continue
        if not isinstance(function, Helper):
            raise ArgumentError(
                f"'{option}' must be a fn({usage}) written in .ckd, as ckdsl.load(path)[name] gives, "
                f"not {type(function).__name__}"
            )
        constants[constant] = function.closure
        for name, value in function.arguments.items():
            bound: Any = planner.take(f"{option}.{name}", value, None, DTYPES.values()) if is_array(value) else value
            arguments[f"{constant}.{name}"] = bound
    return constants, arguments
