"""A built kernel as plain data: its source, its binary, its resources, and how to launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ckdsl.errors import Span
from ckdsl.ir.host import Expr
from ckdsl.ir.signature import Assertion

# A hidden i32 tensor of one axis, whose extent is the hidden size CHECKING. With extent 1 and holding 0, it receives
# the number (from 1) of an `assert` that failed. With extent 0, asserts are skipped.
STATUS = "assert.status"
CHECKING = "assert.checking"


@dataclass(frozen=True)
class Argument:
    """One kernel argument. They are packed in order, each at the next multiple of its alignment.

    address: the tensor `name`'s first element (8 bytes). Never null: an empty tensor passes 16 readable bytes.
    stride: that tensor's stride along axis `index`, in elements (i64).
    value: the size (i32) or scalar (its own type) `name`.
    tensor_map: the plan's tensor map number `index` (128 bytes, aligned to 64).
    counter: the address of a u32 that holds 0, and that no other launch uses meanwhile. The kernel leaves it at 0.
    """

    kind: Literal["address", "stride", "value", "tensor_map", "counter"]
    name: str
    index: int = 0


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor over a whole tensor. `axes` and `box` run from the dense axis outwards."""

    tensor: str
    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int


@dataclass(frozen=True)
class LaunchConfig:
    """Workgroups lie along the hardware grid's x axis. Unless they are persistent, there is one for each program."""

    symbol: str
    grid: tuple[Expr, ...]
    threads: int
    dynamic_shared_bytes: int
    arguments: tuple[Argument, ...]
    tensor_maps: tuple[TensorMap, ...] = ()
    assertions: tuple[Assertion, ...] = ()
    lines: tuple[tuple[int, Span], ...] = ()  # from each of these C++ lines on, the code comes from that .ckd line
    persistent_workgroups: int = 0  # on each multiprocessor; 0 if the kernel is not persistent
    # It waits for the launch before it by itself, ahead of any use of memory, so it may be started before that ends.
    dependent_launch: bool = False
    options: tuple[str, ...] = ()  # the backend's names for what it changes in the C++ compiler's usual flags

    def workgroups(self, programs: int, multiprocessors: int) -> int:
        return min(programs, self.persistent_workgroups * multiprocessors) if self.persistent_workgroups else programs


@dataclass(frozen=True)
class Resources:
    registers: int  # per lane; on AMD, vector and accumulator registers together
    scalar_registers: int
    spilled_bytes: int  # per lane
    shared_bytes: int
    waves: int  # per workgroup


@dataclass(frozen=True)
class Build:
    """One variant of one kernel, compiled for one target."""

    arch: str
    source: str
    binary: bytes
    config: LaunchConfig
    resources: Resources
    warnings: tuple[str, ...] = ()  # the vendor compiler's
