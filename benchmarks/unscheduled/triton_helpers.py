import triton
import triton.language as tl


@triton.jit
def grouped_tile(rows, columns):
    """The order of Triton's own matmul tutorial, which suits the L2 cache."""
    cell = tl.program_id(0)
    return tl.swizzle2d(cell // columns, cell % columns, rows, columns, 8)
