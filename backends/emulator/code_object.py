"""An AMD code object: its kernels, their resources and arguments, and its loadable image."""

from __future__ import annotations

import io
import re
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgpack  # type: ignore[import-untyped]
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import NoteSection, SymbolTableSection

from ckdsl.backends.emulator.core.syntax import Instruction, parse_listing
from ckdsl.backends.emulator.disassembler import disassemble
from ckdsl.errors import ArgumentError, did_you_mean

_RELOCATION_ABS64 = 3
_RELOCATION_RELATIVE64 = 13
# By the low byte of the ELF header's flags. Their assembly kernels may be too old to name a target in the metadata.
_CDNA = {0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950"}


@dataclass(frozen=True)
class Argument:
    """One slot of the kernel argument segment."""

    name: str
    kind: str  # "global_buffer", "by_value", "hidden_block_count_x", ...
    offset: int
    size: int

    @property
    def hidden(self) -> bool:
        """Whether the runtime fills this slot, rather than the caller."""
        return self.kind.startswith("hidden_")


@dataclass(frozen=True)
class Descriptor:
    """The fields of the 64-byte kernel descriptor that decide a wave's first state."""

    entry: int
    rsrc1: int
    rsrc2: int
    properties: int


@dataclass(frozen=True)
class KernelInfo:
    """What the compiler recorded about one kernel."""

    name: str
    vgprs: int  # what a wave takes from the register file, to within a granule; on CDNA that includes the AGPRs
    agprs: int
    sgprs: int
    vgpr_spills: int
    sgpr_spills: int
    scratch_bytes: int  # for each lane
    shared_bytes: int  # static LDS for each workgroup
    kernarg_bytes: int
    wave_size: int
    max_block_size: int
    dynamic_stack: bool
    arguments: tuple[Argument, ...]
    descriptor: Descriptor

    @property
    def explicit_arguments(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if not argument.hidden)


@dataclass(frozen=True)
class Segment:
    """A stretch of the image that the loader maps."""

    address: int
    data: bytes
    writable: bool


class CodeObject:
    """A linked, unbundled AMDGPU ELF file, as `hipcc --genco --no-gpu-bundle-output` and Triton write."""

    def __init__(self, binary: bytes) -> None:
        self.binary = bytes(binary)
        try:
            self._elf = ELFFile(io.BytesIO(self.binary))
            metadata = self._metadata()
            self.arch = self._target(metadata)
            self.segments = self._segments()
            self.symbols = self._symbols()
            kernels = [self._kernel(entry) for entry in metadata["amdhsa.kernels"]]
        except (ELFError, KeyError, ValueError, struct.error) as error:
            raise ArgumentError(f"not a linked AMD code object ({error})") from error
        self.kernels: dict[str, KernelInfo] = {kernel.name: kernel for kernel in kernels}

    def kernel(self, name: str) -> KernelInfo:
        if name not in self.kernels:
            hint = did_you_mean(name, self.kernels) or f"; it has {', '.join(self.kernels) or 'none'}"
            raise ArgumentError(f"the code object has no kernel '{name}'{hint}")
        return self.kernels[name]

    def disassembly(self) -> str:
        """The text that llvm-objdump prints. This is the only part that needs the toolchain."""
        return self._disassembly

    def instructions(self) -> tuple[Instruction, ...]:
        """Every line of the disassembly, in order of address."""
        return tuple(parse_listing(self._disassembly))

    def relocations(self) -> list[tuple[int, int]]:
        """Where the image holds pointers to itself: pairs of (place, address pointed to)."""
        found = []
        for section in self._elf.iter_sections():
            if not isinstance(section, RelocationSection) or not section["sh_flags"] & 2:  # SHF_ALLOC
                continue
            symbols = self._elf.get_section(section["sh_link"])
            for entry in section.iter_relocations():
                if entry["r_info_type"] == _RELOCATION_RELATIVE64:
                    found.append((entry["r_offset"], entry["r_addend"]))
                elif entry["r_info_type"] == _RELOCATION_ABS64 and isinstance(symbols, SymbolTableSection):
                    symbol = symbols.get_symbol(entry["r_info_sym"])
                    found.append((entry["r_offset"], symbol["st_value"] + entry["r_addend"]))
        return found

    @cached_property
    def _disassembly(self) -> str:
        return disassemble(self.binary, self.arch, self._file_offset)

    def _metadata(self) -> dict[str, Any]:
        for section in self._elf.iter_sections():
            if isinstance(section, NoteSection):
                for note in section.iter_notes():
                    if note["n_name"] == "AMDGPU":
                        return dict(msgpack.unpackb(note["n_descdata"]))
        raise ValueError("it has no AMDGPU metadata note")

    def _target(self, metadata: dict[str, Any]) -> str:
        if named := re.search(r"gfx[0-9a-f]+", metadata.get("amdhsa.target", "")):
            return named.group()
        if (machine := self._elf["e_flags"] & 0xFF) not in _CDNA:
            raise ValueError("it does not name its target; version 4 or later is needed")
        return _CDNA[machine]

    def _segments(self) -> list[Segment]:
        return [
            Segment(segment["p_vaddr"], segment.data().ljust(segment["p_memsz"], b"\0"), bool(segment["p_flags"] & 2))
            for segment in self._elf.iter_segments("PT_LOAD")
        ]

    def _symbols(self) -> dict[str, int]:
        return {
            symbol.name: symbol["st_value"]
            for section in self._elf.iter_sections()
            if isinstance(section, SymbolTableSection)
            for symbol in section.iter_symbols()
        }

    def _file_offset(self, address: int) -> int:
        for offset in self._elf.address_offsets(address):
            return int(offset)
        raise ValueError(f"nothing is loaded at {address:#x}")

    def _kernel(self, entry: dict[str, Any]) -> KernelInfo:
        address = self.symbols[entry[".symbol"]]
        offset = self._file_offset(address)
        entry_offset, rsrc3, rsrc1, rsrc2, properties = struct.unpack_from("<16xq20xIIIH6x", self.binary, offset)
        is_cdna = self.arch in _CDNA.values()
        # The hardware reads the descriptor. LLVM asks there for more registers than it uses, to cap the occupancy.
        granule = 8 if is_cdna or entry[".wavefront_size"] == 32 else 4
        allocated, counted = granule * ((rsrc1 & 63) + 1), entry[".vgpr_count"]
        first_agpr = 4 * ((rsrc3 & 63) + 1) if is_cdna else allocated
        return KernelInfo(
            name=entry[".name"],
            vgprs=counted if allocated - granule < counted <= allocated else allocated,
            agprs=entry.get(".agpr_count", allocated - first_agpr),
            sgprs=entry[".sgpr_count"],
            vgpr_spills=entry.get(".vgpr_spill_count", 0),
            sgpr_spills=entry.get(".sgpr_spill_count", 0),
            scratch_bytes=entry[".private_segment_fixed_size"],
            shared_bytes=entry[".group_segment_fixed_size"],
            kernarg_bytes=entry[".kernarg_segment_size"],
            wave_size=entry[".wavefront_size"],
            max_block_size=entry[".max_flat_workgroup_size"],
            dynamic_stack=entry.get(".uses_dynamic_stack", False),
            arguments=tuple(
                Argument(slot.get(".name", ""), slot[".value_kind"], slot[".offset"], slot[".size"])
                for slot in entry.get(".args", ())
            ),
            descriptor=Descriptor(address + entry_offset, rsrc1, rsrc2, properties),
        )
