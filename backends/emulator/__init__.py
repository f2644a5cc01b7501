"""Runs AMD code objects on the CPU, instruction by instruction, and checks them for hazards."""

from ckdsl.backends.emulator.code_object import Argument, CodeObject, KernelInfo
from ckdsl.backends.emulator.core.faults import Fault, Kind, Trap
from ckdsl.backends.emulator.core.syntax import Instruction
from ckdsl.backends.emulator.launcher import Launch, Report, launch, watch
from ckdsl.backends.emulator.timing.compute_unit import Stall
from ckdsl.backends.emulator.timing.model import Timing

__all__ = [
    "Argument",
    "CodeObject",
    "Fault",
    "Instruction",
    "KernelInfo",
    "Kind",
    "Launch",
    "Report",
    "Stall",
    "Timing",
    "Trap",
    "launch",
    "watch",
]
