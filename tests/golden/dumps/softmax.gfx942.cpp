extern "C" __global__ void __launch_bounds__(64) __attribute__((amdgpu_waves_per_eu(2, 8))) ckd_softmax(
    const float* __restrict__ x,
    float* y,
    i64 x_stride0,
    i64 y_stride0,
    int M,
    int N) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 0;
  prefetch_arguments<argument_bytes>();
  // softmax.ckd:2: kernel softmax[T = f32, tune BM = 4, tune BN = 200](x: T[M, N]) -> (y: T[M, N]):
  __builtin_assume(M >= 0);
  __builtin_assume(N >= 0);
  // softmax.ckd:3: grid i in range(0, M, BM)
  const int ratio = (M + 3) >> 2;
  const int linear_id = blockIdx.x;
  __builtin_assume(linear_id >= 0);
  const int i = linear_id * 4;
  // softmax.ckd:5: for j in range(0, N, BN):
  const int iterations = int(quotient<u32>(N + 199, 200));
  const bool t = 0 < iterations;
  static_distributed_tensor<float, PeakDistribution> total;
  static_distributed_tensor<float, PeakDistribution> peak;
  if (t) {
    // softmax.ckd:6: s = f32(load(x[i:i + BM, j:j + BN], fill=-inf))
    static_distributed_tensor<float, SDistribution> s;
    #pragma unroll
    for (int r = 0; r < 16; r += 4) {
      load_global<4, 1>(&s.thread_buf_[r], x, (i + lane / 16) * x_stride0 + lane % 16 * 4 + r % 4 + r / 4 * 64,
          (lane % 16 * 4 + r % 4 + r / 4 * 64) < 200 && all_of((i + lane / 16) < M,
          (lane % 16 * 4 + r % 4 + r / 4 * 64) < N), (-infinity()));
    }
    // softmax.ckd:5: for j in range(0, N, BN):
    static_distributed_tensor<float, PeakDistribution> peak_1;
    set_tile(peak_1, -3e+38f);
    static_distributed_tensor<float, PeakDistribution> total_1;
    clear_tile(total_1);
    for (int j_iteration = 1; j_iteration < iterations; ++j_iteration) {
      const int j = j_iteration * 200;
      // softmax.ckd:6: s = f32(load(x[i:i + BM, j:j + BN], fill=-inf))
      static_distributed_tensor<float, SDistribution> s_1;
      #pragma unroll
      for (int r = 0; r < 16; r += 4) {
        load_global<4, 1>(&s_1.thread_buf_[r], x, (i + lane / 16) * x_stride0 + j + lane % 16 * 4 + r % 4 + r / 4 * 64,
            (lane % 16 * 4 + r % 4 + r / 4 * 64) < 200 && all_of((i + lane / 16) < M,
            (j + lane % 16 * 4 + r % 4 + r / 4 * 64) < N), (-infinity()));
      }
      vectors_in_order();
      // softmax.ckd:7: next_peak = maximum(peak, max(s, 1))
      static_distributed_tensor<bool, TDistribution> t_1;
      static_for<0, 16, 1>{}([&](int r) {
        t_1.thread_buf_[r] = at_most((r % 4 + r / 4 * 64) & -4, room(200, lane % 16 * 4, 1));
      });
      static_distributed_tensor<float, SDistribution> chosen;
      tile_elementwise_inout([&](float& chosen, bool t_1, float s) { chosen = t_1 ? s : neutral(); }, chosen, t_1, s);
      static_distributed_tensor<float, PeakDistribution> maximum;
      set_tile(maximum, neutral());
      static_for<0, 16, 1>{}([&](int r) {
        maximum.thread_buf_[0] = fmaxf(maximum.thread_buf_[0], chosen.thread_buf_[r]);
      });
      tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<1>(maximum)); }, maximum);
      tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<2>(maximum)); }, maximum);
      tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<4>(maximum)); }, maximum);
      tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<8>(maximum)); }, maximum);
      auto next_peak = tile_elementwise_in([&](float peak_1, float maximum) {
        return fmaxf(peak_1, maximum);
      }, peak_1, maximum);
      // softmax.ckd:8: total = total * exp(peak - next_peak) + sum(exp(s - next_peak[:, None]), 1)
      auto t_2 = tile_elementwise_in([&](float s) {
        return power_of_2((s - next_peak.thread_buf_[0]) * 1.442695f);
      }, s);
      static_distributed_tensor<float, SDistribution> chosen_1;
      tile_elementwise_inout([&](float& chosen_1, bool t_1, float t_2) {
        chosen_1 = t_1 ? t_2 : (-0.0f);
      }, chosen_1, t_1, t_2);
      Pair halves[1];
      halves[0] = -0.0f;
      static_for<0, 16, 2>{}([&](int r) { add_pair(halves[0], pair_at(chosen_1, r)); });
      static_distributed_tensor<float, PeakDistribution> add;
      set_tile(add, add_of(halves[0]));
      tile_elementwise_inout([&](float& total_1, float peak_1, float next_peak, float add) {
        total_1 = fmaf(total_1, power_of_2((peak_1 - next_peak) * 1.442695f), add);
      }, total_1, peak_1, next_peak, add);
      // softmax.ckd:6: s = f32(load(x[i:i + BM, j:j + BN], fill=-inf))
      vectors_in_order();
      // softmax.ckd:5: for j in range(0, N, BN):
      s = s_1;
      peak_1 = next_peak;
    }
    // softmax.ckd:7: next_peak = maximum(peak, max(s, 1))
    static_distributed_tensor<bool, TDistribution> t_3;
    static_for<0, 16, 1>{}([&](int r) {
      t_3.thread_buf_[r] = at_most((r % 4 + r / 4 * 64) & -4, room(200, lane % 16 * 4, 1));
    });
    static_distributed_tensor<float, SDistribution> chosen_2;
    tile_elementwise_inout([&](float& chosen_2, bool t_3, float s) {
      chosen_2 = t_3 ? s : neutral();
    }, chosen_2, t_3, s);
    static_distributed_tensor<float, PeakDistribution> maximum_1;
    set_tile(maximum_1, neutral());
    static_for<0, 16, 1>{}([&](int r) {
      maximum_1.thread_buf_[0] = fmaxf(maximum_1.thread_buf_[0], chosen_2.thread_buf_[r]);
    });
    tile_elementwise_inout([&](float& maximum_1) { maximum_1 = maximum_of(with_other_lane<1>(maximum_1)); }, maximum_1);
    tile_elementwise_inout([&](float& maximum_1) { maximum_1 = maximum_of(with_other_lane<2>(maximum_1)); }, maximum_1);
    tile_elementwise_inout([&](float& maximum_1) { maximum_1 = maximum_of(with_other_lane<4>(maximum_1)); }, maximum_1);
    tile_elementwise_inout([&](float& maximum_1) { maximum_1 = maximum_of(with_other_lane<8>(maximum_1)); }, maximum_1);
    tile_elementwise_inout([&](float& peak, float peak_1, float maximum_1) {
      peak = fmaxf(peak_1, maximum_1);
    }, peak, peak_1, maximum_1);
    // softmax.ckd:8: total = total * exp(peak - next_peak) + sum(exp(s - next_peak[:, None]), 1)
    auto t_4 = tile_elementwise_in([&](float s) { return power_of_2((s - peak.thread_buf_[0]) * 1.442695f); }, s);
    static_distributed_tensor<float, SDistribution> chosen_3;
    tile_elementwise_inout([&](float& chosen_3, bool t_3, float t_4) {
      chosen_3 = t_3 ? t_4 : (-0.0f);
    }, chosen_3, t_3, t_4);
    Pair halves_1[1];
    halves_1[0] = -0.0f;
    static_for<0, 16, 2>{}([&](int r) { add_pair(halves_1[0], pair_at(chosen_3, r)); });
    static_distributed_tensor<float, PeakDistribution> add_1;
    set_tile(add_1, add_of(halves_1[0]));
    tile_elementwise_inout([&](float& total, float total_1, float peak_1, float peak, float add_1) {
      total = fmaf(total_1, power_of_2((peak_1 - peak) * 1.442695f), add_1);
    }, total, total_1, peak_1, peak, add_1);
  } else {
    clear_tile(total);
    set_tile(peak, -3e+38f);
  }
  // softmax.ckd:5: for j in range(0, N, BN):
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<1>(total)); }, total);
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<2>(total)); }, total);
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<4>(total)); }, total);
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<8>(total)); }, total);
  // softmax.ckd:10: for j in range(0, N, BN):
  if (t) {
    // softmax.ckd:11: y[i:i + BM, j:j + BN] = T(exp(f32(x[i:i + BM, j:j + BN]) - peak[:, None]) / total[:, None])
    static_distributed_tensor<float, SDistribution> x_tile;
    const auto x_columns = Interval(0, 200).below(N);
    const Rows<float> x_rows(true, Interval(i, 4).below(M), x_stride0);
    const auto x_view = dense_rows<4>(x, u64(u32(i) * x_stride0) * 4, x_rows, x_columns);
    const auto x_window = make_tile_window(x_view, XVector::get_lengths(), {0, 0}, XVector{});
    static_for<0, 16, 4>{}([&](int r) {
      auto window = x_window;
      move_tile_window(window, {0, step_or_leave<4>(r / 4 * 64, x_columns.holds(lane % 16 * 4 + r / 4 * 64))});
      set_part(x_tile, load_tile(window), r);
    });
    // softmax.ckd:10: for j in range(0, N, BN):
    const Rows<float> x_rows_1(true, Interval(i, 4).below(M), x_stride0);
    const Rows<float> y_rows(true, Interval(i, 4).below(M), y_stride0);
    for (int j_iteration_1 = 1; j_iteration_1 < iterations; ++j_iteration_1) {
      const int j_1 = j_iteration_1 * 200;
      // softmax.ckd:11: y[i:i + BM, j:j + BN] = T(exp(f32(x[i:i + BM, j:j + BN]) - peak[:, None]) / total[:, None])
      static_distributed_tensor<float, SDistribution> x_tile_1;
      const auto x_columns_1 = Interval(j_1, 200).below(N);
      const auto x_view_1 = dense_rows<4>(x, u64(u32(i) * x_stride0) * 4, x_rows_1, x_columns_1);
      const auto x_window_1 = make_tile_window(x_view_1, XVector::get_lengths(), {0, 0}, XVector{});
      static_for<0, 16, 4>{}([&](int r) {
        auto window = x_window_1;
        move_tile_window(window, {0, step_or_leave<4>(r / 4 * 64, x_columns_1.holds(lane % 16 * 4 + r / 4 * 64))});
        set_part(x_tile_1, load_tile(window), r);
      });
      vectors_in_order();
      // softmax.ckd:10: for j in range(0, N, BN):
      const int j_2 = (j_iteration_1 + (-1)) * 200;
      // softmax.ckd:11: y[i:i + BM, j:j + BN] = T(exp(f32(x[i:i + BM, j:j + BN]) - peak[:, None]) / total[:, None])
      auto t_5 = tile_elementwise_in([&](float x_tile) {
        return power_of_2((x_tile - peak.thread_buf_[0]) * 1.442695f);
      }, x_tile);
      divide_all(t_5.thread_buf_, total.thread_buf_, [](int r) { return 0; });
      const auto y_columns = Interval(j_2, 200).from(0).below(N);
      const auto y_view = dense_rows<4>(y, u64(u32(i) * y_stride0) * 4, y_rows, y_columns);
      const auto y_window = make_tile_window(y_view, XVector::get_lengths(), {0, 0 - y_columns.skipped}, XVector{});
      static_for<0, 16, 4>{}([&](int r) {
        auto window = y_window;
        move_tile_window(window, {0, step_or_leave<4>(r / 4 * 64, y_columns.holds(lane % 16 * 4 + r / 4 * 64))});
        store_tile(window, part_of<static_distributed_tensor<float, XVector>>(t_5, r));
      });
      vectors_in_order();
      // softmax.ckd:10: for j in range(0, N, BN):
      x_tile = x_tile_1;
    }
    const int j_3 = (iterations + (-1)) * 200;
    // softmax.ckd:11: y[i:i + BM, j:j + BN] = T(exp(f32(x[i:i + BM, j:j + BN]) - peak[:, None]) / total[:, None])
    auto t_6 = tile_elementwise_in([&](float x_tile) {
      return power_of_2((x_tile - peak.thread_buf_[0]) * 1.442695f);
    }, x_tile);
    divide_all(t_6.thread_buf_, total.thread_buf_, [](int r) { return 0; });
    const auto y_columns_1 = Interval(j_3, 200).from(0).below(N);
    const Rows<float> y_rows_1(true, Interval(i, 4).below(M), y_stride0);
    const auto y_view_1 = dense_rows<4>(y, u64(u32(i) * y_stride0) * 4, y_rows_1, y_columns_1);
    const auto y_window_1 = make_tile_window(y_view_1, XVector::get_lengths(), {0, 0 - y_columns_1.skipped}, XVector{});
    static_for<0, 16, 4>{}([&](int r) {
      auto window = y_window_1;
      move_tile_window(window, {0, step_or_leave<4>(r / 4 * 64, y_columns_1.holds(lane % 16 * 4 + r / 4 * 64))});
      store_tile(window, part_of<static_distributed_tensor<float, XVector>>(t_6, r));
    });
  }
}

