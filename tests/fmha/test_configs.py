"""Configs, their names, their JSON, and `ckdsl compile` on it."""

import copy
import json

import numpy as np
import pytest
from click.testing import CliRunner

from ckdsl.cli import main
from ckdsl.fmha import FmhaKernelConfig, FmhaKernelSpec, FmhaRunner, kernel_name_from_config, spec_to_config
from ckdsl.fmha.config_json import config_from_json, read_configs
from ckdsl.fmha.features import Features

from .trials import FAMILIES, Trial, config, problem

# The dispatcher's own name for it is in `test_kernel_name`.
KNOWN = {
    "signature": {
        "family": "fwd",
        "data_type": "fp16",
        "mode": "batch",
        "vlayout": "r",
        "mask": "causal",
        "bias": "no",
        "qscale": "no",
        "rope": "no",
        "kv_memory_layout": "linear",
        "kv_lookup_table": "vllm",
        "hdim_q": 128,
        "hdim_v": 128,
    },
    "algorithm": {"pipeline": "qr"},
}
SMALL = {"arch": "gfx950", "signature": {"hdim_q": 32, "mask": "b"}, "algorithm": {"tile": [64, 32, 32, 32, 32, 32]}}


def compile_json(folder, document, *options):
    path = folder / "configs.json"
    path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    return CliRunner().invoke(main, ["compile", str(path), *map(str, options)])


def test_name():
    assert FmhaKernelConfig().name == (
        "fmha_fwd_fp16_batch_h128_qr_async_t128x128x32x128x32x128_w32x32x16_pad1111_mask=no_bias=no_bpc=-1"
    )
    flags = ("lse", "dropout", "logits", "sink", "skip_min_seqlen_q", "paged_kv", "deterministic", "dbias", "pad_s")
    everything = FmhaKernelConfig(
        **dict.fromkeys(flags, True),
        hdim_q=192,
        tile_tag="small",
        pad_sk=False,
        pad_d=8,
        qscale="pertensor",
        rope="half",
        page_size=16,
        kv_memory_layout="linear",
        kv_lookup_table="vllm",
        dropout_variant="dropout_wg16",
    )
    assert everything.name == (
        "fmha_fwd_fp16_batch_h192x128_qr_async_t128x128x32x128x32x128.small_w32x32x16_pad1081_mask=no_bias=no_lse=1_"
        "drop=1_logits=1_sink=1_skip=1_qs=pertensor_pkv=1_rope=half_ps=16_kvl=linear_kvt=vllm_det=1_dbias=1_"
        "drv=dropout_wg16_bpc=-1"
    )
    assert FmhaKernelConfig(dropout_variant="no").name == FmhaKernelConfig().name


def test_kernel_name():
    assert kernel_name_from_config(KNOWN) == "fmha_fwd_fp16_batch_h128x128_qr_6f8b98f73782"


def test_tuples():
    made = spec_to_config(FmhaKernelSpec("x", 64, "qr", 32, 48, 16), "bf16", "gfx942")
    assert (made.tile, made.hdim_q, made.hdim_v) == ((32, 48, 16, 64, 16, 64), 64, 64)
    assert (made.data_type, made.gfx_arch, made.pipeline, made.padding) == ("bf16", "gfx942", "qr", (1, 1, 1, 1))
    assert (made.wave, made.warp) == ((4, 1, 1, 4, 1, 1, 1, 1, 1), (32, 32, 16, 32, 32, 16, 16, 16, 16))
    assert FmhaKernelConfig(family="bwd_dq_dk_dv", tile_bwd6=1, tile_bwd7=2, tile_bwd8=3).tile[6:] == (1, 2, 3)
    assert len(FmhaKernelConfig(tile_bwd6=1).tile) == len(FmhaKernelConfig(family="bwd_dq_dk_dv").tile) == 6


@pytest.mark.parametrize("name", FAMILIES)
def test_json_round_trip(name):
    original = config("gfx942", **FAMILIES[name], wave_n1=np.int64(2), pad_d=8, pad_s=False)
    assert config_from_json(json.loads(original.to_codegen_json())) == original


def test_json_defaults():
    read = config_from_json({"signature": {"hdim_q": 64}})
    assert (read.hdim_v, read.pipeline, read.block_per_cu, read.gfx_arch) == (64, "qr", 1, "gfx950")
    assert (read.tile, read.wave) == ((128, 64, 32, 128, 32, 128), (2, 2, 1, 2, 2, 1, 1, 1, 1))


@pytest.mark.parametrize(
    ("key", "meaning", "spellings"),
    [
        ("mask", "no", ["no_mask", 0]),
        ("mask", "top_left", ["causal", "t", 1]),
        ("mask", "bottom_right", ["b", 2]),
        ("mask", "generic", ["window_generic", "g", 3]),
        ("bias", "no", ["no_bias", 0]),
        ("bias", "bias", ["elementwise", "elementwise_bias", 1]),
        ("qscale", "no", ["no_scale"]),
        ("rope", "none", ["no"]),
        ("rope", "inter", ["interleaved", 1]),
        ("rope", "half", ["half_rotated", 2]),
        ("vlayout", "r", ["row", "row_major"]),
        ("vlayout", "c", ["col", "col_major"]),
        ("kv_memory_layout", "linear", [1]),
        ("kv_lookup_table", "vllm", [0]),
        ("lse", True, [1, "t"]),
        ("lse", False, [0, "f"]),
    ],
)
def test_aliases(key, meaning, spellings):
    for spelling in [meaning, *spellings]:
        assert getattr(Features(config_from_json({"signature": {key: spelling}})), key) == meaning


