"""Runs the toolchain's llvm-objdump."""

from __future__ import annotations

import struct
import subprocess
from collections.abc import Callable

from ckdsl.backends.emulator.core.syntax import parse_listing
from ckdsl.backends.rocm.scratch import scratch_folder
from ckdsl.errors import ToolchainError

_TIME_LIMIT_SECONDS = 120
_VOP3, _VOP3P = 0b110101, 0b110011  # the top six bits of RDNA's encodings that have three source fields
_SOURCE_FIELD = 0x1FF
_INLINE_ZERO = 128


def disassemble(binary: bytes, arch: str, file_offset: Callable[[int], int] | None = None) -> str:
    """The listing of a code object. `file_offset` says where in the binary an address is stored, which RDNA needs."""
    if not arch.startswith(("gfx11", "gfx12")) or file_offset is None:
        return _objdump(binary, arch)
    patched = bytearray(binary)
    while True:
        # Without this attribute, instructions that name half a register print as raw words.
        listing = _objdump(bytes(patched), arch, "--mattr=+real-true16")
        rejected = [line for line in parse_listing(listing) if line.mnemonic == ".long"]
        cleared = [_clear_spare_source(patched, file_offset(line.address)) for line in rejected]
        if not any(cleared):
            return listing


def _clear_spare_source(binary: bytearray, offset: int) -> bool:
    """Newer LLVMs, Triton's among them, fill unused source fields with an inline zero, which older ones do not decode.

    The hardware ignores those fields. This clears the last one that may be unused, and says whether there was one.
    """
    first, second = struct.unpack_from("<II", binary, offset)
    if first >> 26 not in (_VOP3, _VOP3P):
        return False
    for shift in (18, 9):
        field = second >> shift & _SOURCE_FIELD
        if field == _INLINE_ZERO:
            struct.pack_into("<I", binary, offset + 4, second ^ field << shift)
        if field:
            return bool(field == _INLINE_ZERO)
    return False


def _objdump(binary: bytes, arch: str, *options: str) -> str:
    # Imported late: reading a code object's resources must not need a toolchain.
    from ckdsl.backends.rocm.toolchain import find_toolchain

    command = [str(find_toolchain().tool("llvm-objdump")), "--disassemble", f"--mcpu={arch}", *options, "kernel.co"]
    with scratch_folder() as scratch:
        (scratch.path / "kernel.co").write_bytes(binary)
        try:
            done = subprocess.run(
                command, cwd=scratch.path, capture_output=True, text=True, timeout=_TIME_LIMIT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ToolchainError(f"could not run llvm-objdump: {error}") from error
    if done.returncode != 0:
        raise ToolchainError(f"llvm-objdump failed: {done.stderr.strip()}")
    return done.stdout
