"""The dispatcher's description of a kernel, as its user wrote it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

TILE = ("tile_m0", "tile_n0", "tile_k0", "tile_n1", "tile_k1", "tile_k0max", "tile_bwd6", "tile_bwd7", "tile_bwd8")
WAVE = tuple(f"wave_{axis}{product}" for product in range(3) for axis in "mnk")
WARP = tuple(f"warp_{axis}{product}" for product in range(3) for axis in "mnk")
PADDING = ("pad_s", "pad_sk", "pad_d", "pad_dv")
# The fields that go into the config JSON under their own names.
SIGNATURE = (
    *("family", "data_type", "mode", "vlayout", "hdim_q", "hdim_v", "mask", "bias", "lse", "dropout", "qscale"),
    *("rope", "logits", "paged_kv", "skip_min_seqlen_q", "sink", "dbias", "deterministic", "dropout_variant"),
    *("kv_memory_layout", "kv_lookup_table", "page_size"),
)
ALGORITHM = ("pipeline", "block_per_cu", "num_wave_groups", "use_trload")
# The features that a name shows unless they have their defaults, and what it calls them.
_NAMED = {
    "lse": "lse",
    "dropout": "drop",
    "logits": "logits",
    "sink": "sink",
    "skip_min_seqlen_q": "skip",
    "qscale": "qs",
    "paged_kv": "pkv",
    "rope": "rope",
    "page_size": "ps",
    "kv_memory_layout": "kvl",
    "kv_lookup_table": "kvt",
    "deterministic": "det",
    "dbias": "dbias",
    "dropout_variant": "drv",
}


@dataclass
class FmhaKernelConfig:
    family: str = "fwd"
    data_type: str = "fp16"
    mode: str = "batch"
    vlayout: str = "r"
    hdim_q: int = 128
    hdim_v: int = 128
    gfx_arch: str = "gfx950"
    # Only the tile's rows and keys bear on the build. The compiler derives the rest.
    tile_m0: int = 128
    tile_n0: int = 128
    tile_k0: int = 32
    tile_n1: int = 128
    tile_k1: int = 32
    tile_k0max: int = 128
    tile_bwd6: int = 0
    tile_bwd7: int = 0
    tile_bwd8: int = 0
    wave_m0: int = 4
    wave_n0: int = 1
    wave_k0: int = 1
    wave_m1: int = 4
    wave_n1: int = 1
    wave_k1: int = 1
    wave_m2: int = 1
    wave_n2: int = 1
    wave_k2: int = 1
    warp_m0: int = 32
    warp_n0: int = 32
    warp_k0: int = 16
    warp_m1: int = 32
    warp_n1: int = 32
    warp_k1: int = 16
    warp_m2: int = 16
    warp_n2: int = 16
    warp_k2: int = 16
    pad_s: int = 1
    pad_sk: int = 1
    pad_d: int = 1
    pad_dv: int = 1
    pipeline: str = "qr_async"
    block_per_cu: int = -1
    num_wave_groups: int = 1
    # Features.
    mask: str = "no"
    bias: str = "no"
    lse: bool = False
    dropout: bool = False
    qscale: str = "no"
    rope: str = "none"
    logits: bool = False
    paged_kv: bool = False
    sink: bool = False
    skip_min_seqlen_q: bool = False
    page_size: int = 1
    kv_memory_layout: str = "vectorized"
    kv_lookup_table: str = "sglang"
    deterministic: bool = False
    dbias: bool = False
    dropout_variant: str = ""
    tile_tag: str = ""
    use_trload: bool = False

    wave = property(attrgetter(*WAVE))
    warp = property(attrgetter(*WARP))
    padding = property(attrgetter(*PADDING))

    @property
    def tile(self) -> tuple[int, ...]:
        return attrgetter(*TILE if self.family == "bwd_dq_dk_dv" and self.tile_bwd6 > 0 else TILE[:6])(self)

    @property
    def name(self) -> str:
        """The dispatcher's label. It leaves out the target, V's layout and the waves, so it keys nothing here."""
        sizes = "x".join(map(str, dict.fromkeys([self.hdim_q, self.hdim_v])))
        tile = "x".join(map(str, self.tile[:6])) + (f".{self.tile_tag}" if self.tile_tag else "")
        warp = "x".join(map(str, self.warp[:3]))
        pads = "".join(str(_plain(pad)) for pad in self.padding)
        features = "".join(
            f"{label}={_plain(value)}_"
            for field, label in _NAMED.items()
            if (value := getattr(self, field)) != getattr(FmhaKernelConfig, field) and (label, value) != ("drv", "no")
        )
        return (
            f"fmha_{self.family}_{self.data_type}_{self.mode}_h{sizes}_{self.pipeline}_t{tile}_w{warp}_pad{pads}_"
            f"mask={self.mask}_bias={self.bias}_{features}bpc={self.block_per_cu}"
        )

    def to_codegen_json(self) -> str:
        signature = {field: getattr(self, field) for field in SIGNATURE}
        signature |= {"fp8_static_quant": False, "store_randval": "storerandval" in str(self.dropout_variant)}
        algorithm = {field: getattr(self, field) for field in (*ALGORITHM, "tile", "wave", "warp", "padding")}
        algorithm |= {"max_splits_log2": 0, "max_seq_len_q": 0}
        document = {"arch": self.gfx_arch, "signature": signature, "algorithm": algorithm}
        return json.dumps(document, default=lambda number: number.item())  # sweeps draw sizes from numpy


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


@dataclass
class FmhaKernelSpec:
    """A short way to write a forward config."""

    name: str
    hdim: int = 128
    pipeline: str = "qr_async"
    tile_m0: int = 128
    tile_n0: int = 128
    tile_k0: int = 32


def spec_to_config(spec: FmhaKernelSpec, dtype: str = "fp16", arch: str = "gfx950") -> FmhaKernelConfig:
    config = FmhaKernelConfig(data_type=dtype, gfx_arch=arch, pipeline=spec.pipeline)
    config.hdim_q = config.hdim_v = config.tile_n1 = config.tile_k0max = spec.hdim
    config.tile_m0, config.tile_n0 = spec.tile_m0, spec.tile_n0
    config.tile_k0 = config.tile_k1 = spec.tile_k0
    return config
