extern "C" __global__ void __launch_bounds__(128) __attribute__((amdgpu_waves_per_eu(3, 7))) ckd_linear_gelu(
    const bf16* __restrict__ x,
    const bf16* __restrict__ weight,
    const float* __restrict__ bias,
    bf16* y,
    i64 weight_stride0,
    i64 x_stride0,
    i64 y_stride0,
    int M,
    int K,
    int N) {
  const int lane = threadIdx.x % 32;
  const int wave = wave_number() & 3;
  prefetch_arguments<argument_bytes>();
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 17920 bytes
  const auto x_buffer = [] { return reinterpret_cast<bf16*>(shared + 10752); };
  const auto weight_buffer = [] { return reinterpret_cast<bf16*>(shared + 0); };
  const auto scratch_buffer = [] { return reinterpret_cast<bf16*>(shared + 0); };
  const auto x_write = [&](int start, int r) {
    return x_buffer() + wave * 896 + lane % 2 * 8 + lane / 2 * 56 + start + r / 8 * 16;
  };
  const auto weight_write = [&](int r) {
    return weight_buffer() + (lane % 8 * 8 + r % 8) % 48 + (wave * 4 + lane / 8 + r / 8 * 16) % 96 * 56;
  };
  const auto weight_read = [&](int start, int r) {
    return weight_buffer() + wave % 2 * 896 + lane % 2 * 224 + lane / 2 % 4 * 56 + lane / 8 % 2 * 448 + start
        + r / 8 % 2 * 8 + r / 16 * 1792;
  };
  const auto x_read = [&](int start, int r) {
    return x_buffer() + wave / 2 * 896 + lane % 16 * 56 + start + r / 8 % 2 * 8 + r / 16 * 1792;
  };
  const auto scratch_write = [&](int start, int r) {
    return scratch_buffer() + wave % 2 * 16 + wave / 2 * 1600 + lane % 16 * 100 + lane / 16 * 4 + start + r / 4 % 2 * 8
        + r / 8 % 3 * 32 + r / 24 * 3200;
  };
  const auto scratch_read = [&](int start, int r) {
    return scratch_buffer() + wave * 800 + lane % 4 * 8 + lane / 4 * 100 + start + r / 4 % 2 * 4 + r / 8 % 3 * 32
        + r / 24 * 3200;
  };
  // linear_gelu.ckd:5: kernel linear_gelu[T = bf16, tune BM = 64, tune BN = 96, tune BK = 48](
  __builtin_assume(M >= 0);
  __builtin_assume(K >= 0);
  __builtin_assume(N >= 0);
  // linear_gelu.ckd:8: grid j in range(0, N, BN), i in range(0, M, BM)
  const int ratio = int(quotient<u32>(N + 95, 96));
  const int linear_id = blockIdx.x;
  const int ratio_1 = uniform<int>(__builtin_expect(are_small(linear_id, ratio), true)
      ? small_quotient(linear_id, ratio) : u32(linear_id) / u32(ratio));
  const int t = remainder_of(linear_id, ratio, ratio_1);
  __builtin_assume(t >= 0);
  const int j = t * 96;
  const int ratio_2 = (M + 63) >> 6;
  __builtin_assume(ratio_1 >= 0);
  const int i = ratio_1 * 64;
  // linear_gelu.ckd:10: for k in range(0, K, BK):
  const int iterations = int(quotient<u32>(K + 47, 48));
  // linear_gelu.ckd:11: acc += dot(x[i:i + BM, k:k + BK], weight[j:j + BN, k:k + BK].T)
  const int t_1 = smaller<int>(K, iterations * 48);
  static_distributed_tensor<bf16, XTileDistribution> x_tile;
  const auto x_columns = Interval(0, 48).below(t_1);
  const Rows<bf16> x_rows(true, Interval(i, 64).below(M), x_stride0);
  const auto x_view = dense_rows<8>(x, u64(u32(i) * x_stride0) * 2, x_rows, x_columns);
  const auto x_window = make_tile_window(x_view, XVector::get_lengths(), {wave * 16, 0}, XVector{});
  static_for<0, 24, 8>{}([&](int r) {
    auto window = x_window;
    move_tile_window(window, {0, step_or_leave<2>(r / 8 * 16, x_columns.holds(lane % 2 * 8 + r / 8 * 16))});
    set_part(x_tile, load_tile(window), r);
  });
  static_distributed_tensor<bf16, WeightTileDistribution> weight_tile;
  const auto weight_columns = Interval(0, 48).below(t_1);
  const Rows<bf16> weight_rows(true, Interval(j, 96).below(N), weight_stride0);
  const auto weight_view = dense_rows<8>(weight, u64(u32(j) * weight_stride0) * 2, weight_rows, weight_columns);
  const auto weight_window = make_tile_window(weight_view, WeightVector::get_lengths(), {wave * 4, 0}, WeightVector{});
  static_for<0, 48, 8>{}([&](int r) {
    auto window = weight_window;
    move_tile_window(window, {r / 8 * 16, step_or_leave<2>(0, weight_columns.holds(lane % 8 * 8))});
    set_part(weight_tile, load_tile(window), r);
  });
  // linear_gelu.ckd:10: for k in range(0, K, BK):
  static_distributed_tensor<float, AccDistribution> acc;
  clear_tile(acc);
  opaque_tile(acc);
  const Rows<bf16> x_rows_1(true, Interval(i, 64).below(M), x_stride0);
  const Rows<bf16> weight_rows_1(true, Interval(j, 96).below(N), weight_stride0);
  u32 x_tile_words[12];
  u32 weight_tile_words[24];
  to_words(x_tile_words, x_tile.thread_buf_.data);
  to_words(weight_tile_words, weight_tile.thread_buf_.data);
  #pragma unroll 1
  for (int k_iteration = 0; k_iteration < iterations; ++k_iteration) {
    from_words(x_tile.thread_buf_.data, x_tile_words);
    from_words(weight_tile.thread_buf_.data, weight_tile_words);
    const int k = (k_iteration + 1) * 48;
    // linear_gelu.ckd:11: acc += dot(x[i:i + BM, k:k + BK], weight[j:j + BN, k:k + BK].T)
    const auto x_columns_1 = Interval(k, 48).below(t_1);
    const auto x_view_1 = dense_rows<8>(x, u64(u32(i) * x_stride0) * 2, x_rows_1, x_columns_1);
    const auto x_window_1 = make_tile_window(x_view_1, XVector::get_lengths(), {wave * 16, 0}, XVector{});
    const auto weight_columns_1 = Interval(k, 48).below(t_1);
    const auto weight_view_1 = dense_rows<8>(weight, u64(u32(j) * weight_stride0) * 2, weight_rows_1, weight_columns_1);
    const auto weight_window_1 = make_tile_window(weight_view_1, WeightVector::get_lengths(), {wave * 4, 0},
        WeightVector{});
    static_distributed_tensor<bf16, WeightPartDistribution> weight_part;
    static_distributed_tensor<bf16, XPartDistribution> x_part;
    static_distributed_tensor<bf16, WeightPartDistribution> weight_part_1;
    static_distributed_tensor<bf16, XPartDistribution> x_part_1;
    static_distributed_tensor<bf16, WeightPartDistribution> weight_part_2;
    static_distributed_tensor<bf16, XPartDistribution> x_part_2;
    interleave(
      spread<0>([&](int) { set_priority<1>(); }),
      spread<0>([&](int) { sync_shared(); }),
      spread<1, 3, 3>([&](int n) {
        const int r = n * 8;
        store_vector<8, 1>(x_write(0, r), &x_tile.thread_buf_[r]);
      }),
      spread<3, 1, 6>([&](int n) {
        const int r = n * 8;
        if ((lane % 8 * 8) < 48) store_vector<8, 1>(weight_write(r), &weight_tile.thread_buf_[r]);
      }),
      spread<4, 1, 3>([&](int n) {
        const int r = n * 8;
        auto window = x_window_1;
        move_tile_window(window, {0, step_or_leave<2>(r / 8 * 16, x_columns_1.holds(lane % 2 * 8 + r / 8 * 16))});
        set_part(x_tile, load_tile(window), r);
      }),
      spread<5, 1, 6>([&](int n) {
        const int r = n * 8;
        auto window = weight_window_1;
        move_tile_window(window, {r / 8 * 16, step_or_leave<2>(0, weight_columns_1.holds(lane % 8 * 8))});
        set_part(weight_tile, load_tile(window), r);
      }),
      spread<6>([&](int) { sync_shared(); }),
      spread<7>([&](int) { set_priority<0>(); }),
      spread<8, 3, 6>([&](int n) {
        const int r = n * 8;
        load_vector<8, 1>(&weight_part.thread_buf_[r], weight_read(0, r));
      }),
      spread<7, 6, 4>([&](int n) {
        const int r = n * 8;
        load_vector<8, 1>(&x_part.thread_buf_[r], x_read(0, r));
      }),
      spread<11, 6, 6>([&](int n) {
        const int jn = n / 3, im = n % 3;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 24 + im * 8);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(weight_part, im * 16),
            part_of<WarpGemm::BWarpTensor>(x_part, jn * 16));
        set_part(acc, sums, jn * 24 + im * 8);
      }),
      spread<16, 1, 6>([&](int n) {
        const int r = n * 8;
        keep_here(acc.thread_buf_[r]);
      }),
      spread<14, 3, 6>([&](int n) {
        const int r = n * 8;
        load_vector<8, 1>(&weight_part_1.thread_buf_[r], weight_read(16, r));
      }),
      spread<13, 6, 4>([&](int n) {
        const int r = n * 8;
        load_vector<8, 1>(&x_part_1.thread_buf_[r], x_read(16, r));
      }),
      spread<17, 6, 6>([&](int n) {
        const int jn = n / 3, im = n % 3;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 24 + im * 8);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(weight_part_1, im * 16),
            part_of<WarpGemm::BWarpTensor>(x_part_1, jn * 16));
        set_part(acc, sums, jn * 24 + im * 8);
      }),
      spread<22, 1, 6>([&](int n) {
        const int r = n * 8;
        keep_here(acc.thread_buf_[r]);
      }),
      spread<20, 3, 6>([&](int n) {
        const int r = n * 8;
        load_vector<8, 1>(&weight_part_2.thread_buf_[r], weight_read(32, r));
      }),
      spread<19, 6, 4>([&](int n) {
        const int r = n * 8;
        load_vector<8, 1>(&x_part_2.thread_buf_[r], x_read(32, r));
      }),
      spread<23, 6, 6>([&](int n) {
        const int jn = n / 3, im = n % 3;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 24 + im * 8);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(weight_part_2, im * 16),
            part_of<WarpGemm::BWarpTensor>(x_part_2, jn * 16));
        set_part(acc, sums, jn * 24 + im * 8);
      }),
      spread<28, 1, 6>([&](int n) {
        const int r = n * 8;
        keep_here(acc.thread_buf_[r]);
      }));
    // linear_gelu.ckd:10: for k in range(0, K, BK):
    to_words(x_tile_words, x_tile.thread_buf_.data);
    to_words(weight_tile_words, weight_tile.thread_buf_.data);
  }
  from_words(x_tile.thread_buf_.data, x_tile_words);
  from_words(weight_tile.thread_buf_.data, weight_tile_words);
  // linear_gelu.ckd:12: out = gelu(acc + bias[j:j + BN][None, :])
  static_distributed_tensor<float, BiasTileDistribution> bias_tile;
  const auto bias_columns = Interval(j, 96).below(N);
  const Rows<float> bias_rows(true, Interval(0, 1), bias_columns.count);
  const auto bias_view = dense_rows<4>(bias, u64(0) * 4, bias_rows, bias_columns);
  const auto bias_window = make_tile_window(bias_view, BiasVector::get_lengths(), {0, wave % 2 * 16}, BiasVector{});
  static_for<0, 24, 4>{}([&](int r) {
    auto window = bias_window;
    move_tile_window(window, {0, r / 4 % 2 * 8 + r / 8 * 32});
    set_part(bias_tile, load_tile(window), r);
  });
  vectors_in_order();
  static_distributed_tensor<float, AccDistribution> x_1;
  static_for<0, 48, 1>{}([&](int r) { x_1.thread_buf_[r] = acc.thread_buf_[r] + bias_tile.thread_buf_[r % 24]; });
  // linear_gelu.ckd:3: return 0.5 * x * (1.0 + erf(x * 0.7071068))
  auto out = tile_elementwise_in([&](float x_1) {
    return times(times(0.5f, x_1), 1.0f + error_function(times(x_1, 0.7071068f)));
  }, x_1);
  // linear_gelu.ckd:15: y[i:i + BM, j:j + BN] = T(out)
  static_distributed_tensor<bf16, AccDistribution> out_bf16;
  static_for<0, 48, 2>{}([&](int r) { set_pair(out_bf16, r, pair_to_bf16(pair_at(out, r))); });
  sync_shared();
  static_for<0, 48, 4>{}([&](int r) { store_vector<4, 1>(scratch_write(0, r), &out_bf16.thread_buf_[r]); });
  sync_shared();
  static_distributed_tensor<bf16, ScratchPartDistribution> scratch_part;
  static_for<0, 48, 4>{}([&](int r) { load_vector<4, 1>(&scratch_part.thread_buf_[r], scratch_read(0, r)); });
  const auto y_columns = Interval(j, 96).below(N);
  const Rows<bf16> y_rows(true, Interval(i, 64).below(M), y_stride0);
  const auto y_view = dense_rows<8>(y, u64(u32(i) * y_stride0) * 2, y_rows, y_columns);
  const auto y_window = make_tile_window(y_view, YVector::get_lengths(), {wave * 8, 0}, YVector{});
  static_for<0, 48, 8>{}([&](int r) {
    auto window = y_window;
    move_tile_window(window,
        {r / 24 * 32, step_or_leave<2>(r / 8 % 3 * 32, y_columns.holds(lane % 4 * 8 + r / 8 % 3 * 32))});
    store_tile(window, part_of<static_distributed_tensor<bf16, YVector>>(scratch_part, r));
  });
}

