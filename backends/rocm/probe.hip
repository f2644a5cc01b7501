// A compiler that is not ckdsl's own must build this, after CK's headers and the helpers that it names.
extern "C" __global__ void probe(float* sums, const f16* halves, const bf16* others) {
  warp_gemm<f16, 16, 16, 16>(sums, halves, halves);
  warp_gemm<bf16, 16, 16, 16>(sums, others, others);
  sync_shared();
  *sums = unknown(hyperbolic_tangent(*sums) + inverse_root(expf(*sums)) + from_bf16(to_bf16(*sums)));
}
