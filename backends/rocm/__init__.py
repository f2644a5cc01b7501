"""Finds or installs AMD's toolchain, and runs it."""
