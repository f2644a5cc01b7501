"""The C++ type that issues one matrix instruction: CK's WarpGemm, or for those that CK lacks, one of the same form."""

from __future__ import annotations

from ckdsl.backends.cxx.expressions import c_type
from ckdsl.backends.cxx.text import wrapped
from ckdsl.ir.matrix import Instruction
from ckdsl.ir.types import E2M1, E4M3, E5M2, I8, TF32, DType

_FORMATS = {E4M3: 0, E5M2: 1, E2M1: 4}  # of a scaled MFMA


def definition(name: str, unit: Instruction) -> str:
    (a, b), shape = unit.dtypes, f"{unit.m}x{unit.n}x{unit.k}"
    total, scales, options = c_type(a.accumulator), "", "0, 0, 0"
    if unit.is_scaled:
        builtin, word, scales = f"scale_f32_{shape}_f8f6f4", "int, 8", ", int a_scale, int b_scale"
        options = f"{_FORMATS[a]}, {_FORMATS[b]}, 0, a_scale, 0, b_scale"
    elif a is TF32:
        builtin, word = f"f32_{shape}_xf32", "float"
    elif a is I8 and unit.kind == "mfma" and unit.a.size != 8:
        builtin, word = f"i32_{shape}{'_' * (unit.a.size > 8)}i8", "int"
    elif a.name.startswith("e5m2") and b is not a and unit.a.size == 8 and (unit.kind, unit.m) == ("mfma", 16):
        builtin, word = f"f32_{shape}_bf8_fp8", "long"
    else:
        form = f"{_in_ck(a)}, {_in_ck(b)}, {total}, {unit.m}, {unit.n}, {unit.k}, false"
        return f"using {name} = WarpGemmDispatcher<{form}>;"
    call = f"c.set(__builtin_amdgcn_mfma_{builtin}(a.as<{word}>(), b.as<{word}>(), c.as<{total}>(), {options}));"
    return "\n".join(
        [
            f"struct {name} : Fragments<{c_type(a)}, {unit.a.size}, {unit.b.size}, {total}, {unit.c.size}> {{",
            f"  DEV void operator()(CWarpTensor& c, const AWarpTensor& a, const BWarpTensor& b{scales}) const {{",
            *wrapped(call, "    "),
            "  }",
            "};",
        ]
    )


def _in_ck(dtype: DType) -> str:
    return f"ck_tile::{'fp8' if 'e4m3' in dtype.name else 'bf8'}_t" if dtype.is_fp8 else c_type(dtype)
