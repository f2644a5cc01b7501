"""Python functions over the kernels in `ckdsl.kernels`."""
