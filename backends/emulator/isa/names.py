"""Spells every target's mnemonics as gfx942 does, so that one table serves them all."""

from __future__ import annotations

import re
from functools import cache

# Applied in order.
_RENAMES = (
    (r"(_e32|_e64|_sdwa|_dpp)+$", ""),
    (r"^v_dual_", "v_"),
    (r"_num_", "_"),
    (r"_nc_", "_"),
    (r"^(s|v)_(add|sub)_co_ci_u32", lambda m: f"{m[1]}_{'addc' if m[2] == 'add' else 'subb'}_co_u32"),
    (r"^v_subrev_co_ci_", "v_subbrev_co_"),
    (r"^(s_\w+|v_mad)_co_", r"\1_"),
    (r"^s_(and|or)_not1_", r"s_\1n2_"),
    (r"^s_(and|or)_not0_", r"s_\1n1_"),
    (r"^s_ctz_", "s_ff1_"),
    (r"^s_clz_i32_u", "s_flbit_i32_b"),
    (r"^s_cls_", "s_flbit_"),
    (r"^v_clz_i32_u32", "v_ffbh_u32"),
    (r"^v_ctz_i32_b32", "v_ffbl_b32"),
    (r"^v_cls_i32", "v_ffbh_i32"),
    (r"_cvt_pk_rtz_", "_cvt_pkrtz_"),
    (r"^v_cvt_floor_", "v_cvt_flr_"),
    (r"^v_cvt_nearest_", "v_cvt_rpi_"),
    (r"_dx9_zero_", "_legacy_"),
    (r"^v_dot2acc_", "v_dot2c_"),
    (r"^ds_load", "ds_read"),
    (r"^ds_storexchg", "ds_wrxchg"),
    (r"^ds_store", "ds_write"),
    (r"_2addr_stride64", "2st64"),
    (r"_2addr", "2"),
)


@cache
def canonical(mnemonic: str) -> str:
    for pattern, replacement in _RENAMES:
        mnemonic = re.sub(pattern, replacement, mnemonic)
    return mnemonic
