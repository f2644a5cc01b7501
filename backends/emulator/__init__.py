"""Runs AMD code objects on the CPU, instruction by instruction, and checks them for hazards."""

from ckdsl.backends.emulator.code_object import Argument, CodeObject, KernelInfo
from ckdsl.backends.emulator.core.faults import Fault, Kind, Trap
from ckdsl.backends.emulator.core.report import Report
from ckdsl.backends.emulator.core.syntax import Instruction
from ckdsl.backends.emulator.launcher import Launch, launch, watch

__all__ = [
    "Argument",
    "CodeObject",
    "Fault",
    "Instruction",
    "KernelInfo",
    "Kind",
    "Launch",
    "Report",
    "Trap",
    "launch",
    "watch",
]
