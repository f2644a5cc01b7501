"""Makes a plan from the arguments of a library call, and checks them in the caller's own terms."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.ir.host import Number
from ckdsl.ir.types import BF16, DTYPES, F16, F32, FROM_NUMPY, I32, I64, DType, Shape
from ckdsl.library.sources import library_file
from ckdsl.runtime import devices
from ckdsl.runtime.arrays import Array, describe, is_array, stream_of
from ckdsl.runtime.binding import LARGEST_F32
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import Buffer, Plan, Step, View
from ckdsl.runtime.shapes import Declared, Sizes
from ckdsl.runtime.symbols import concrete
from ckdsl.targets import TARGETS

FLOATS = (F32, F16, BF16, *(dtype for dtype in DTYPES.values() if dtype.is_fp8))
FP8 = tuple(dtype for dtype in FLOATS if dtype.size == 1)
WIDE_FLOATS = tuple(dtype for dtype in FLOATS if dtype.size > 1)
_SCALED_PROCESSORS = ContextVar[int | None]("processors", default=None)

Arguments = dict[str, View | Number | None]


class Planner:
    def __init__(self, tensors: Collection[object], arch: str | None, device: str, debug: bool) -> None:
        """`tensors` are the call's main arrays, which settle its GPU and its stream."""
        self.stream, self.device, self.debug = stream_of(tensors), device, flag("debug", debug)
        self.sizes = Sizes()
        self.arrays: dict[str, Array] = {}
        self._arch = arch
        self._objects: dict[str, Any] = {}
        self._buffers: dict[str, Buffer] = {}
        self._steps: list[Step] = []
        self._example = ""
        self._gpu: int | None = None

    @functools.cached_property
    def arch(self) -> str:
        return devices.choose_arch(self._arch, devices.requested_device(self.device), self._gpu)

    @property
    def processors(self) -> int:
        """The multiprocessors of the GPU that holds the arrays, or with host arrays those of the target's card."""
        gpu = None if self._gpu is None else devices.choose_device(self.arch, self.device, self._gpu)
        if isinstance(gpu, Driver):
            return gpu.multiprocessors
        # The interpreter runs one program at a time.
        return _SCALED_PROCESSORS.get() or (TARGETS[self.arch].rates.processors if self.arch in TARGETS else 1)

    def take(self, name: str, obj: object, axes: str | None, dtypes: Collection[DType]) -> View:
        """One of the caller's arrays. `axes` names its sizes, which must agree with those of the arrays before it."""
        try:
            array = describe(obj, self.stream)
        except ArgumentError as error:
            raise ArgumentError(f"'{name}': {error.message}") from None
        dtype = FROM_NUMPY.get(array.dtype)
        if dtype is None or dtype not in dtypes:
            raise ArgumentError(f"'{name}' must be {' or '.join(map(str, dtypes))}, not {dtype or array.dtype}")
        if axes is not None:
            self.sizes.learn([declared := Declared(name, axes.split(), array.shape)])
            self.sizes.check(declared)
        if not self._example or (self._gpu is None and array.gpu is not None):
            self._example, self._gpu = name, array.gpu
        self._objects[name], self.arrays[name] = obj, array
        return View.whole(name, dtype, array.shape)

    def optional(self, name: str, obj: object, axes: str | None, dtypes: Collection[DType]) -> View | None:
        return None if obj is None else self.take(name, obj, axes, dtypes)

    def indices(self, name: str, obj: object, axes: str | None) -> View:
        """Lengths or a table. The kernels read int64 ones in place, by their low words."""
        return self.take(name, obj, axes, [I32, I64])._replace(dtype=I32)

    def optional_indices(self, name: str, obj: object, axes: str | None) -> View | None:
        return None if obj is None else self.indices(name, obj, axes)

    def make(
        self, name: str, dtype: DType, shape: Shape, fill: Number | None = None, within: str | None = None
    ) -> View:
        self._buffers[name] = Buffer(dtype, shape, fill, within)
        return View.whole(name, dtype, shape)

    def output(self, name: str, given: object, axes: str, dtype: DType, fill: Number | None = None) -> View:
        """The caller's array if there is one, and otherwise a new one, which `fill` is for."""
        if given is not None:
            return self.take(name, given, axes, [dtype])
        return self.make(name, dtype, tuple([self.sizes[size] for size in axes.split()]), fill)

    def launch(
        self, file: str, kernel: str, schedule: str | None, constants: Mapping[str, object], arguments: Arguments
    ) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        self._steps.append(Step(file, kernel, schedule, {name: concrete(x) for name, x in constants.items()}, given))

    def finish(self, *results: View | None) -> PlannedCall:
        names = tuple([view.name for view in results if view])
        plan = Plan(self.arch, self.device, self.debug, self._buffers, tuple(self._steps), names, self._example)
        sources = [library_file(step.file)[step.kernel] for step in self._steps]
        return PlannedCall(plan, self._objects, self.arrays, self.stream, sources)


@contextlib.contextmanager
def scaled_down(processors: int | None = 16) -> Iterator[None]:
    """Plans new calls on host arrays for a small GPU, so that one which is quick to emulate gets a large one's plan."""
    token = _SCALED_PROCESSORS.set(processors)
    try:
        yield
    finally:
        _SCALED_PROCESSORS.reset(token)


def rank(obj: object) -> int | None:
    """The number of an array's axes, or None for anything else."""
    if not is_array(obj):
        return None
    return len(obj.shape) if hasattr(obj, "shape") else len(describe(obj).shape)


def integer(name: str, value: Any, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    number: int = int(value) if isinstance(value, np.integer) else value  # int() would pin a symbol to its value
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= number <= highest:
        raise ArgumentError(f"'{name}' must be an integer from {lowest} to {highest}, not {value!r:.60}")
    return number


def real(name: str, value: Any) -> float:
    number: float = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, bool) or not issubclass(type(number), Real) or not abs(number) <= LARGEST_F32:
        raise ArgumentError(f"'{name}' must be a number that is finite in f32, not {value!r:.60}")
    return number * 1.0


def flag(name: str, value: object) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"'{name}' must be True or False, not {value!r:.60}")
    return bool(value)


def element_type(name: str, value: object, dtypes: Collection[DType]) -> DType:
    dtype = value if isinstance(value, DType) else as_dtype(value)
    if dtype is None or dtype not in dtypes:
        raise ArgumentError(f"'{name}' must be one of {', '.join(map(str, dtypes))}, not {value!r:.60}")
    return dtype
