"""Runs AMD code objects on the CPU, instruction by instruction, and checks them for hazards."""

from ckdsl.backends.emulator.code_object import Argument, CodeObject, KernelInfo

__all__ = ["Argument", "CodeObject", "KernelInfo"]
