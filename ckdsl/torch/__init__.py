"""ckdsl for PyTorch: attention with autograd, and any kernel as a custom operator. It needs the extra `torch`."""

from ckdsl.torch import aten
from ckdsl.torch.flex import flex_attention, flex_source
from ckdsl.torch.functions import (
    Attention,
    append_kv,
    attention,
    attention_paged,
    attention_varlen,
    gemm,
    merge_attention,
)
from ckdsl.torch.huggingface import register_with_transformers
from ckdsl.torch.kernels import op
from ckdsl.torch.ring import ring_attention
from ckdsl.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "Attention",
    "append_kv",
    "attention",
    "attention_paged",
    "attention_varlen",
    "flex_attention",
    "flex_source",
    "gemm",
    "merge_attention",
    "op",
    "register_with_transformers",
    "ring_attention",
    "scaled_dot_product_attention",
]

aten.register()
