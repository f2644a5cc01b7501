"""Attention in fp8 with a descale for each block of tokens, and an fp8 cache under bf16 queries."""

from checking import check, exact_attention, normal, run
from ml_dtypes import bfloat16

import ckdsl


def main(arch: str | None) -> None:
    q, k, v = (normal(bfloat16, 1, 2, 300, 128) for _ in range(3))
    expected = exact_attention(q, k, v)

    # With no type named, this gives the e4m3 that the target multiplies natively.
    (q8, dq), (k8, dk), (v8, dv) = (ckdsl.quantize(x, per="block", arch=arch) for x in (q, k, v))

    o = ckdsl.attention(q8, k8, v8, q_descale=dq, k_descale=dk, v_descale=dv, arch=arch)
    check(f"q, k and v in {q8.dtype}", o, expected, 6e-2)
    o = ckdsl.attention(q, k8, v8, k_descale=dk, v_descale=dv, arch=arch)
    check(f"k and v in {k8.dtype}", o, expected, 6e-2)


if __name__ == "__main__":
    run(main, __doc__)
