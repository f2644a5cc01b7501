"""Python functions over the kernels in `ckdsl.kernels`."""

from ckdsl.library.append import append_kv
from ckdsl.library.attention import attention, attention_paged, attention_varlen
from ckdsl.library.backward import attention_backward, attention_varlen_backward
from ckdsl.library.gemm import gemm
from ckdsl.library.quantization import quantize
from ckdsl.library.scores import alibi_slopes

__all__ = [
    "alibi_slopes",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_paged",
    "attention_varlen",
    "attention_varlen_backward",
    "gemm",
    "quantize",
]
