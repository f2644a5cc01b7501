"""A script for CK's FMHA dispatcher, which uses every name of `fmha_utils`. Usage: dispatcher.py [ARCH]"""

import json
import sys

import numpy as np

from fmha_utils import (
    FmhaDispatcherLib,
    FmhaKernelConfig,
    FmhaKernelSpec,
    FmhaProblem,
    FmhaRegistry,
    FmhaResult,
    FmhaRunner,
    FmhaSetupResult,
    FmhaValidator,
    _bf16_to_float32,
    _float32_to_bf16,
    cpu_attention_bwd,
    cpu_attention_fwd,
    cpu_attention_fwd_with_intermediates,
    detect_gpu_arch,
    fmha_compile_flags,
    get_dispatcher_root,
    kernel_name_from_config,
    setup_fmha_dispatcher,
    setup_multiple_fmha_dispatchers,
    spec_to_config,
)

arch = sys.argv[1] if len(sys.argv) > 1 else detect_gpu_arch()
rng = np.random.default_rng(0)


def draw(*shapes):
    """Numbers that both fp16 and bf16 hold."""
    return [_bf16_to_float32(_float32_to_bf16(rng.standard_normal(shape))) for shape in shapes]


def ready(setup: FmhaSetupResult) -> FmhaRunner:
    assert setup.success, setup.error
    print(f"{setup.config.name}: ready in {setup.build_time_s:.1f} s, with a tile of {setup.runner.tile}")
    return setup.runner


def check(title, result: FmhaResult, *expected, tolerance=2e-3):
    assert result.success, result.error
    outputs = result.output if isinstance(result.output, tuple) else [result.output]
    for output, reference in zip(outputs, expected, strict=True):
        ok, largest, _ = FmhaValidator(rtol=tolerance, atol=tolerance).check(output, reference)
        assert ok, f"{title} is wrong by {largest}"
    print(f"  {title} is right: {result.time_ms:.3f} ms and {result.tflops:.3g} TFLOP/s on {result.device}")


problem = FmhaProblem(batch=1, nhead_q=4, nhead_k=2, seqlen_q=70, seqlen_k=100, hdim_q=64, hdim_v=64)
q, k, v, do = draw(problem.q_shape(), problem.k_shape(), problem.v_shape(), problem.o_shape())
plain, causal = (cpu_attention_fwd(q, k, v, problem.scale, mask_type) for mask_type in (0, 2))

registry = FmhaRegistry("tiles")
for spec in (FmhaKernelSpec("tall", 64, "qr_async", 128, 64), FmhaKernelSpec("short", 64, "qr", 64, 32)):
    registry.register_kernel(spec_to_config(spec, "bf16", arch))
for setup in registry.build(max_workers=len(registry)):
    check("bf16", ready(setup).run(q, k, v, problem), plain, tolerance=1e-2)
    setup.runner.cleanup()

shared = {"gfx_arch": arch, "hdim_q": 64, "hdim_v": 64, "mask": "bottom_right"}
config = FmhaKernelConfig(lse=True, **shared)
setup = setup_fmha_dispatcher(config)
forward = ready(setup).run(q, k, v, problem, mask_type=2, has_lse=1)
check("forward", forward, causal)
print(f"  {kernel_name_from_config(json.loads(config.to_codegen_json()))}", config.tile, config.wave, config.warp)
print(f"  pads {config.padding}, and does {problem.num_ops} operations")

reopened = FmhaRunner.from_library(setup.library_path, arch)
assert reopened.library_path.startswith(str(get_dispatcher_root()))
assert reopened.kernel_count == FmhaDispatcherLib.load(setup.library_path).kernel_count() == 1
check("the saved library", reopened.run(q, k, v, problem), causal)

configs = [
    FmhaKernelConfig(family="fwd_splitkv", pipeline="qr", tile_m0=64, tile_n0=32, **shared),
    FmhaKernelConfig(family="bwd_dq_dk_dv", pipeline="qr", tile_m0=32, tile_n0=128, **shared),
]
split, backward = map(ready, setup_multiple_fmha_dispatchers(configs, progress_callback=print))
check("splitkv", split.run(q, k, v, problem, mask_type=2, api_family="splitkv", num_splits=3), causal)
out, weights = cpu_attention_fwd_with_intermediates(q, k, v, problem.scale, mask_type=2)
gradients = cpu_attention_bwd(q, k, v, out, do, weights, problem.scale)
check("backward", backward.run_bwd(q, k, v, forward.output, forward.lse, do, problem, mask_type=2), *gradients)

problem = FmhaProblem(batch=1, nhead_q=1, nhead_k=1)
q, k, v = draw(problem.q_shape(), problem.k_shape(), problem.v_shape())
check("the default config", FmhaRunner.from_prebuilt(arch).run(q, k, v, problem), cpu_attention_fwd(q, k, v, 128**-0.5))
assert arch != detect_gpu_arch() or FmhaDispatcherLib.find() is not None
if arch.startswith("gfx"):
    print(*fmha_compile_flags(arch, hipcc="hipcc"))
