"""Random kernels, with schedules and arguments, and their comparison with the interpreter."""

from programs.program import Program
from programs.reference import Reference

__all__ = ["Program", "Reference"]
