"""Hints for idioms from Python, numpy, Triton or C: what to write instead."""

from __future__ import annotations

import re
import unicodedata


def _each(advice: dict[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


# For names that are not defined.
NAMES = _each(
    {
        "break continue": "it is a statement, and stands alone on its line",
        "float": "the type is f32, and infinity is inf",
        "int": "the type is i32",
        "double f64 float64": "the widest float is f32",
        "half": "the type is f16",
        "tl np numpy torch math jnp": "built-ins have no prefix, as in exp(x)",
        "program_id blockIdx": "the 'grid' line names a program's position, as in 'grid i in range(0, N, 64)'",
        "threadIdx": "a kernel works on whole tiles, and the compiler spreads them over threads",
        "constexpr": "constants stand in brackets after the kernel's name, as in 'kernel name[BM = 64](...)'",
        "store": "a store is an assignment, as in y[i:i + 64] = t",
        "matmul mm": "the product is dot(a, b), or a @ b",
        "associative_scan": "write scan(combine, x, axis)",
        "atomic_xchg": "it is called atomic_exchange",
        "argsort": "topk(x, n) gives the positions too, largest first",
        "pow": "a power is x ** n",
        "relu": "write maximum(x, 0)",
        "clamp": "write clip(x, low, high)",
        "zeros_like ones_like full_like": "write full(x.shape, value, x.dtype)",
        "expand_dims unsqueeze": "add an axis by indexing, as in x[:, None]",
        "enumerate zip": "a loop is unrolled over a tuple of tuples, as in 'for n, x in ((0, a), (1, b))'",
        "barrier syncthreads __syncthreads": "the compiler places every barrier",
    }
)

# For attributes that a tile or tensor lacks.
ATTRIBUTES = _each(
    {
        "to astype": "a cast is written f32(x)",
        "size": "an extent is x.shape[0], or the dimension's name in the signature",
        "stride strides": "tensors are indexed by coordinates, and the compiler applies their strides",
    }
)

# For keywords that a built-in lacks.
KEYWORDS = _each(
    {
        "mask": "what lies outside a tensor needs no mask; hide other elements with where(), or an index of -1",
        "other": "what a load gives outside its tensor is set by fill=",
        "dim": "it is called 'axis'",
        "keepdim keep_dims": "it is called 'keepdims'",
    }
)

# For the words of a schedule.
SETTINGS = _each(
    {
        "num_warps warps num_waves": "write 'waves 4'",
        "num_stages stages": "stages belong to a tile, as in 'kt in shared, stages 2'",
    }
)

# For lines that do not parse. The first pattern that matches the line's start is taken.
_LINES = {
    r"def\b|@": "a helper is written 'fn name(...):', and a kernel 'kernel name(...):'",
    r"else\s+if\b": "write 'elif'",
    r"import\b|from\b.*\*": "an import is written 'from file import name', with each name spelled out",
    r"```": "this is Markdown's fence; a .ckd file holds only what stands between the fences",
    r"//|/\*": "a comment begins with '#'",
    r"grid\b.*:$": "'grid' takes no colon and opens no block: the rest of the kernel runs once for each program",
    r"kernel\s+\w+\s*\[[^\]]*:": "a constant has a default and no type, as in [BM = 64]",
    r"(kernel\b.*)?\)\s*->\s*[^\s(]": "outputs have names and stand in parentheses, as in '-> (y: f32[N])'",
    r"fn\b.*->": "a helper's result has no declared type",
    r"schedule\s+\w+\s*:": "a schedule names its kernel, as in 'schedule fast for matmul:'",
    r".*\sin\s+(shared|registers)\b.*=": "an option's value follows a space, as in 'stages 2'",
    r"(if|elif|while)\b[^(\[]*[^=!<>]=[^=]": "a comparison is written '=='",
    r".*(&&|\|\|)": "write 'and' and 'or', or on tiles '&' and '|'",
    r".*(\+\+|--)$": "write '+= 1' or '-= 1'",
    r".*\b\d+\.\d*f\b": "a literal takes no suffix: it has the type of the value that it meets",
    r".*[\[(].*\sfor\s+\w+\s+in\s": "there are no comprehensions; use arange(n), or a loop over a tuple",
}
_CHARACTERS = _each(
    {
        "\" '": "this string is never closed",
        ";": "each statement has a line of its own, with no ';'",
        "{ }": "a block follows a ':' and is indented; there are no braces",
        "!": "write 'not' or '~'",
        "?": "write 'a if condition else b', or on tiles where(condition, a, b)",
    }
)
_LONGEST_LINE = 400  # the patterns backtrack


def about_line(line: str) -> str | None:
    code = line[:_LONGEST_LINE].partition("#")[0].strip()
    return next((advice for pattern, advice in _LINES.items() if re.match(pattern, code)), None)


def about_character(character: str) -> str:
    if character.isascii():
        return _CHARACTERS.get(character, f"unexpected character {character!r}")
    name = unicodedata.name(character, "unnamed").lower()
    return f"unexpected character U+{ord(character):04X} ({name}); if it was pasted, type its plain form again"
