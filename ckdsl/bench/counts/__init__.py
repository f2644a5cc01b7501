"""Counts what AMD binaries execute in the emulator: ours, stock CK's and Triton's, on the same problems."""
