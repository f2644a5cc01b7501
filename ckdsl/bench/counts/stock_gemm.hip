// CK's universal GEMM, c = a @ b.T in fp16, with the tile and pipeline of its example's compute-bound setting.

#include <ck_tile/core.hpp>
#include <ck_tile/host.hpp>
#include <ck_tile/ops/epilogue.hpp>
#include <ck_tile/ops/gemm.hpp>

using namespace ck_tile;
using Row = tensor_layout::gemm::RowMajor;
using Column = tensor_layout::gemm::ColumnMajor;

using Shape = TileGemmShape<sequence<256, 256, 64>, sequence<2, 2, 1>, sequence<32, 32, 16>>;
using Traits = TileGemmUniversalTraits<false, false, false, false, Row, Column, Row>;
using Problem = UniversalGemmPipelineProblem<half_t, half_t, float, Shape, Traits, GemmPipelineScheduler::Intrawave,
                                             true, TailNumber::Full>;
using Epilogue = CShuffleEpilogue<
    CShuffleEpilogueProblem<half_t, half_t, tuple<>, float, half_t, tuple<>, Row, element_wise::PassThrough, 256, 256,
                            2, 2, 32, 32, 16, false, memory_operation_enum::set>>;
using Kernel = GemmKernel<GemmSpatiallyLocalTilePartitioner<Shape, 8, 4>, GemmPipelineAgBgCrCompV3<Problem>, Epilogue>;

struct Arguments {
  const void *a, *b;
  void* c;
  int m, n, k;
};

extern "C" __global__ void __launch_bounds__(256, 1) stock_gemm(Arguments x) {
  Kernel{}({{x.a}, {x.b}, {}, x.c, x.m, x.n, x.k, {x.k}, {x.k}, {}, x.n, 1});
}
