// A compiler that is not ckdsl's own must build this, after CK's headers and the helpers that it names.
extern "C" __global__ void probe(float* sums, const f16* halves, const bf16* others) {
  using Gemm = WarpGemmDispatcher<f16, f16, float, 16, 16, 16, false>;
  static_distributed_tensor<f16, LazyDistribution<16, void>> tile;
  set_tile(tile, *halves + f16(from_bf16(*others)));
  Gemm::CWarpTensor product;
  Gemm{}(product, part_of<Gemm::AWarpTensor>(tile, 0), part_of<Gemm::BWarpTensor>(tile, 0));
  *sums = product.thread_buf_[0];
  sync_shared();
  *sums = unknown(hyperbolic_tangent(*sums) + inverse_root(expf(*sums)) + from_bf16(to_bf16(*sums)));
}
