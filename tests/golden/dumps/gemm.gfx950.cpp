extern "C" __global__ void __launch_bounds__(256) __attribute__((amdgpu_waves_per_eu(2, 2))) ckd_gemm(
    const f16* __restrict__ a,
    const f16* __restrict__ b,
    f16* c,
    i64 a_stride0,
    i64 a_stride1,
    i64 a_stride2,
    i64 b_stride0,
    i64 b_stride1,
    i64 b_stride2,
    i64 c_stride0,
    i64 c_stride1,
    i64 c_stride2,
    float scale,
    int E,
    int F,
    int M,
    int K,
    int N) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 3;
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 68096 bytes
  auto* const at_buffer = reinterpret_cast<f16*>(shared + 34816);
  auto* const bt_buffer = reinterpret_cast<f16*>(shared + 0);
  // gemm.ckd:11: kernel gemm[
  __builtin_assume(E >= 0);
  __builtin_assume(F >= 0);
  __builtin_assume(M >= 0);
  __builtin_assume(K >= 0);
  __builtin_assume(N >= 0);
  // gemm.ckd:27: rows, columns = cdiv(M, BM), cdiv(N, BN)
  const int rows = (M + 127) >> 7;
  const int columns = (N + 127) >> 7;
  // gemm.ckd:28: grid cell in range(rows * columns), part in range(splits), f in range(F), e in range(E)
  const int t = rows * columns;
  const int quotient_1 = uniform<int>(are_small(blockIdx.x, t) ? small_quotient(blockIdx.x, t) : u32(blockIdx.x) / u32(t));
  const int cell = blockIdx.x - quotient_1 * t;
  __builtin_assume(cell >= 0);
  const int quotient_2 = u32(quotient_1) / u32(1);
  const int part = quotient_1 - quotient_2 * 1;
  __builtin_assume(part >= 0);
  const int quotient_3 = uniform<int>(are_small(quotient_1, F) ? small_quotient(quotient_1, F) : u32(quotient_1) / u32(F));
  const int f = quotient_1 - quotient_3 * F;
  __builtin_assume(f >= 0);
  const int t_1 = F * t;
  const int e = quotient_3;
  __builtin_assume(e >= 0);
  // gemm.ckd:7: top, within = cell // (BAND * columns) * BAND, cell % (BAND * columns)
  const int t_2 = 8 * columns;
  const int ratio = uniform<int>(are_small(cell, t_2) ? small_quotient(cell, t_2) : int(quotient<u32>(cell, t_2)));
  const int t_3 = ratio;
  const int top = t_3 * 8;
  const int within_1 = remainder_of(cell, t_2, ratio);
  // gemm.ckd:8: height = minimum(BAND, rows - top)
  const int height = smaller<int>(8, rows - top);
  // gemm.ckd:9: return top + within % height, within // height
  const int ratio_1 = uniform<int>(are_small(within_1, height) ? small_quotient(within_1, height) : floor_div<int>(within_1, height));
  const int t_4 = remainder_of(within_1, height, ratio_1);
  const int row = top + t_4;
  const int column = ratio_1;
  // gemm.ckd:30: i, j = row * BM, column * BN
  const int i = row * 128;
  const int j = column * 128;
  // gemm.ckd:39: depth = cdiv(cdiv(K, BK), splits) * BK
  const int depth = ((K + 63) >> 6) * 64;
  // gemm.ckd:41: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
  const int k = part * depth;
  const int t_5 = larger<int>(((smaller<int>((part + 1) * depth, K) - k) + 63) >> 6, 0);
  // gemm.ckd:42: at = a[e, f, i:i + BM, k:k + BK]
  const int t_6 = smaller<int>(K, k + (t_5 * 64));
  const auto a_window = window<Layout0, 8>(
      a, u64(u32(e) * a_stride0 + u32(f) * a_stride1 + u32(larger(i, 0)) * a_stride2) * 2, true, Interval(i, 128).from(0).below(M), a_stride2, Interval(k, 64).below(t_6), wave, 0);
  FOR(r, 32) if (r % 8 == 0)
    copy_window_unseen(at_buffer + wave * 520 + r % 8 + r / 8 * 2080, moved(a_window, r / 8 * 4, r % 8, Interval(k, 64).below(t_6).holds(lane % 8 * 8 + r % 8)));
  // gemm.ckd:43: bt = b[e, f, k:k + BK, j:j + BN]
  const auto b_window = window<Layout1, 8>(
      b, u64(u32(e) * b_stride0 + u32(f) * b_stride1 + u32(k) * b_stride2) * 2, true, Interval(k, 64).below(t_6), b_stride2, Interval(j, 128).from(0).below(N), wave, 0);
  FOR(r, 32) if (r % 8 == 0)
    copy_window_unseen(bt_buffer + wave * 544 + r % 8 + r / 8 * 2176, moved(b_window, r / 8 * 4, r % 8, Interval(j, 128).from(0).below(N).holds(lane % 16 * 8 + r % 8)));
  // gemm.ckd:41: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
  float acc[64];
  FOR(r, 64) acc[r] = 0.0f;
  opaque_tile(acc);
  #pragma unroll 1
  for (int k_iteration = 0; k_iteration < t_5; ++k_iteration) {
    // gemm.ckd:42: at = a[e, f, i:i + BM, k:k + BK]
    const int t_7 = k_iteration & 1;
    ck_tile::s_waitcnt<4>();  // at_buffer
    // gemm.ckd:43: bt = b[e, f, k:k + BK, j:j + BN]
    ck_tile::s_waitcnt<0>();  // bt_buffer
    // gemm.ckd:41: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
    const int t_8 = k_iteration + 1;
    const int k_1 = k + (t_8 * 64);
    // gemm.ckd:42: at = a[e, f, i:i + BM, k:k + BK]
    const int t_9 = t_8 & 1;
    sync_shared();
    const auto a_window_1 = window<Layout0, 8>(
        a, u64(u32(e) * a_stride0 + u32(f) * a_stride1 + u32(larger(i, 0)) * a_stride2) * 2, true, Interval(i, 128).from(0).below(M), a_stride2, Interval(k_1, 64).below(t_6), wave, 0);
    FOR(r, 32) if (r % 8 == 0)
      copy_window_unseen(at_buffer + t_9 * 8320 + wave * 520 + r % 8 + r / 8 * 2080, moved(a_window_1, r / 8 * 4, r % 8, Interval(k_1, 64).below(t_6).holds(lane % 8 * 8 + r % 8)));
    // gemm.ckd:43: bt = b[e, f, k:k + BK, j:j + BN]
    const auto b_window_1 = window<Layout1, 8>(
        b, u64(u32(e) * b_stride0 + u32(f) * b_stride1 + (i64(k) + i64(k_iteration) * 64 + 64) * b_stride2) * 2, true, Interval(k_1, 64).below(t_6), b_stride2, Interval(j, 128).from(0).below(N), wave, 0);
    FOR(r, 32) if (r % 8 == 0)
      copy_window_unseen(bt_buffer + t_9 * 8704 + wave * 544 + r % 8 + r / 8 * 2176, moved(b_window_1, r / 8 * 4, r % 8, Interval(j, 128).from(0).below(N).holds(lane % 16 * 8 + r % 8)));
    // gemm.ckd:44: acc += scaled(dot(at, bt), k // SCALE_BLOCK) if BLOCKS else dot(at, bt)
    f16 bt_part[32];
    FOR(r, 32) if (r % 4 == 0)
      load_transposed<4, 1>(&bt_part[r], bt_buffer + t_7 * 8704 + wave % 2 * 32 + lane % 4 * 4 + lane / 4 % 4 * 544 + lane / 16 % 2 * 16 + lane / 32 * 4352 + r % 4 + r / 4 % 2 * 2176 + r / 8 % 2 * 128 + r / 16 * 64);
    f16 at_part[32];
    FOR(r, 32) if (r % 8 == 0)
      load_vector<8, 1>(&at_part[r], at_buffer + t_7 * 8320 + wave / 2 * 128 + lane % 16 * 520 + lane / 16 % 2 * 64 + lane / 32 * 8 + r % 8 + r / 8 % 2 * 16 + r / 16 * 256);
    float acc_1[64];
    FOR(r, 64) acc_1[r] = acc[r];
    FOR(ik, 2) FOR(jn, 2) FOR(im, 2) warp_gemm<f16, 32, 32, 16>(&acc_1[jn * 32 + im * 16], &bt_part[im * 16 + ik * 8], &at_part[jn * 16 + ik * 8]);
    f16 bt_part_1[32];
    FOR(r, 32) if (r % 4 == 0)
      load_transposed<4, 1>(&bt_part_1[r], bt_buffer + t_7 * 8704 + wave % 2 * 32 + lane % 4 * 4 + lane / 4 % 4 * 544 + lane / 16 % 2 * 16 + lane / 32 * 4352 + 256 + r % 4 + r / 4 % 2 * 2176 + r / 8 % 2 * 128 + r / 16 * 64);
    f16 at_part_1[32];
    FOR(r, 32) if (r % 8 == 0)
      load_vector<8, 1>(&at_part_1[r], at_buffer + t_7 * 8320 + wave / 2 * 128 + lane % 16 * 520 + lane / 16 % 2 * 64 + lane / 32 * 8 + 32 + r % 8 + r / 8 % 2 * 16 + r / 16 * 256);
    FOR(ik, 2) FOR(jn, 2) FOR(im, 2) warp_gemm<f16, 32, 32, 16>(&acc_1[jn * 32 + im * 16], &bt_part_1[im * 16 + ik * 8], &at_part_1[jn * 16 + ik * 8]);
    // gemm.ckd:41: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
    FOR(r, 64) acc[r] = acc_1[r];
  }
  // gemm.ckd:42: at = a[e, f, i:i + BM, k:k + BK]
  ck_tile::s_waitcnt<4>();  // at_buffer
  // gemm.ckd:43: bt = b[e, f, k:k + BK, j:j + BN]
  ck_tile::s_waitcnt<0>();  // bt_buffer
  // gemm.ckd:45: result = (acc if BLOCKS else scaled(acc, 0)) * scale
  float result[64];
  FOR(r, 64) result[r] = times(acc[r], scale);
  // gemm.ckd:49: c[e, f, i:i + BM, j:j + BN] = OUT(result)
  f16 converted[64];
  FOR(r, 64) if (r % 2 == 0) pair_to_f16(&converted[r], Pair{result[r], result[r + 1]});
  const auto c_window = window<Layout2, 4>(
      c, u64(u32(e) * c_stride0 + u32(f) * c_stride1 + u32(larger(i, 0)) * c_stride2) * 2, true, Interval(i, 128).from(0).below(M), c_stride2, Interval(j, 128).from(0).below(N), wave / 2 * 32, wave % 2 * 32);
  FOR(r, 64) if (r % 4 == 0)
    store_window<1>(&converted[r], moved(c_window, r / 32 * 64, r % 4 + r / 4 % 4 * 8 + r / 16 % 2 * 64, Interval(j, 128).from(0).below(N).holds(wave % 2 * 32 + lane / 32 * 4 + r % 4 + r / 4 % 4 * 8 + r / 16 % 2 * 64)));
}

