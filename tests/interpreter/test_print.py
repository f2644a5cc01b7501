import numpy as np

import ckdsl

TEXT = """\
kernel k[T = bf16](x: f32[N]) -> (y: f32[N]):
    grid i in range(0, N, 4)
    t = x[i:i + 4]
    for j in range(2):
        if i > 0 and j == 1:
            print("tile", T, t.shape, i, t[0] > 0, T(t))
            print(reshape(i32(t), [2, 2]))
    y[i:i + 4] = t
"""
X = np.arange(6, dtype=np.float32)


def test_print_shows_constants_scalars_and_tiles(capsys):
    ckdsl.loads(TEXT, "folder/k.ckd")["k"](X, arch="cpu")
    assert capsys.readouterr().out.splitlines() == [
        "k.ckd:6, program (1): tile bf16 [4] 4 true bf16[4] [4. 5. 0. 0.]",
        "k.ckd:7, program (1): i32[2, 2]",
        "[[4 5]",
        " [0 0]]",
    ]


def test_a_build_leaves_it_out_and_says_so(capsys, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path))
    assert ckdsl.loads(TEXT, "k.ckd")["k"](X, arch="gfx942", device="emulator").tolist() == X.tolist()
    assert capsys.readouterr().out == ""
    assert "k.ckd:6:13: print does nothing on gfx942" in caplog.text
