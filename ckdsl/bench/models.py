"""The attention heads and the weights of public models, from their published configurations."""

from __future__ import annotations

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    size: int
    value_size: int
    is_causal: bool = True
    dropout: float = 0.0


LLAMA_8B = Model("llama3-8b", 32, 8, 128, 128)
LLAMA_70B = Model("llama3-70b", 64, 8, 128, 128)
QWEN_7B = Model("qwen2.5-7b", 28, 4, 128, 128)
QWEN_235B = Model("qwen3-235b", 64, 4, 128, 128)
GEMMA_9B = Model("gemma2-9b", 16, 8, 256, 256)
GEMMA_1B = Model("gemma3-1b", 4, 1, 256, 256)
DEEPSEEK = Model("deepseek-v3", 128, 128, 192, 128)
GPT_OSS = Model("gpt-oss", 64, 8, 64, 64)
PHI_MINI = Model("phi3-mini", 32, 32, 96, 96)
STARCODER = Model("starcoder", 48, 1, 128, 128)
GPT_2 = Model("gpt2", 12, 12, 64, 64, dropout=0.1)
VIT_L = Model("vit-l", 16, 16, 64, 64, is_causal=False)
SIGLIP = Model("siglip-400m", 16, 16, 72, 72, is_causal=False)
WAN = Model("wan2.1-1.3b", 12, 12, 128, 128, is_causal=False)
T5_LARGE = Model("t5-large", 16, 16, 64, 64, is_causal=False)
MPT_7B = Model("mpt-7b", 32, 32, 128, 128, is_causal=False)  # as a prefix model, whose mask is in its bias


def latent(heads: int) -> Model:
    """DeepSeek-V3's decode, with its projections absorbed, and so many of its heads on this GPU."""
    return Model(f"mla-h{heads}", heads, 1, 576, 512)


# Linear layers, as (N, K).
WEIGHTS = {
    "llama3-8b-qkv": (6144, 4096),
    "llama3-8b-up": (28672, 4096),
    "llama3-8b-down": (4096, 14336),
    "qwen2.5-7b-out": (3584, 3584),
    "deepseek-v3-expert": (7168, 2048),
    "gpt-oss-qkv": (5120, 2880),
}
# Those of models that are run in 4 bits.
LARGE_WEIGHTS = {
    "llama3-70b-qkv": (10240, 8192),
    "llama3-70b-up": (57344, 8192),
    "llama3-70b-down": (8192, 28672),
    "qwen2.5-32b-up": (55296, 5120),
}
# Experts on one GPU, as (count, N, K).
EXPERTS = {
    "mixtral-8x7b-up": (8, 28672, 4096),
    "qwen3-30b-up": (128, 1536, 2048),
    "deepseek-v3-down": (32, 7168, 2048),
}
