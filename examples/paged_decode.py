"""Decodes from a paged cache. Each step rotates and appends one token of each sequence, and then attends."""

import numpy as np
from checking import check, exact_attention, normal, run

import ckdsl

HEADS, KV_HEADS, SIZE, PAGE, PAGES_EACH = 8, 2, 64, 16, 40
ANGLES = np.outer(np.arange(PAGE * PAGES_EACH), 10000.0 ** -np.linspace(0, 1, SIZE // 2, endpoint=False))


def rotated(x: np.ndarray, position: int) -> np.ndarray:
    return (x.astype(np.float64).view(np.complex128) * np.exp(1j * ANGLES[position])).view(np.float64)


def main(arch: str | None) -> None:
    lengths = np.array([600, 31], np.int32)
    table = np.random.default_rng(1).permutation(2 * PAGES_EACH).reshape(2, -1).astype(np.int32)
    k_pool, v_pool = (normal(np.float16, table.size, PAGE, KV_HEADS, SIZE) for _ in range(2))
    cos, sin = np.cos(ANGLES, dtype=np.float32), np.sin(ANGLES, dtype=np.float32)
    # For the check, each sequence's keys and values are also kept as plain lists.
    keys, values = (
        [list(pool[pages].reshape(-1, KV_HEADS, SIZE)[:length]) for pages, length in zip(table, lengths, strict=True)]
        for pool in (k_pool, v_pool)
    )

    for _ in range(3):
        q, k_new, v_new = (normal(np.float16, 2, heads, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
        unrotated = q.copy()

        ckdsl.append_kv(k_new, v_new, k_pool, v_pool, table, lengths, rope="inter", cos=cos, sin=sin, q=q, arch=arch)
        lengths += 1
        o = ckdsl.attention_paged(q, k_pool, v_pool, table, lengths, arch=arch)

        for b, position in enumerate(lengths - 1):
            keys[b].append(rotated(k_new[b], position))
            values[b].append(v_new[b])
            query = rotated(unrotated[b], position)[:, None]
            expected = exact_attention(query, np.stack(keys[b], 1), np.stack(values[b], 1))
            check(f"sequence {b}, position {position}", o[b], expected[:, 0], 1e-3)


if __name__ == "__main__":
    run(main, __doc__)
