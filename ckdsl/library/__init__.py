"""Python functions over the kernels in `ckdsl.kernels`."""

from ckdsl.library.attention import attention
from ckdsl.library.gemm import gemm

__all__ = ["attention", "gemm"]