def test_backward_takes_only_a_tile_that_was_set():
    unset = FmhaKernelConfig("bwd_dq_dk_dv"), config_from_json({"signature": {"family": "bwd_dq_dk_dv"}})
    assert [Features(each).tile for each in unset] == [None, None]
    assert Features(FmhaKernelConfig("bwd_dq_dk_dv", tile_m0=16)).tile == (16, 128)


def test_older_and_newer_spellings():
    signature = {"fp8_static_quant": True, "store_randval": True}
    read = Features(config_from_json({"signature": signature, "algorithm": {"pipeline": "qr_async_trload_v3"}}))
    assert (read.qscale, read.dropout, read.store_randval, read.pipeline) == ("pertensor", True, True, "v3")
    for pipeline in ("qr_async", "batch_prefill_gfx11"):
        assert Features(FmhaKernelConfig("batch_prefill", pipeline=pipeline)).pipeline == "batch_prefill_async"


@pytest.mark.parametrize(
    ("selector", "signature", "excluded_by"),
    [
        ({}, {"data_type": "fp32"}, None),
        ({"receipt": 0}, {"data_type": "fp32"}, "ck_default"),
        ({"profile": "pytorch"}, {"bias": "elementwise"}, None),
        ({"receipt": "4"}, {"bias": "alibi"}, "pytorch"),
        ({"profile": "flash_fwd"}, {"bias": "alibi"}, None),
        ({"receipt": 3}, {}, "flash_bwd"),
        ({"receipt": 100}, {"mode": "group"}, "aiter_batch"),
    ],
)
def test_profiles(selector, signature, excluded_by, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"signature": signature, **selector}))
    assert read_configs(path)[0].excluded_by == excluded_by


def test_compile(tmp_path):
    left_out = {"signature": {"data_type": "fp32"}, "profile": "pytorch"}
    saved_on_windows = json.dumps([SMALL, left_out], indent="\t").replace("\n", "\r\n").encode("utf-8-sig")
    result = compile_json(tmp_path, saved_on_windows, "-o", tmp_path / "built")
    assert result.exit_code == 0 and "left out by the profile pytorch" in result.stderr, result.output
    [path] = (tmp_path / "built").iterdir()
    assert path.name == f"{kernel_name_from_config(SMALL)}.gfx950.ckdlib" and "1 kernel, tile 64x32" in result.stdout
    meant = config("gfx950", mask="bottom_right")
    Trial(meant, problem(meant)).run(FmhaRunner.from_library(path))


def test_emit_fits_the_tile_and_takes_other_targets(tmp_path):
    too_large = {"signature": {}, "algorithm": {"pipeline": "qr_async", "tile": [128, 128, 32, 128, 32, 128]}}
    result = compile_json(tmp_path, too_large, "--arch", "gfx942", "--emit", "source", "-o", tmp_path / "out")
    assert result.exit_code == 0, result.output
    [path] = (tmp_path / "out").iterdir()
    assert path.name.endswith(".gfx942.0.attention.cpp") and "ck_tile" in path.read_text()


def test_one_failure_leaves_the_others(tmp_path):
    unfit = {"arch": "gfx942", "signature": {}, "algorithm": {"pipeline": "v3"}}
    result = compile_json(tmp_path, [unfit, SMALL | {"arch": "cpu"}], "-o", tmp_path / "built")
    assert result.exit_code == 1 and "not on gfx942" in result.stderr and "1 of 2 configs" in result.stderr
    assert len(list((tmp_path / "built").iterdir())) == 1


def changed(part, **values):
    document = copy.deepcopy(KNOWN)
    document[part] |= values
    return document


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b'{"signature": {},}', "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        ([], "lists no config"),
        ([KNOWN, 7], "config 2: a config must be a JSON object"),
        ({"algorithm": {}}, "no 'signature'"),
        (KNOWN | {"arch": "gfx999"}, "no arch 'gfx999'"),
        (KNOWN | {"Algorithm": {}}, "did you mean 'algorithm'"),
        (KNOWN | {"receipt": 7}, "no profile or receipt"),
        (changed("signature", hdimq=64), "did you mean 'hdim_q'"),
        (changed("signature", hdim_q="64"), "'hdim_q' must be an integer"),
        (changed("signature", hdim_v=10**9), "from 1 to 256"),
        (changed("signature", family="../../fwd"), "no family"),
        (changed("signature", mask="casual"), "did you mean 'causal'"),
        (changed("signature", lse="false"), "'lse' must be True or False"),
        (changed("algorithm", tile=[128, 64]), "'tile' must list 6 or 9"),
        (changed("algorithm", pipeline="appendkv"), "computes no attention"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(document, message, tmp_path):
    result = compile_json(tmp_path, document, "-o", tmp_path / "built")
    assert result.exit_code == 1 and message in result.stderr and "configs.json" in result.stderr, result.output
    assert not (tmp_path / "built").exists()
