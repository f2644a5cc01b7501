"""The operands of `gemm`, each with its scales, checked in the caller's own terms."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckdsl.errors import ArgumentError, one_of
from ckdsl.ir.types import BF16, E2M1, E8M0, F16, F32, I8, U8, DType, Shape, cdiv
from ckdsl.library.planner import FLOATS, FP8, Planner, real
from ckdsl.runtime.arrays import is_array
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import concrete

BATCH_AXES, SCALE_BLOCK, MX_BLOCK = 2, 128, 32  # as in gemm.ckd
LEAST_GROUP = 16
ONE_GROUP = 2**30
NIBBLES = {"e2m1": E2M1, "u4": U8, "i4": I8}  # as gemm.ckd names them


@dataclass(frozen=True)
class Factor:
    """An operand as [E, F, lines, K], where the lines are the rows of a or the columns of b. So are its scales."""

    data: View
    nibble: DType | None = None  # what each half of a byte is
    number: float = 1.0
    scales: View | None = None  # of f32, for the product
    lines_per_scale: int = 1
    exponents: View | None = None  # of e8m0, for the matrix unit
    steps: View | None = None  # of a 4-bit operand that is dequantized before the product
    zeros: View | None = None
    group: int | None = None  # the elements that share a step, if it is dequantized
    bias: View | None = None  # [E, F, lines]

    @property
    def lines(self) -> int:
        return self.data.shape[-2]

    @property
    def depth(self) -> int:
        return self.data.shape[-1] * (2 if self.nibble else 1)

    @property
    def has_blocks(self) -> bool:
        return self.scales is not None and self.scales.shape[-1] != 1

    @property
    def is_plain(self) -> bool:
        return self.nibble is None and self.exponents is None

    @property
    def is_scaled(self) -> bool:
        return self.scales is not None or self.number != 1

    def scales_for(self, blocks: int) -> View | None:
        groups = cdiv(self.lines, self.lines_per_scale)
        return self.scales and self.scales.broadcast((*self.data.shape[:BATCH_AXES], groups, blocks))


def transposed(view: View) -> View:
    *batch, rows, columns = range(len(view.shape))
    return view.arranged(*batch, columns, rows)


def take_operands(planner: Planner, a: object, b: object) -> tuple[View, View]:
    left = planner.take("a", a, None, [*FLOATS, I8, U8])
    mixes_with = {F32: [], I8: [], F16: [U8], BF16: [U8]}.get(left.dtype, [*FP8, U8])
    right = planner.take("b", b, None, list(dict.fromkeys([left.dtype, *mixes_with])))
    for view in (left, right):
        if not 2 <= len(view.shape) <= 2 + BATCH_AXES:
            raise ArgumentError(
                f"'{view.name}' must be a matrix after at most {BATCH_AXES} batch axes, but its shape is {view.shape}"
            )
    columns, rows = left.shape[-1] * (1 + (left.dtype is U8)), right.shape[-2] * (1 + (right.dtype is U8))
    if columns != rows:
        halves = ", with two in each byte of u8" * (U8 in (left.dtype, right.dtype))
        raise ArgumentError(f"'a' has {columns} columns and 'b' has {rows} rows{halves}; they must agree")
    return left, right


def take_factor(
    planner: Planner, operand: View, batch: Shape, scale: object, form: object = None, zero: object = None
) -> Factor:
    """`form` and `zero` are b's."""
    name, has_scales = f"{operand.name}_scale", is_array(scale)
    given = planner.take(name, scale, None, [*FLOATS, E8M0]) if has_scales else None
    factor = Factor(_k_last(operand, operand, batch), _nibble(operand, form, given))
    if not has_scales and scale is not None:
        factor = replace(factor, number=real(name, scale))
    if zero is not None and factor.nibble is not U8:
        raise ArgumentError("'b_zero' is for b_format='u4'")
    if given and given.dtype is E8M0 and factor.nibble in (None, E2M1):
        return _with_exponents(factor, operand, given, batch)
    if operand.name == "b" and factor.nibble and (factor.nibble is not E2M1 or (given and given.shape[-2:-1] > (1,))):
        return _with_steps(factor, operand, given, planner.optional("b_zero", zero, None, [U8]), batch)
    return _with_scales(factor, operand, given, batch) if given else factor


