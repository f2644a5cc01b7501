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
    int M,
    int N,
    int F,
    int E,
    float scale,
    int K,
    int G) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 3;
  prefetch_arguments<argument_bytes>();
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 68096 bytes
  const auto at_buffer = [] { return reinterpret_cast<f16*>(shared + 34816); };
  const auto bt_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto scratch_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto at_copy = [&](int stage, int start, int r) {
    return at_buffer() + stage * 8320 + wave * 520 + start + r / 8 * 2080;
  };
  const auto bt_copy = [&](int stage, int start, int r) {
    return bt_buffer() + stage * 8704 + wave * 544 + start + r / 8 * 2176;
  };
  const auto bt_read = [&](int stage, int start, int r) {
    return bt_buffer() + stage * 8704 + wave % 2 * 32 + lane % 4 * 4 + lane / 4 % 4 * 544 + lane / 16 % 2 * 16
        + lane / 32 * 4352 + start + r / 4 % 2 * 2176 + r / 8 % 2 * 128 + r / 16 * 64;
  };
  const auto at_read = [&](int stage, int start, int r) {
    return at_buffer() + stage * 8320 + wave / 2 * 128 + lane % 16 * 520 + lane / 16 % 2 * 64 + lane / 32 * 8 + start
        + r / 8 % 2 * 16 + r / 16 * 256;
  };
  const auto scratch_write = [&](int start, int r) {
    return scratch_buffer() + wave % 2 * 32 + wave / 2 * 4224 + lane % 32 * 132 + lane / 32 * 4 + start + r / 4 % 4 * 8
        + r / 16 % 2 * 64 + r / 32 * 8448;
  };
  const auto scratch_read = [&](int start, int r) {
    return scratch_buffer() + wave * 528 + lane % 16 * 8 + lane / 16 * 132 + start + r / 4 % 2 * 4 + r / 8 * 2112;
  };
  // gemm.ckd:31: kernel gemm[
  __builtin_assume(M >= 0);
  const int rows = (M + 127) >> 7;
  __builtin_assume(N >= 0);
  const int columns = (N + 127) >> 7;
  const int t = rows * columns;
  __builtin_assume(F >= 0);
  __builtin_assume(E >= 0);
  const int linear_id = blockIdx.x;
  const int ratio = (t * (F * E)) >> 3;
  const int t_1 = larger<int>(smaller<int>(t, ratio), 1);
  const int ratio_1 = linear_id >> 3;
  const int ratio_2 = uniform<int>(__builtin_expect(are_small(ratio_1, t_1), true) ? small_quotient(ratio_1, t_1)
      : floor_div_by_size<int, u32>(ratio_1, t_1));
  const int t_2 = remainder_of(ratio_1, t_1, ratio_2);
  const int ratio_3 = uniform<int>(__builtin_expect(are_small(ratio, t_1), true) ? small_quotient(ratio, t_1)
      : int(quotient<u32>(ratio, t_1)));
  const int chosen = (ratio_2 < ratio_3) ? ((((ratio_2 * 8) + (linear_id & 7)) * t_1) + t_2) : linear_id;
  __builtin_assume(K >= 0);
  __builtin_assume(G >= 0);
  // gemm.ckd:58: grid cell in range(rows * columns), part in range(splits), f in range(F), e in range(E)
  const int ratio_4 = uniform<int>(__builtin_expect(are_small(chosen, t), true) ? small_quotient(chosen, t)
      : u32(chosen) / u32(t));
  const int cell = remainder_of(chosen, t, ratio_4);
  __builtin_assume(cell >= 0);
  const int e = uniform<int>(__builtin_expect(are_small(ratio_4, F), true) ? small_quotient(ratio_4, F)
      : u32(ratio_4) / u32(F));
  const int f = remainder_of(ratio_4, F, e);
  __builtin_assume(f >= 0);
  __builtin_assume(e >= 0);
  // gemm.ckd:8: top, within = cell // (BAND * columns) * BAND, cell % (BAND * columns)
  const int t_3 = 8 * columns;
  const int ratio_5 = uniform<int>(__builtin_expect(are_small(cell, t_3), true) ? small_quotient(cell, t_3)
      : int(quotient<u32>(cell, t_3)));
  const int within_1 = remainder_of(cell, t_3, ratio_5);
  const int top = ratio_5 * 8;
  // gemm.ckd:9: height = minimum(BAND, rows - top)
  const int height = smaller<int>(8, rows - top);
  // gemm.ckd:10: return top + within % height, within // height
  const int column = uniform<int>(__builtin_expect(are_small(within_1, height), true) ? small_quotient(within_1, height)
      : floor_div<int>(within_1, height));
  const int t_4 = remainder_of(within_1, height, column);
  const int row = top + t_4;
  // gemm.ckd:60: g, i, j, end = f, row * BM, column * BN, M
  const int i = row * 128;
  const int j = column * 128;
  // gemm.ckd:101: depth, halves = cdiv(cdiv(K, BK), splits) * BK, 1 if NIBBLE is None else 2
  const int depth = ((K + 63) >> 6) * 64;
  // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
  const int k = 0 * depth;
  const int iterations = larger<int>(((smaller<int>((0 + 1) * depth, K) - k) + 63) >> 6, 0);
  // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
  const int t_5 = smaller<int>(K, k + (iterations * 64));
  const auto a_columns = Interval(k, 64).below(t_5);
  const Rows<f16> a_rows(true, Interval(i, 128).from(0).below(M), a_stride2);
  const auto a_view = dense_rows<8>(a, u64(u32(e) * a_stride0 + u32(f) * a_stride1 + u32(larger(i, 0)) * a_stride2) * 2,
      a_rows, a_columns);
  const auto a_window = make_tile_window(a_view, AVector::get_lengths(), {wave - a_rows.skipped, 0}, AVector{});
  static_for<0, 32, 8>{}([&](int r) {
    auto window = a_window;
    move_tile_window(window, {r / 8 * 4, step_or_leave<2>(0, a_columns.holds(lane % 8 * 8))});
    async_load_unseen(at_copy(0, 0, r), window);
  });
  // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
  const auto b_columns = Interval(j, 128).from(0).below(N);
  const Rows<f16> b_rows(f < G, Interval(k, 64).below(t_5), b_stride2);
  const auto b_view = dense_rows<8>(b, u64(u32(e) * b_stride0 + u32(f) * b_stride1 + u32(k) * b_stride2) * 2, b_rows,
      b_columns);
  const auto b_window = make_tile_window(b_view, BVector::get_lengths(), {wave, 0 - b_columns.skipped}, BVector{});
  static_for<0, 32, 8>{}([&](int r) {
    auto window = b_window;
    move_tile_window(window, {r / 8 * 4, step_or_leave<2>(0, b_columns.holds(lane % 16 * 8))});
    async_load_unseen(bt_copy(0, 0, r), window);
  });
  // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
  static_distributed_tensor<float, AccDistribution> acc;
  clear_tile(acc);
  opaque_tile(acc);
  const Rows<f16> a_rows_1(true, Interval(i, 128).from(0).below(M), a_stride2);
  #pragma unroll 1
  for (int k_iteration = 0; k_iteration < iterations; ++k_iteration) {
    // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
    const int at_stage = k_iteration & 1;
    // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
    const int t_6 = k_iteration + 1;
    const int k_1 = k + (t_6 * 64);
    // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
    const int bt_stage = t_6 & 1;
    const auto a_columns_1 = Interval(k_1, 64).below(t_5);
    const auto a_view_1 = dense_rows<8>(a, u64(u32(e) * a_stride0 + u32(f) * a_stride1 + u32(larger(i, 0)) * a_stride2)
        * 2, a_rows_1, a_columns_1);
    const auto a_window_1 = make_tile_window(a_view_1, AVector::get_lengths(), {wave - a_rows_1.skipped, 0}, AVector{});
    // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
    const auto b_columns_1 = Interval(j, 128).from(0).below(N);
    const Rows<f16> b_rows_1(f < G, Interval(k_1, 64).below(t_5), b_stride2);
    const auto b_view_1 = dense_rows<8>(b,
        u64(u32(e) * b_stride0 + u32(f) * b_stride1 + (i64(k) + i64(k_iteration) * 64 + 64) * b_stride2) * 2, b_rows_1,
        b_columns_1);
    const auto b_window_1 = make_tile_window(b_view_1, BVector::get_lengths(), {wave, 0 - b_columns_1.skipped},
        BVector{});
    // gemm.ckd:95: return dot(at, bt, total)
    static_distributed_tensor<f16, BtPartDistribution> bt_part;
    static_distributed_tensor<f16, AtPartDistribution> at_part;
    static_distributed_tensor<f16, BtPartDistribution> bt_part_1;
    static_distributed_tensor<f16, AtPartDistribution> at_part_1;
    interleave(
      // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
      spread<0>([&](int) { s_waitcnt<4>();  /* at_buffer */ }),
      // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
      spread<1>([&](int) { s_waitcnt<0>();  /* bt_buffer */ }),
      // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
      spread<2>([&](int) { sync_shared(); }),
      spread<3, 4, 4>([&](int n) {
        const int r = n * 8;
        auto window = a_window_1;
        move_tile_window(window, {r / 8 * 4, step_or_leave<2>(0, a_columns_1.holds(lane % 8 * 8))});
        async_load_unseen(at_copy(bt_stage, 0, r), window);
      }),
      // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
      spread<7, 4, 4>([&](int n) {
        const int r = n * 8;
        auto window = b_window_1;
        move_tile_window(window, {r / 8 * 4, step_or_leave<2>(0, b_columns_1.holds(lane % 16 * 8))});
        async_load_unseen(bt_copy(bt_stage, 0, r), window);
      }),
      // gemm.ckd:95: return dot(at, bt, total)
      spread<3, 6, 8>([&](int n) {
        const int r = n % 2 * 4 + n / 2 % 2 * 16 + n / 4 * 8;
        load_transposed<4, 1>(&bt_part.thread_buf_[r], bt_read(at_stage, 0, r));
      }),
      spread<4, 8, 4>([&](int n) {
        const int r = n % 2 * 16 + n / 2 * 8;
        load_vector<8, 1>(&at_part.thread_buf_[r], at_read(at_stage, 0, r));
      }),
      spread<9, 8, 8>([&](int n) {
        const int ik = n / 4, jn = n / 2 % 2, im = n % 2;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 32 + im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(bt_part, im * 16 + ik * 8),
            part_of<WarpGemm::BWarpTensor>(at_part, jn * 16 + ik * 8));
        set_part(acc, sums, jn * 32 + im * 16);
      }),
      spread<11, 6, 8>([&](int n) {
        const int r = n % 2 * 4 + n / 2 % 2 * 16 + n / 4 * 8;
        load_transposed<4, 1>(&bt_part_1.thread_buf_[r], bt_read(at_stage, 256, r));
      }),
      spread<12, 8, 4>([&](int n) {
        const int r = n % 2 * 16 + n / 2 * 8;
        load_vector<8, 1>(&at_part_1.thread_buf_[r], at_read(at_stage, 32, r));
      }),
      spread<17, 8, 8>([&](int n) {
        const int ik = n / 4, jn = n / 2 % 2, im = n % 2;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 32 + im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(bt_part_1, im * 16 + ik * 8),
            part_of<WarpGemm::BWarpTensor>(at_part_1, jn * 16 + ik * 8));
        set_part(acc, sums, jn * 32 + im * 16);
      }));
  }
  // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
  s_waitcnt<4>();  /* at_buffer */
  // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
  s_waitcnt<0>();  /* bt_buffer */
  // gemm.ckd:108: result = acc if OUT == i32 else (acc if BLOCKS else scaled(acc, 0)) * scale
  auto result = tile_elementwise_in([&](float acc) { return times(acc, scale); }, acc);
  // gemm.ckd:116: c[e, f, :end][i:i + BM, j:j + BN] = OUT(result)
  static_distributed_tensor<f16, AccDistribution> result_f16;
  static_for<0, 64, 2>{}([&](int r) { set_pair(result_f16, r, pair_to_f16(pair_at(result, r))); });
  sync_shared();
  static_for<0, 64, 4>{}([&](int r) { store_vector<4, 1>(scratch_write(0, r), &result_f16.thread_buf_[r]); });
  sync_shared();
  static_distributed_tensor<f16, ScratchPartDistribution> scratch_part;
  static_for<0, 64, 4>{}([&](int r) { load_vector<4, 1>(&scratch_part.thread_buf_[r], scratch_read(0, r)); });
  const auto c_columns = Interval(j, 128).from(0).below(N);
  const Rows<f16> c_rows(true, Interval(i, 128).from(0).below(M), c_stride2);
  const auto c_view = dense_rows<8>(c, u64(u32(e) * c_stride0 + u32(f) * c_stride1 + u32(larger(i, 0)) * c_stride2) * 2,
      c_rows, c_columns);
  const auto c_window = make_tile_window(c_view, CVector::get_lengths(),
      {wave * 4 - c_rows.skipped, 0 - c_columns.skipped}, CVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = c_window;
    move_tile_window(window, {r / 8 * 16, step_or_leave<2>(0, c_columns.holds(lane % 16 * 8))});
    store_tile(window, part_of<static_distributed_tensor<f16, CVector>>(scratch_part, r));
  });
}

