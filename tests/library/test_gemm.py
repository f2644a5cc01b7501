import ml_dtypes
import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, assert_close, normal, on, poisoned, wide

everywhere = on("cpu", "gfx942", "sm_90")


@everywhere
@pytest.mark.parametrize("dtype", [F16, BF16, F32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz])
def test_every_type(arch, dtype):
    for m, n, k in [(1, 16, 16), (130, 144, 208), (16, 16, 0)]:
        a, b = normal(m, dtype, (m, k), (k, n))
        assert_close(ckdsl.gemm(a, b, arch=arch, out=poisoned((m, n), F32)), wide(a) @ wide(b))


@everywhere
@pytest.mark.parametrize(("m", "n", "k"), [(72, 40, 104), (67, 13, 45)])
def test_strided_views(arch, m, n, k):
    a, b = normal(0, F16, (k, m), (n, k))
    buffer = np.full((m, 2 * n), -7, F16)
    assert_close(ckdsl.gemm(a.T, b.T, arch=arch, out=buffer[:, :n]), wide(a.T) @ wide(b.T))
    assert (buffer[:, n:] == -7).all()


def test_result_types():
    a = normal(0, ml_dtypes.float8_e4m3fn, (8, 8))
    assert ckdsl.gemm(a, a, arch="cpu").dtype == F16
    assert ckdsl.gemm(a.astype(BF16), a.astype(BF16), arch="cpu").dtype == BF16
    assert ckdsl.gemm(a, a, np.float32, "cpu").dtype == F32
    with pytest.raises(ckdsl.ArgumentError, match="not int32"):
        ckdsl.gemm(np.ones((2, 2), np.int32), np.ones((2, 2), np.int32), arch="cpu")
