"""Reads llvm-objdump's text: lines into instructions, and instructions into operands and modifiers."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from ckdsl.backends.emulator.core import registers

# Flat addresses with these upper words mean LDS and private memory. No host address is that high.
SHARED_APERTURE = 0x1000_0000
PRIVATE_APERTURE = 0x2000_0000


@dataclass(frozen=True)
class Instruction:
    """One line of the disassembly."""

    address: int
    size: int
    text: str
    word: int  # the first 32 bits of its encoding

    @property
    def mnemonic(self) -> str:
        return self.text.partition(" ")[0]


@dataclass(frozen=True)
class Operand:
    file: Literal["vector", "scalar", "constant", "none"]  # "none" is `off` or `null`
    index: int = 0
    count: int = 1
    value: int | float = 0
    literal: bool = False  # a constant spelled out in the encoding, not an inline one
    half: int | None = None
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def register_set(self) -> int:
        if self.file not in ("vector", "scalar"):
            return 0
        first = self.index + (registers.SCALARS if self.file == "vector" else 0)
        return ((1 << self.count) - 1) << first

    def word(self, number: int) -> Operand:
        """One register of a range."""
        return replace(self, index=self.index + number, count=1)


_PAIRS = {"vcc": registers.VCC, "exec": registers.EXEC, "flat_scratch": 102}
NAMED_OPERANDS = {
    **{name: Operand("scalar", first, 2) for name, first in _PAIRS.items()},
    **{f"{name}_lo": Operand("scalar", first) for name, first in _PAIRS.items()},
    **{f"{name}_hi": Operand("scalar", first + 1) for name, first in _PAIRS.items()},
    "m0": Operand("scalar", registers.M0),
    "scc": Operand("scalar", registers.SCC),
    "src_scc": Operand("scalar", registers.SCC),
    "mode": Operand("scalar", registers.MODE),
    "src_shared_base": Operand("constant", value=SHARED_APERTURE << 32),
    "src_private_base": Operand("constant", value=PRIVATE_APERTURE << 32),
    "off": Operand("none"),
    "null": Operand("none"),
}

_LINE = re.compile(r"^\s+(\S.*?)\s*// ([0-9A-F]+): ([0-9A-F]{8})((?: [0-9A-F]{8})*)", re.MULTILINE)
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_WRAPPED = re.compile(r"(neg|abs|sext|lit)\((.*)\)")
_FIRST_INDEX = {"v": 0, "a": registers.AGPR, "s": 0, "ttmp": registers.TTMP}


def parse_listing(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), 4 + 4 * len(rest.split()), text, int(word, 16))
        for text, address, word, rest in _LINE.findall(listing)
    ]


def parse_fields(text: str) -> tuple[str, list[Operand], dict[str, str]]:
    """Split an instruction into its mnemonic, its operands, and modifiers such as `offset:16` or `vmcnt(0)`."""
    mnemonic, *tokens = _TOKEN.findall(text)
    operands = []
    modifiers = {}
    for token in tokens:
        operand = _parse_operand(token)
        if operand is not None:
            operands.append(operand)
        else:
            name, *value = re.split(r"[:(]", token, maxsplit=1)
            modifiers[name] = "".join(value).removesuffix(")")
    return mnemonic, operands, modifiers


def _parse_operand(token: str) -> Operand | None:
    if token in NAMED_OPERANDS:
        return NAMED_OPERANDS[token]
    if register := _REGISTER.fullmatch(token):
        file, only, first, last, half = register.groups()
        return Operand(
            "vector" if file in ("v", "a") else "scalar",
            index=_FIRST_INDEX[file] + int(only or first),
            count=1 if only else int(last) - int(first) + 1,
            half="lh".index(half) if half else None,
        )
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", token):
        return Operand("constant", value=int(token, 0), literal="x" in token)
    if re.fullmatch(r"-?\d+\.\d+", token):
        return Operand("constant", value=float(token))

    if wrapped := _WRAPPED.fullmatch(token):
        wrapper, inside = wrapped.groups()
    elif token.startswith("-"):
        wrapper, inside = "neg", token[1:]
    elif token.startswith("|"):
        wrapper, inside = "abs", token.strip("|")
    else:
        return None
    inner = _parse_operand(inside)
    if inner is None:
        return None
    return replace(
        inner,
        negate=inner.negate or wrapper == "neg",
        absolute=inner.absolute or wrapper == "abs",
        sign_extend=inner.sign_extend or wrapper == "sext",
    )
