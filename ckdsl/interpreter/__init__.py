"""Runs IR on numpy: the meaning of the language, which every backend is tested against."""

from ckdsl.interpreter.machine import run

__all__ = ["run"]
