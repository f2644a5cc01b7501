"""The executor: checks a planned call, allocates its buffers, and runs its steps on a GPU or on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckdsl.errors import ArgumentError, Span
from ckdsl.runtime import autograd, cpu_launch, devices, host_copies
from ckdsl.runtime.aliasing import overlap
from ckdsl.runtime.arrays import Array, allocator, as_numpy, c_strides, describe
from ckdsl.runtime.binding import Launch, bind
from ckdsl.runtime.calls import Call
from ckdsl.runtime.commands import Commands, Fill
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.plan import Buffer, Plan, View

if TYPE_CHECKING:
    from ckdsl.backends.emulator import Report
    from ckdsl.runtime.kernel import Kernel


class Invocation(NamedTuple):
    """A call as it was written, so that it can be planned again."""

    entry: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


class Checked(NamedTuple):
    buffers: dict[str, Buffer]  # the plan's, and those that its kernels' signatures add
    work: list[Fill | Launch]
    written: dict[str, Span | None]  # the caller's arrays that it writes, each with its parameter's place in the source


@dataclass(frozen=True)
class PlannedCall:
    """A plan, with the arrays that it was made for."""

    plan: Plan
    objects: Mapping[str, Any] = field(repr=False)  # as the caller gave them
    arrays: Mapping[str, Array]
    stream: int
    sources: Sequence[Any] = field(repr=False)  # for each step, the `KernelEntry` that has its kernel
    invocation: Invocation = field(default=Invocation(None, (), {}), repr=False)

    def run(self) -> Any:
        """Launches the kernels. Gives None, the one result, or a tuple of them."""
        return self.execute()[0]

    def replanned(self, **options: object) -> PlannedCall:
        """The untuned plan of the same call, given more options."""
        entry, arguments, keywords = self.invocation
        call: PlannedCall = entry.untuned_plan(*arguments, **{**keywords, **options})
        return call

    def kernels(self) -> list[Kernel]:
        """The kernel of each step, which is built when its source, binary or resources are first read."""
        return [source.kernel_for(self.step_call(index)) for index, source in enumerate(self.sources)]

    @property
    def gpu(self) -> int | None:
        """The GPU that holds the arrays, if one does."""
        return self.arrays[self.plan.example].gpu if self.plan.example else None

    @property
    def device(self) -> devices.Device:
        return devices.choose_device(self.plan.arch, devices.requested_device(self.plan.device), self.gpu)

    def step_call(self, index: int) -> Call:
        plan, step, arrays = self.plan, self.plan.steps[index], self.placeholders(self.plan.buffers)
        arguments = {name: x.of(arrays[x.name]) if isinstance(x, View) else x for name, x in step.arguments.items()}
        call: Call = self.sources[index].declaration.match((), {**arguments, **step.constants})
        call.options |= {"schedule": step.schedule, "arch": plan.arch, "device": plan.device}
        return call

    def placeholders(self, buffers: Mapping[str, Buffer]) -> dict[str, Array]:
        """The caller's arrays, and for each buffer an aligned array that has no memory yet."""
        arrays = dict(self.arrays)
        for name, x in buffers.items():
            place = arrays[x.within] if x.within else Array(x.dtype.numpy, (), (), 0, self.gpu, True, None)
            arrays[name] = replace(place, dtype=x.dtype.numpy, shape=x.shape, strides=c_strides(x.shape), writable=True)
        return arrays

    def check(self) -> Checked:
        """Every check that needs no address."""
        buffers, written = dict(self.plan.buffers), dict[str, Span | None]()
        work: list[Fill | Launch] = []
        for index, (step, source) in enumerate(zip(self.plan.steps, self.sources, strict=True)):
            call = self.step_call(index)
            launch = bind(source.specialization_for(call), step, call, buffers)
            for name, tensor in launch.specialization.signature.tensors.items():
                view = launch.views[name]
                work += [] if tensor.fill is None else [Fill(view, tensor.fill)]
                owner = buffers[view.name].within if view.name in buffers else view.name
                if tensor.writable and owner and owner in self.arrays:
                    written[owner] = None if step.file else tensor.span
            work.append(launch)
        fills = [Fill(View.whole(name, x.dtype, x.shape), x.fill) for name, x in buffers.items() if x.fill is not None]
        return Checked(buffers, [*fills, *work], written)

    def execute(self) -> tuple[Any, Report | None]:
        """Gives what `run` does, and the emulator's counts for the last launch."""
        autograd.refuse_gradients(self.objects)
        device, checked, report = self.device, self.check(), None
        for name, span in checked.written.items():
            for other in (x for x in self.arrays if x != name and overlap(self.arrays[name], self.arrays[x])):
                message = f"'{name}' is written, and shares memory with '{other}'; pass a copy of one of them"
                raise ArgumentError(message, span)
        if tensors := [x for name in checked.written if autograd.is_tensor(x := self.objects[name])]:
            autograd.bump_versions(tensors)
        objects, arrays = self._allocate(checked.buffers)
        if isinstance(device, Driver):
            self._run_on(device, checked, arrays)
        for item in () if isinstance(device, Driver) else checked.work:
            if isinstance(item, Fill):
                as_numpy(item.view.of(arrays[item.view.name]))[...] = item.number
            else:
                report = cpu_launch.run(item, arrays)
        results = tuple(objects[name] for name in self.plan.results if name in objects)
        return (results if len(results) > 1 else results[0] if results else None), report

    def resident(self, gpu: Driver) -> Callable[[], None]:
        """For timing: launches the call again and again, on one upload of its host arrays and one set of buffers."""
        checked = self.check()
        arrays = _staged(gpu, self._allocate(checked.buffers)[1], checked.buffers, self.stream)
        commands = Commands(gpu, checked.work, arrays)
        return lambda: commands.run(arrays, self.stream)

    def _allocate(self, buffers: Mapping[str, Buffer]) -> tuple[dict[str, Any], dict[str, Array]]:
        objects, arrays = dict(self.objects), self.placeholders(buffers)
        example = objects.get(self.plan.example, np.empty(0))
        for name, buffer in buffers.items():
            if buffer.within is None:
                try:
                    objects[name] = allocator(example, buffer.dtype.numpy)(buffer.shape, self.stream)[0]
                except (MemoryError, ValueError):
                    raise ArgumentError(f"there is no memory for '{name}', of shape {buffer.shape}") from None
                arrays[name] = describe(objects[name], self.stream)
        return objects, arrays

    def _run_on(self, gpu: Driver, checked: Checked, arrays: dict[str, Array]) -> None:
        on_host = [name for name, x in arrays.items() if x.gpu is None and 0 not in x.shape]
        with gpu.current():
            if (on_host or self.plan.debug) and gpu.capture(self.stream) is not None:
                cause = f"'{min(on_host)}' is in host memory" if on_host else "a debug launch waits for its result"
                raise ArgumentError(f"{cause}, so this call cannot be captured in a graph")
        staged = _staged(gpu, arrays, checked.buffers, self.stream)
        commands = Commands(gpu, checked.work, staged, checks_asserts=self.plan.debug)
        commands.run(staged, self.stream)
        for name in on_host:
            if name in checked.written or name in self.plan.results:
                host_copies.download(gpu, staged[name], arrays[name], self.stream)
        commands.check_asserts(self.stream)


def _staged(gpu: Driver, arrays: Mapping[str, Array], buffers: Mapping[str, Buffer], stream: int) -> dict[str, Array]:
    """The arrays, with those on the host copied to the GPU."""
    staged = dict(arrays)
    for name, array in arrays.items():
        if name in buffers and (lender := buffers[name].within):
            staged[name] = replace(array, address=staged[lender].address)
        elif array.gpu is None and 0 not in array.shape:
            staged[name] = host_copies.upload(gpu, array, stream)
    return staged
