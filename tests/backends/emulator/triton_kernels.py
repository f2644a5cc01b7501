"""Kernels for the installed Triton to compile: binaries from a compiler that is not ours."""

import warnings
from functools import cache

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ckdsl.backends.emulator import CodeObject, launch

TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "int32": "i32",
    "int64": "i64",
    "int8": "i8",
    "uint8": "u8",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2": "fp8e5",
    "float8_e5m2fnuz": "fp8e5b16",
}


@cache
def _build(kernel, arch, types, aligned, constants):
    names = kernel.arg_names
    signature = dict(zip(names, types, strict=False)) | {name: "constexpr" for name, _ in constants}
    attributes = {(number,): [["tt.divisibility", 16]] for number in aligned}
    for number, type_name in enumerate(types):
        if type_name.startswith("*") and number in aligned:
            attributes[number,].append(["tt.pointer_range", 32])  # which makes Triton use buffer instructions
    target = GPUTarget("hip", arch, 32 if arch.startswith("gfx1") else 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about defaults that a later Triton will change
        compiled = triton.compile(ASTSource(kernel, signature, dict(constants), attributes), target=target)
    return CodeObject(compiled.asm["hsaco"]), compiled.metadata


def run(kernel, arch, grid, args, constants, aligned=True, **options):
    """Compile for these arguments, specialised on their alignment as Triton's own launcher does, and emulate."""
    types = tuple("*" * isinstance(arg, np.ndarray) + TRITON_TYPES[arg.dtype.name] for arg in args)
    values = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args]
    multiples = tuple(n for n, value in enumerate(values) if aligned and types[n] != "fp32" and value % 16 == 0)
    code, metadata = _build(kernel, arch, types, multiples, tuple(constants.items()))
    block = (metadata.num_warps * metadata.warp_size, 1, 1)
    # Triton appends two pointers, to workspaces that these kernels do not use.
    args = [*args, None, None]
    return code, launch(code, metadata.name, grid, block, args, shared_bytes=metadata.shared, **options)


@triton.jit
def attention(q_ptr, k_ptr, v_ptr, o_ptr, length, scale, D: tl.constexpr, BM: tl.constexpr, CAUSAL: tl.constexpr):
    first = tl.program_id(0) * BM
    rows = first + tl.arange(0, BM)
    row_offsets = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + row_offsets + rows[:, None] * D, mask=rows[:, None] < length, other=0.0)
    peak = tl.full([BM], -float("inf"), tl.float32)
    total = tl.zeros([BM], tl.float32)
    acc = tl.zeros([BM, D], tl.float32)
    for start in range(0, tl.minimum(length, first + BM) if CAUSAL else length, 64):
        cols = start + tl.arange(0, 64)
        k = tl.load(k_ptr + row_offsets + cols[:, None] * D, mask=cols[:, None] < length, other=0.0)
        v = tl.load(v_ptr + row_offsets + cols[:, None] * D, mask=cols[:, None] < length, other=0.0)
        seen = cols[None, :] <= rows[:, None] if CAUSAL else cols[None, :] < length
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * (scale * 1.4426950408889634), -float("inf"))
        next_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - next_peak[:, None])
        decay = tl.exp2(peak - next_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        peak = next_peak
    result = (acc / total[:, None]).to(q.dtype)
    tl.store(o_ptr + row_offsets + rows[:, None] * D, result, mask=rows[:, None] < length)


def run_attention(arch, q, k, v, o, causal=False, **options):
    """The arrays are [heads, length, D]."""
    heads, length, width = q.shape
    rows = 64 if arch.startswith("gfx1") else 128  # 128 rows spill on RDNA
    args = [q, k, v, o, np.int32(length), np.float32(width**-0.5)]
    grid = (triton.cdiv(length, rows), heads, 1)
    return run(attention, arch, grid, args, {"D": width, "BM": rows, "CAUSAL": causal}, **options)


def reference_attention(q, k, v, causal=False):
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    weights = np.exp(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5)
    if causal:
        weights = np.tril(weights)
    return weights / weights.sum(axis=-1, keepdims=True) @ v


@triton.jit
def gemm(a_ptr, b_ptr, c_ptr, m, n, k, BK: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    cols = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros([64, 64], c_ptr.dtype.element_ty)
    for start in range(0, k, BK):
        inner = start + tl.arange(0, BK)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(b_ptr + inner[:, None] * n + cols, mask=(inner[:, None] < k) & (cols < n), other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)
    tl.store(c_ptr + rows * n + cols, acc, mask=(rows < m) & (cols < n))


@triton.jit
def convert(source_ptr, target_ptr):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target_ptr + places, tl.load(source_ptr + places).to(target_ptr.dtype.element_ty))


@triton.jit
def scatter(keys_ptr, values_ptr, sums_ptr, peaks_ptr, counts_ptr, tickets_ptr, count):
    places = tl.program_id(0) * 512 + tl.arange(0, 512)
    live = places < count
    keys = tl.load(keys_ptr + places, mask=live)
    values = tl.load(values_ptr + places, mask=live)
    tl.atomic_add(sums_ptr + keys, values, mask=live)
    tl.atomic_max(peaks_ptr + keys, values.to(tl.float32), mask=live)
    tl.store(tickets_ptr + places, tl.atomic_add(counts_ptr + keys, 1, mask=live), mask=live)


@triton.jit
def reductions(x_ptr, softmax_ptr, running_ptr, argmax_ptr, columns_ptr, width):
    rows = tl.program_id(0) * 8 + tl.arange(0, 8)
    cols = tl.arange(0, 512)
    places = rows[:, None] * width + cols[None, :]
    live = cols[None, :] < width
    x = tl.load(x_ptr + places, mask=live, other=-float("inf"))
    weights = tl.exp(x - tl.max(x, 1)[:, None])
    tl.store(softmax_ptr + places, weights / tl.sum(weights, 1)[:, None], mask=live)
    tl.store(running_ptr + places, tl.cumsum(tl.where(live, x, 0.0), 1), mask=live)
    tl.store(argmax_ptr + rows, tl.argmax(x, 1))
    tl.store(columns_ptr + tl.program_id(0) * width + cols, tl.min(x, 0), mask=cols < width)


@triton.jit
def scaled_product(a_ptr, a_scales, b_ptr, b_scales, c_ptr, SIDE: tl.constexpr, A: tl.constexpr):
    """Over 256 terms. b is e2m1, and both operands lie along them."""
    lines, blocks = tl.arange(0, SIDE), tl.arange(0, 8)
    a_bytes: tl.constexpr = 128 if A == "e2m1" else 256
    a = tl.load(a_ptr + lines[:, None] * a_bytes + tl.arange(0, a_bytes))
    b = tl.load(b_ptr + lines * 128 + tl.arange(0, 128)[:, None])
    a_scale, b_scale = tl.load(a_scales + lines[:, None] * 8 + blocks), tl.load(b_scales + lines[:, None] * 8 + blocks)
    tl.store(c_ptr + lines[:, None] * SIDE + lines, tl.dot_scaled(a, a_scale, A, b, b_scale, "e2m1"))
