extern "C" __global__ void __launch_bounds__(256) __attribute__((amdgpu_waves_per_eu(2, 2))) ckd_attention(
    const f16* __restrict__ q,
    const f16* __restrict__ k,
    const f16* __restrict__ v,
    f16* o,
    i64 k_stride0,
    i64 k_stride1,
    i64 k_stride2,
    i64 o_stride0,
    i64 o_stride1,
    i64 o_stride2,
    i64 q_stride0,
    i64 q_stride1,
    i64 q_stride2,
    i64 v_stride0,
    i64 v_stride1,
    i64 v_stride2,
    int Sq,
    int H,
    int B,
    float scale,
    int Hk,
    int Sk) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 3;
  prefetch_arguments<argument_bytes>();
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 51200 bytes
  const auto kt_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto vt_buffer = [] { return reinterpret_cast<f16*>(shared + 34816); };
  const auto scratch_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto kt_copy = [&](int stage, int start, int r) {
    return kt_buffer() + stage * 8704 + wave * 136 + start + r / 2 * 544;
  };
  const auto kt_read = [&](int stage, int start, int r) {
    return kt_buffer() + stage * 8704 + lane % 32 * 136 + lane / 32 * 8 + start + r / 8 % 4 * 16 + r / 32 * 4352;
  };
  const auto vt_swizzled = [&](int x) { return swizzled<0x30, 5>(swizzled<0x18, 3>(x)); };
  const auto vt_write = [&](int start, int r) {
    return swizzled_sum<0x38>(vt_buffer(), vt_swizzled(wave % 2 * 32 + wave / 2 * 4096 + lane % 4 * 512
        + lane / 4 % 2 * 8 + lane / 8 % 2 * 4 + lane / 16 % 2 * 2048 + lane / 32 * 16),
        vt_swizzled(start + r % 8 * 64));
  };
  const auto vt_read = [&](int start, int r) {
    return swizzled_sum<0x38>(vt_buffer(), vt_swizzled(lane % 32 * 64 + lane / 32 * 8),
        vt_swizzled(start + r / 8 % 2 * 16 + r / 16 * 2048));
  };
  const auto scratch_swizzled = [&](int x) { return swizzled<0x38, 5>(x); };
  const auto scratch_write = [&](int start, int r) {
    return swizzled_sum<0x38>(scratch_buffer(), scratch_swizzled(wave * 4096 + lane % 32 * 128 + lane / 32 * 4),
        scratch_swizzled(start + r / 4 * 8));
  };
  const auto scratch_read = [&](int start, int r) {
    return swizzled_sum<0x38>(scratch_buffer(), scratch_swizzled(wave * 512 + lane * 8),
        scratch_swizzled(start + r / 8 * 2048));
  };
  // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
  __builtin_assume(Sq >= 0);
  const int ratio = (Sq + 127) >> 7;
  __builtin_assume(H >= 0);
  __builtin_assume(B >= 0);
  const int linear_id = blockIdx.x;
  const int ratio_1 = (ratio * (H * B)) >> 3;
  const int t = larger<int>(ratio, 1);
  const int ratio_2 = linear_id >> 3;
  const int ratio_3 = uniform<int>(__builtin_expect(are_small(ratio_2, t), true) ? small_quotient(ratio_2, t)
      : floor_div_by_size<int, u32>(ratio_2, t));
  const int t_1 = remainder_of(ratio_2, t, ratio_3);
  const int ratio_4 = uniform<int>(__builtin_expect(are_small(ratio_1, t), true) ? small_quotient(ratio_1, t)
      : int(quotient<u32>(ratio_1, t)));
  const int chosen = (ratio_3 < ratio_4) ? ((((ratio_3 * 8) + (linear_id & 7)) * t) + ((t - 1) - t_1)) : linear_id;
  __builtin_assume(Hk >= 0);
  __builtin_assume(Sk >= 0);
  // attention.ckd:11: grid i in range(0, Sq, BM), h in range(H), b in range(B)
  const int ratio_5 = uniform<int>(__builtin_expect(are_small(chosen, ratio), true) ? small_quotient(chosen, ratio)
      : u32(chosen) / u32(ratio));
  const int t_2 = remainder_of(chosen, ratio, ratio_5);
  __builtin_assume(t_2 >= 0);
  const int i = t_2 * 128;
  const int b = uniform<int>(__builtin_expect(are_small(ratio_5, H), true) ? small_quotient(ratio_5, H)
      : u32(ratio_5) / u32(H));
  const int h = remainder_of(ratio_5, H, b);
  __builtin_assume(h >= 0);
  __builtin_assume(b >= 0);
  // attention.ckd:13: g = h // (H // Hk)
  const int ratio_6 = uniform<int>(__builtin_expect(are_small(H, Hk), true) ? small_quotient(H, Hk)
      : int(quotient<u32>(H, Hk)));
  const int g = uniform<int>(__builtin_expect(are_small(h, ratio_6), true) ? small_quotient(h, ratio_6)
      : int(quotient<u32>(h, ratio_6)));
  // attention.ckd:15: qt = q[b, h, i:i + BM, :]
  static_distributed_tensor<f16, QtDistribution> qt;
  const Rows<f16> q_rows(true, Interval(i, 128).below(Sq), q_stride2);
  const auto q_view = dense_rows<8>(q, u64(u32(b) * q_stride0 + u32(h) * q_stride1 + u32(i) * q_stride2) * 2, q_rows,
      Interval(0, 128));
  const auto q_window = make_tile_window(q_view, QVector::get_lengths(), {wave * 32, 0}, QVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = q_window;
    move_tile_window(window, {0, r / 8 * 16});
    set_part(qt, load_tile(window), r);
  });
  // attention.ckd:19: end = minimum(Sk, i + BM) if CAUSAL else Sk
  const int end = smaller<int>(Sk, i + 128);
  // attention.ckd:20: for j in range(0, end, BN):
  const int iterations = (end + 63) >> 6;
  // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
  const bool t_3 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
  const int chosen_1 = uniform(t_3 ? (smaller<int>(Sk, i) + int(i < Sk)) : (-2147483647 - 1));
  // attention.ckd:21: kt = k[b, g, j:j + BN, :]
  const int t_4 = smaller<int>(Sk, iterations * 64);
  const Rows<f16> k_rows(g < Hk, Interval(0, 64).below(t_4), k_stride2);
  const auto k_view = dense_rows<2>(k, u64(u32(b) * k_stride0 + u32(g) * k_stride1) * 2, k_rows, Interval(0, 128));
  const auto k_window = make_tile_window(k_view, KVector::get_lengths(), {wave, 0}, KVector{});
  static_for<0, 32, 2>{}([&](int r) {
    auto window = k_window;
    move_tile_window(window, {r / 2 * 4, 0});
    async_load_tile(lds_window(kt_copy(0, 0, r)), window);
  });
  // attention.ckd:20: for j in range(0, end, BN):
  static_distributed_tensor<float, PeakDistribution> peak;
  set_tile(peak, -infinity());
  static_distributed_tensor<float, PeakDistribution> total;
  clear_tile(total);
  static_distributed_tensor<float, AccDistribution> acc;
  clear_tile(acc);
  opaque_tile(acc);
  #pragma unroll 1
  for (int j_iteration = 0; j_iteration < iterations; ++j_iteration) {
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const int kt_stage = j_iteration & 1;
    // attention.ckd:20: for j in range(0, end, BN):
    const int j = j_iteration * 64;
    const int t_5 = j_iteration + 1;
    const int j_1 = t_5 * 64;
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const int kt_stage_1 = t_5 & 1;
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    const float chosen_2 = t_3 ? scale : 1.0f;
    const bool t_6 = (j + 63) < chosen_1;
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    static_distributed_tensor<f16, VtDistribution> vt;
    const Rows<f16> v_rows(g < Hk, Interval(j, 64).below(Sk), v_stride2);
    const auto v_view = dense_rows<8>(v,
        u64(u32(b) * v_stride0 + u32(g) * v_stride1 + (i64(j_iteration) * 64) * v_stride2) * 2, v_rows,
        Interval(0, 128));
    const auto v_window = make_tile_window(v_view, VVector::get_lengths(), {wave % 2 * 32, wave / 2 * 64}, VVector{});
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const Rows<f16> k_rows_1(g < Hk, Interval(j_1, 64).below(t_4), k_stride2);
    const auto k_view_1 = dense_rows<2>(k,
        u64(u32(b) * k_stride0 + u32(g) * k_stride1 + (i64(j_iteration) * 64 + 64) * k_stride2) * 2, k_rows_1,
        Interval(0, 128));
    const auto k_window_1 = make_tile_window(k_view_1, KVector::get_lengths(), {wave, 0}, KVector{});
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    static_distributed_tensor<f16, KtPartDistribution> kt_part;
    static_distributed_tensor<float, UnscaledSDistribution> unscaled_s;
    static_distributed_tensor<f16, KtPartDistribution> kt_part_1;
    interleave(
      // attention.ckd:21: kt = k[b, g, j:j + BN, :]
      spread<0>([&](int) { s_waitcnt<0>();  /* kt_buffer */ }),
      // attention.ckd:22: vt = v[b, g, j:j + BN, :]
      spread<0, 8, 4>([&](int n) {
        const int r = n * 8;
        auto window = v_window;
        move_tile_window(window, {r / 8, 0});
        set_part(vt, load_tile(window), r);
      }),
      // attention.ckd:21: kt = k[b, g, j:j + BN, :]
      spread<8, 8, 16>([&](int n) {
        const int r = n * 2;
        auto window = k_window_1;
        move_tile_window(window, {r / 2 * 4, 0});
        async_load_tile(lds_window(kt_copy(kt_stage_1, 0, r)), window);
      }),
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      spread<1>([&](int) { sync_shared(); }),
      spread<2, 14, 8>([&](int n) {
        const int r = n % 2 * 32 + n / 2 * 8;
        load_vector<8, 1>(&kt_part.thread_buf_[r], kt_read(kt_stage, 0, r));
      }),
      spread<7, 1, 32>([&](int r) { unscaled_s.thread_buf_[r] = zero_in_lanes(); }),
      spread<7, 16, 16>([&](int n) {
        const int ik = n / 2, im = n % 2;
        auto sums = part_of<WarpGemm::CWarpTensor>(unscaled_s, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part, im * 32 + ik * 4),
            part_of<WarpGemm::BWarpTensor>(qt, ik * 4));
        set_part(unscaled_s, sums, im * 16);
      }),
      spread<18, 14, 8>([&](int n) {
        const int r = n % 2 * 32 + n / 2 * 8;
        load_vector<8, 1>(&kt_part_1.thread_buf_[r], kt_read(kt_stage, 64, r));
      }),
      spread<23, 16, 16>([&](int n) {
        const int ik = n / 2, im = n % 2;
        auto sums = part_of<WarpGemm::CWarpTensor>(unscaled_s, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part_1, im * 32 + ik * 4),
            part_of<WarpGemm::BWarpTensor>(qt, 32 + ik * 4));
        set_part(unscaled_s, sums, im * 16);
      }));
    if (__builtin_expect(!t_6, false)) {
      if (__builtin_expect(!t_3, false)) {
        tile_elementwise_inout([&](float& unscaled_s) { unscaled_s = times(unscaled_s, scale); }, unscaled_s);
      }
      // attention.ckd:24: seen = cols[None, :] < Sk
      static_distributed_tensor<bool, ColsDistribution> t_7;
      static_for<0, 32, 1>{}([&](int r) {
        t_7.thread_buf_[r] = at_most(r % 4 + r / 4 * 8, room(u32(Sk), u32(j_iteration) * 64 + lane / 32 * 4, 1));
      });
      // attention.ckd:26: seen = seen & (cols[None, :] <= rows[:, None])
      static_distributed_tensor<bool, UnscaledSDistribution> seen;
      static_for<0, 32, 1>{}([&](int r) {
        seen.thread_buf_[r] = bool(t_7.thread_buf_[r]
            & at_most(r % 4 + r / 4 * 8, room(u32(t_2) * 128 + wave * 32 + lane % 32, u32(j_iteration) * 64
            + lane / 32 * 4, 0)));
      });
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      tile_elementwise_inout([&](float& unscaled_s, bool seen) {
        unscaled_s = seen ? unscaled_s : (-infinity());
      }, unscaled_s, seen);
    }
    // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
    static_distributed_tensor<float, PeakDistribution> maximum;
    set_tile(maximum, neutral());
    static_for<0, 32, 1>{}([&](int r) {
      maximum.thread_buf_[0] = fmaxf(maximum.thread_buf_[0], unscaled_s.thread_buf_[r]);
    });
    tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<32>(maximum)); }, maximum);
    auto next_peak = tile_elementwise_in([&](float peak, float maximum) {
      return fmaxf(peak, times(maximum, chosen_2));
    }, peak, maximum);
    // attention.ckd:2: return where(x == -inf, 0.0, x)
    auto chosen_3 = tile_elementwise_in([&](float next_peak) {
      return (next_peak != (-infinity())) ? next_peak : 0.0f;
    }, next_peak);
    // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
    static_distributed_tensor<bool, PeakDistribution> large;
    tile_elementwise_inout([&](bool& large, float chosen_3) { large = !(fabsf(chosen_3) <= 64.0f); }, large, chosen_3);
    auto start = tile_elementwise_in([&](float chosen_3) { return times(chosen_3, -1.442695f); }, chosen_3);
    const bool in_any_lane = any_lane(any_of(large.thread_buf_));
    if (__builtin_expect(in_any_lane, false)) {
      const float t_8 = 1.0f / chosen_2;
      tile_elementwise_inout([&](float& unscaled_s) {
        unscaled_s = large.thread_buf_[0] ? times(times(unscaled_s, chosen_2) - chosen_3.thread_buf_[0], t_8)
            : unscaled_s;
      }, unscaled_s);
      tile_elementwise_inout([&](float& start, bool large) { start = large ? 0.0f : start; }, start, large);
    }
    const float t_9 = times(chosen_2, 1.442695f);
    auto p = tile_elementwise_in([&](float unscaled_s) {
      return power_of_2(fmaf(unscaled_s, t_9, start.thread_buf_[0]));
    }, unscaled_s);
    // attention.ckd:30: decay = exp(peak - finite(next_peak))
    auto decay = tile_elementwise_in([&](float peak, float chosen_3) {
      return power_of_2((peak - chosen_3) * 1.442695f);
    }, peak, chosen_3);
    // attention.ckd:31: total = total * decay + sum(p, 1)
    Pair halves[1];
    halves[0] = -0.0f;
    static_for<0, 32, 2>{}([&](int r) { add_pair(halves[0], pair_at(p, r)); });
    static_distributed_tensor<float, PeakDistribution> add;
    set_tile(add, add_of(halves[0]));
    tile_elementwise_inout([&](float& total, float decay, float add) {
      total = fmaf(total, decay, add);
    }, total, decay, add);
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    static_distributed_tensor<bool, PeakDistribution> changes;
    tile_elementwise_inout([&](bool& changes, float decay) { changes = decay != 1.0f; }, changes, decay);
    const bool in_any_lane_1 = any_lane(any_of(changes.thread_buf_));
    if (in_any_lane_1) {
      tile_elementwise_inout([&](float& acc) { acc = times(acc, decay.thread_buf_[0]); }, acc);
    }
    static_distributed_tensor<f16, UnscaledSDistribution> p_f16;
    static_distributed_tensor<f16, VtPartDistribution> vt_part;
    static_distributed_tensor<f16, VtPartDistribution> vt_part_1;
    interleave(
      spread<0, 32, 16>([&](int n) {
        const int r = n * 2;
        set_pair(p_f16, r, pair_to_f16<false>(pair_at(p, r)));
      }),
      // attention.ckd:22: vt = v[b, g, j:j + BN, :]
      spread<0, 4, 8>([&](int n) {
        const int im = n;
        const int r = sequence<0, 4, 1, 5, 2, 6, 3, 7>::at(im);
        store_vector<4, 8>(vt_write(0, r), &vt.thread_buf_[r]);
      }),
      // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
      spread<7>([&](int) { sync_shared(); }),
      spread<8, 12, 8>([&](int n) {
        const int r = n % 4 * 16 + n / 4 * 8;
        load_vector<8, 1>(&vt_part.thread_buf_[r], vt_read(0, r));
      }),
      spread<14, 16, 16>([&](int n) {
        const int ik = n / 4, im = n % 4;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(vt_part, im * 16 + ik * 4),
            part_of<WarpGemm::BWarpTensor>(p_f16, ik * 4));
        set_part(acc, sums, im * 16);
      }),
      spread<24, 12, 8>([&](int n) {
        const int r = n % 4 * 16 + n / 4 * 8;
        load_vector<8, 1>(&vt_part_1.thread_buf_[r], vt_read(32, r));
      }),
      spread<30, 16, 16>([&](int n) {
        const int ik = n / 4, im = n % 4;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(vt_part_1, im * 16 + ik * 4),
            part_of<WarpGemm::BWarpTensor>(p_f16, 16 + ik * 4));
        set_part(acc, sums, im * 16);
      }));
    // attention.ckd:20: for j in range(0, end, BN):
    peak = next_peak;
  }
  // attention.ckd:21: kt = k[b, g, j:j + BN, :]
  s_waitcnt<0>();  /* kt_buffer */
  // attention.ckd:20: for j in range(0, end, BN):
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<32>(total)); }, total);
  // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
  auto chosen_4 = tile_elementwise_in([&](float total) { return (total != 0.0f) ? total : 1.0f; }, total);
  divide_all(acc.thread_buf_, chosen_4.thread_buf_, [](int r) { return 0; });
  static_distributed_tensor<f16, AccDistribution> quotients_f16;
  static_for<0, 64, 2>{}([&](int r) { set_pair(quotients_f16, r, pair_to_f16(pair_at(acc, r))); });
  sync_shared();
  static_for<0, 16, 1>{}([&](int im) {
    const int r = sequence<0, 32, 4, 36, 8, 40, 12, 44, 16, 48, 20, 52, 24, 56, 28, 60>::at(im);
    store_vector<4, 1>(scratch_write(0, r), &quotients_f16.thread_buf_[r]);
  });
  sync_shared();
  static_distributed_tensor<f16, ScratchPartDistribution> scratch_part;
  static_for<0, 64, 8>{}([&](int r) { load_vector<8, 1>(&scratch_part.thread_buf_[r], scratch_read(0, r)); });
  const Rows<f16> o_rows(true, Interval(i, 128).below(Sq), o_stride2);
  const auto o_view = dense_rows<8>(o, u64(u32(b) * o_stride0 + u32(h) * o_stride1 + u32(i) * o_stride2) * 2, o_rows,
      Interval(0, 128));
  const auto o_window = make_tile_window(o_view, OVector::get_lengths(), {wave * 4, 0}, OVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = o_window;
    move_tile_window(window, {r / 8 * 16, 0});
    store_tile(window, part_of<static_distributed_tensor<f16, OVector>>(scratch_part, r));
  });
}