def _k_last(view: View, operand: View, batch: Shape) -> View:
    batched = view.broadcast((*batch, *(1, 1, *view.shape)[-2:]))
    return batched if operand.name == "a" else transposed(batched)


def _nibble(operand: View, form: object, scale: View | None) -> DType | None:
    if operand.dtype is not U8:
        if form is not None:
            raise ArgumentError(f"'b_format' says what the bytes of a u8 'b' hold, but 'b' is {operand.dtype}")
        return None
    if form is None and operand.name == "b" and not (scale and scale.dtype is E8M0):
        raise ArgumentError(f"'b' is u8, so 'b_format' must say what each half of a byte is: {', '.join(NIBBLES)}")
    return E2M1 if form is None else NIBBLES[one_of("b_format", form, NIBBLES)]


def _with_scales(factor: Factor, operand: View, given: View, batch: Shape) -> Factor:
    if given.dtype is not F32:
        raise ArgumentError(f"'{given.name}' must be f32 or e8m0, not {given.dtype}")
    scales = _k_last(given, operand, batch)
    lines, (groups, blocks) = factor.lines, scales.shape[-2:]
    is_ambiguous = len(given.shape) == 1 and given.shape != (1,)
    fits = groups in (1, lines, cdiv(lines, SCALE_BLOCK)) and blocks in (1, cdiv(factor.depth, SCALE_BLOCK))
    if is_ambiguous or not fits:
        line, size = ("row", "M") if operand.name == "a" else ("column", "N")
        raise ArgumentError(
            f"'{given.name}' has the shape {given.shape}, and '{operand.name}' {operand.shape}; scales keep both "
            f"matrix axes, with one in all or one for each {SCALE_BLOCK} along K, and along {size} also one for each "
            f"{line}"
        )
    return replace(factor, scales=scales, lines_per_scale=1 if groups in (1, lines) else SCALE_BLOCK)


def _with_exponents(factor: Factor, operand: View, given: View, batch: Shape) -> Factor:
    if operand.dtype in (F32, I8):
        raise ArgumentError(f"'{given.name}' is e8m0, which scales e2m1, fp8, f16 or bf16, and not {operand.dtype}")
    exponents, wanted = _k_last(given, operand, batch), (factor.lines, cdiv(factor.depth, MX_BLOCK))
    if exponents.shape[-2:] != wanted:
        shape = wanted if operand.name == "a" else wanted[::-1]
        raise ArgumentError(
            f"'{given.name}' is e8m0, so it has one for each {MX_BLOCK} along K: its shape must end in {shape}, "
            f"but is {given.shape}"
        )
    return replace(factor, exponents=exponents)


def _with_steps(factor: Factor, operand: View, given: View | None, zeros: View | None, batch: Shape) -> Factor:
    for view in filter(None, (given, zeros)):
        groups, lines = (0, *view.shape)[-2:]
        is_even = groups == 1 or (groups > 1 and factor.depth % (groups * LEAST_GROUP) == 0)
        if not is_even or lines != factor.lines or (given and groups != given.shape[-2]):
            raise ArgumentError(
                f"'{view.name}' has the shape {view.shape}; for K={factor.depth} and N={factor.lines} in 4 bits, "
                f"scales and zero points end in one [K / group, N], where a multiple of {LEAST_GROUP} make a group"
            )
    count = concrete(next((view.shape[-2] for view in (given, zeros) if view), 1))
    steps, points = (view and _k_last(view, operand, batch) for view in (given, zeros))
    return replace(factor, steps=steps, zeros=points, group=concrete(factor.depth) // count if count > 1 else ONE_GROUP)
