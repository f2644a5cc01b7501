"""Checks attention on a Hopper GPU, then times it beside cuDNN and FlashAttention-2, both through torch."""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ckdsl

ROUNDS, LAUNCHES = 7, 20


def seconds(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(LAUNCHES):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / LAUNCHES


def compare(shape: list[int], causal: bool, pipelines: list[str]) -> None:
    q, k, v = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3))

    def rival(backend: SDPBackend) -> Callable[[], torch.Tensor]:
        return sdpa_kernel(backend)(lambda: scaled_dot_product_attention(q, k, v, is_causal=causal))

    def ours(pipeline: str) -> Callable[[], torch.Tensor]:
        chosen = None if pipeline == "default" else pipeline
        return lambda: ckdsl.attention(q, k, v, mask="top_left" if causal else None, pipeline=chosen)

    calls = {"cuDNN": rival(SDPBackend.CUDNN_ATTENTION), "FlashAttention-2": rival(SDPBackend.FLASH_ATTENTION)}
    calls |= {f"ckdsl {pipeline}": ours(pipeline) for pipeline in pipelines}
    expected = scaled_dot_product_attention(*(x[-1:, -2:].double() for x in (q, k, v)), is_causal=causal)
    errors = {name: float((call()[-1:, -2:] - expected).norm() / expected.norm()) for name, call in calls.items()}
    if not all(error < 1e-2 for error in errors.values()):
        raise SystemExit(f"a result is wrong: {errors}")

    # In shuffled rounds, because the clock follows the power drawn.
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in random.sample(list(calls) * ROUNDS, len(calls) * ROUNDS):
        time.sleep(0.05)
        times[name].append(seconds(calls[name]))
    batch, heads, length, size = shape
    work = 4 * batch * heads * length**2 * size / (2 if causal else 1)
    rates = {name: work / statistics.median(samples) / 1e12 for name, samples in times.items()}
    print(f"{torch.cuda.get_device_name()}, bf16, {shape}, {'causal' if causal else 'no mask'}")
    for name, rate in rates.items():
        print(f"  {name:18} {rate:5.0f} TFLOP/s  {rate / rates['cuDNN']:.2f} x cuDNN  error {errors[name]:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=[4, 16, 4096, 128], metavar=("B", "H", "S", "D"))
    parser.add_argument("--pipelines", nargs="+", default=["default", "qr", "qr_async"])
    options = parser.parse_args()
    for masked in (False, True):
        compare(options.shape, masked, options.pipelines)
