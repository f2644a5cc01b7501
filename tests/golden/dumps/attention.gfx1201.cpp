extern "C" __global__ void __launch_bounds__(128) __attribute__((amdgpu_waves_per_eu(3, 7))) ckd_attention(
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
    float scale,
    int B,
    int H,
    int Sq,
    int Hk,
    int Sk) {
  const int lane = threadIdx.x % 32;
  const int wave = wave_number() & 3;
  prefetch_arguments<argument_bytes>();
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 17408 bytes
  const auto kt_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto vt_buffer = [] { return reinterpret_cast<f16*>(shared + 9216); };
  const auto kt_write = [&](int start, int r) {
    return kt_buffer() + wave * 288 + lane % 8 * 8 + lane / 8 * 72 + start + r / 8 * 1152;
  };
  const auto kt_read = [&](int start, int r) {
    return kt_buffer() + lane % 16 * 72 + lane / 16 * 8 + start + r / 8 % 2 * 16 + r / 16 * 1152;
  };
  const auto vt_swizzled = [&](int x) { return swizzled<0x30, 5>(swizzled<0x38, 3>(x)); };
  const auto vt_write = [&](int start, int r) {
    return swizzled_sum<0x38>(vt_buffer(),
        vt_swizzled(wave * 16 + lane % 4 * 512 + lane / 4 % 4 * 4 + lane / 16 * 2048), vt_swizzled(start + r % 8 * 64));
  };
  const auto vt_read = [&](int start, int r) {
    return swizzled_sum<0x38>(vt_buffer(), vt_swizzled(lane % 16 * 64 + lane / 16 * 8),
        vt_swizzled(start + r / 8 % 2 * 16 + r / 16 * 1024));
  };
  // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
  __builtin_assume(B >= 0);
  __builtin_assume(H >= 0);
  __builtin_assume(Sq >= 0);
  __builtin_assume(Hk >= 0);
  __builtin_assume(Sk >= 0);
  // attention.ckd:11: grid i in range(0, Sq, BM), h in range(H), b in range(B)
  const int ratio = (Sq + 127) >> 7;
  const int linear_id = blockIdx.x;
  const int ratio_1 = uniform<int>(__builtin_expect(are_small(linear_id, ratio), true)
      ? small_quotient(linear_id, ratio) : u32(linear_id) / u32(ratio));
  const int t = remainder_of(linear_id, ratio, ratio_1);
  __builtin_assume(t >= 0);
  const int i = t * 128;
  const int b = uniform<int>(__builtin_expect(are_small(ratio_1, H), true) ? small_quotient(ratio_1, H)
      : u32(ratio_1) / u32(H));
  const int h = remainder_of(ratio_1, H, b);
  __builtin_assume(h >= 0);
  __builtin_assume(b >= 0);
  // attention.ckd:13: g = h // (H // Hk)
  const int ratio_2 = uniform<int>(__builtin_expect(are_small(H, Hk), true) ? small_quotient(H, Hk)
      : int(quotient<u32>(H, Hk)));
  const int g = uniform<int>(__builtin_expect(are_small(h, ratio_2), true) ? small_quotient(h, ratio_2)
      : int(quotient<u32>(h, ratio_2)));
  // attention.ckd:15: qt = q[b, h, i:i + BM, :]
  static_distributed_tensor<f16, AccDistribution> qt;
  const Rows<f16> q_rows(true, Interval(i, 128).below(Sq), q_stride2);
  const auto q_view = dense_rows<8>(q, u64(u32(b) * q_stride0 + u32(h) * q_stride1 + u32(i) * q_stride2) * 2, q_rows,
      Interval(0, 64));
  const auto q_window = make_tile_window(q_view, QVector::get_lengths(), {wave * 16, 0}, QVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = q_window;
    move_tile_window(window, {r / 32 * 64, r / 8 % 4 * 16});
    set_part(qt, load_tile(window), r);
  });
  // attention.ckd:20: for j in range(0, end, BN):
  const int iterations = (Sk + 63) >> 6;
  // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
  const bool t_1 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
  const int chosen = uniform(t_1 ? Sk : (-2147483647 - 1));
  // attention.ckd:21: kt = k[b, g, j:j + BN, :]
  const int t_2 = smaller<int>(Sk, iterations * 64);
  static_distributed_tensor<f16, KtDistribution> kt;
  const Rows<f16> k_rows(g < Hk, Interval(0, 64).below(t_2), k_stride2);
  const auto k_view = dense_rows<8>(k, u64(u32(b) * k_stride0 + u32(g) * k_stride1) * 2, k_rows, Interval(0, 64));
  const auto k_window = make_tile_window(k_view, KVector::get_lengths(), {wave * 4, 0}, KVector{});
  static_for<0, 32, 8>{}([&](int r) {
    auto window = k_window;
    move_tile_window(window, {r / 8 * 16, 0});
    set_part(kt, load_tile(window), r);
  });
  // attention.ckd:20: for j in range(0, end, BN):
  static_distributed_tensor<float, PeakDistribution> peak;
  set_tile(peak, -infinity());
  static_distributed_tensor<float, PeakDistribution> total;
  clear_tile(total);
  static_distributed_tensor<float, AccDistribution> acc;
  clear_tile(acc);
  opaque_tile(acc);
  u32 kt_words[16];
  to_words(kt_words, kt.thread_buf_.data);
  #pragma unroll 1
  for (int j_iteration = 0; j_iteration < iterations; ++j_iteration) {
    from_words(kt.thread_buf_.data, kt_words);
    const int j = j_iteration * 64;
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    static_distributed_tensor<f16, VtDistribution> vt;
    const Rows<f16> v_rows(g < Hk, Interval(j, 64).below(Sk), v_stride2);
    const auto v_view = dense_rows<8>(v,
        u64(u32(b) * v_stride0 + u32(g) * v_stride1 + (i64(j_iteration) * 64) * v_stride2) * 2, v_rows,
        Interval(0, 64));
    const auto v_window = make_tile_window(v_view, VVector::get_lengths(), {wave * 16, 0}, VVector{});
    static_for<0, 32, 8>{}([&](int r) {
      auto window = v_window;
      move_tile_window(window, {r / 8, 0});
      set_part(vt, load_tile(window), r);
    });
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    set_priority<1>();
    static_for<0, 32, 8>{}([&](int r) { store_vector<8, 1>(kt_write(0, r), &kt.thread_buf_[r]); });
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    sync_shared();
    set_priority<0>();
    static_distributed_tensor<f16, KtPartDistribution> kt_part;
    static_for<0, 64, 8>{}([&](int r) { load_vector<8, 1>(&kt_part.thread_buf_[r], kt_read(0, r)); });
    static_distributed_tensor<float, AccDistribution> unscaled_s;
    set_tile(unscaled_s, zero_in_lanes());
    static_for<0, 2, 1>{}([&](int ik) {
      static_for<0, 2, 1>{}([&](int jn) {
        static_for<0, 4, 1>{}([&](int im) {
          auto sums = part_of<WarpGemm::CWarpTensor>(unscaled_s, jn * 32 + im * 8);
          WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part, im * 16 + ik * 8),
              part_of<WarpGemm::BWarpTensor>(qt, (jn * 16 + ik * 8) % 16 + (jn * 16 + ik * 8) / 16 * 32));
          set_part(unscaled_s, sums, jn * 32 + im * 8);
        });
      });
    });
    static_for<0, 64, 8>{}([&](int r) { keep_here(unscaled_s.thread_buf_[r]); });
    static_distributed_tensor<f16, KtPartDistribution> kt_part_1;
    static_for<0, 64, 8>{}([&](int r) { load_vector<8, 1>(&kt_part_1.thread_buf_[r], kt_read(32, r)); });
    static_for<0, 2, 1>{}([&](int ik) {
      static_for<0, 2, 1>{}([&](int jn) {
        static_for<0, 4, 1>{}([&](int im) {
          auto sums = part_of<WarpGemm::CWarpTensor>(unscaled_s, jn * 32 + im * 8);
          WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part_1, im * 16 + ik * 8),
              part_of<WarpGemm::BWarpTensor>(qt, 16 + (jn * 16 + ik * 8) % 16 + (jn * 16 + ik * 8) / 16 * 32));
          set_part(unscaled_s, sums, jn * 32 + im * 8);
        });
      });
    });
    static_for<0, 64, 8>{}([&](int r) { keep_here(unscaled_s.thread_buf_[r]); });
    const float chosen_1 = t_1 ? scale : 1.0f;
    const bool t_3 = (j + 63) < chosen;
    if (__builtin_expect(!t_3, false)) {
      if (__builtin_expect(!t_1, false)) {
        tile_elementwise_inout([&](float& unscaled_s) { unscaled_s = times(unscaled_s, scale); }, unscaled_s);
      }
      // attention.ckd:24: seen = cols[None, :] < Sk
      static_distributed_tensor<bool, ColsDistribution> t_4;
      static_for<0, 32, 1>{}([&](int r) {
        t_4.thread_buf_[r] = at_most(r % 8 + r / 8 * 16, room(u32(Sk), u32(j_iteration) * 64 + lane / 16 * 8, 1));
      });
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      static_for<0, 64, 1>{}([&](int r) {
        unscaled_s.thread_buf_[r] = t_4.thread_buf_[r % 32] ? unscaled_s.thread_buf_[r] : (-infinity());
      });
    }
    // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
    set_priority<1>();
    static_distributed_tensor<float, PeakDistribution> maximum;
    set_tile(maximum, neutral());
    static_for<0, 64, 1>{}([&](int r) {
      maximum.thread_buf_[r / 32] = fmaxf(maximum.thread_buf_[r / 32], unscaled_s.thread_buf_[r]);
    });
    tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<16>(maximum)); }, maximum);
    auto next_peak = tile_elementwise_in([&](float peak, float maximum) {
      return fmaxf(peak, times(maximum, chosen_1));
    }, peak, maximum);
    // attention.ckd:2: return where(x == -inf, 0.0, x)
    auto chosen_2 = tile_elementwise_in([&](float next_peak) {
      return (next_peak != (-infinity())) ? next_peak : 0.0f;
    }, next_peak);
    // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
    static_distributed_tensor<bool, PeakDistribution> large;
    tile_elementwise_inout([&](bool& large, float chosen_2) { large = !(fabsf(chosen_2) <= 64.0f); }, large, chosen_2);
    auto start = tile_elementwise_in([&](float chosen_2) { return times(chosen_2, -1.442695f); }, chosen_2);
    const bool in_any_lane = any_lane(any_of(large.thread_buf_));
    if (__builtin_expect(in_any_lane, false)) {
      const float t_5 = 1.0f / chosen_1;
      static_for<0, 64, 1>{}([&](int r) {
        unscaled_s.thread_buf_[r] = large.thread_buf_[r / 32] ? times(times(unscaled_s.thread_buf_[r], chosen_1)
            - chosen_2.thread_buf_[r / 32], t_5) : unscaled_s.thread_buf_[r];
      });
      tile_elementwise_inout([&](float& start, bool large) { start = large ? 0.0f : start; }, start, large);
    }
    const float t_6 = times(chosen_1, 1.442695f);
    static_distributed_tensor<float, AccDistribution> p;
    static_for<0, 64, 1>{}([&](int r) {
      p.thread_buf_[r] = power_of_2(fmaf(unscaled_s.thread_buf_[r], t_6, start.thread_buf_[r / 32]));
    });
    // attention.ckd:30: decay = exp(peak - finite(next_peak))
    auto decay = tile_elementwise_in([&](float peak, float chosen_2) {
      return power_of_2((peak - chosen_2) * 1.442695f);
    }, peak, chosen_2);
    // attention.ckd:31: total = total * decay + sum(p, 1)
    Pair halves[2];
    static_for<0, 2, 1>{}([&](int r) { halves[r] = -0.0f; });
    static_for<0, 64, 2>{}([&](int r) { add_pair(halves[r / 32], pair_at(p, r)); });
    static_distributed_tensor<float, PeakDistribution> add;
    static_for<0, 2, 1>{}([&](int r) { add.thread_buf_[r] = add_of(halves[r]); });
    static_for<0, 2, 1>{}([&](int r) { keep_here(add.thread_buf_[r]); });
    tile_elementwise_inout([&](float& total, float decay, float add) {
      total = fmaf(total, decay, add);
    }, total, decay, add);
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    static_distributed_tensor<bool, PeakDistribution> changes;
    tile_elementwise_inout([&](bool& changes, float decay) { changes = decay != 1.0f; }, changes, decay);
    const bool in_any_lane_1 = any_lane(any_of(changes.thread_buf_));
    if (in_any_lane_1) {
      static_for<0, 64, 1>{}([&](int r) { acc.thread_buf_[r] = times(acc.thread_buf_[r], decay.thread_buf_[r / 32]); });
    }
    static_distributed_tensor<f16, AccDistribution> p_f16;
    static_for<0, 64, 2>{}([&](int r) { set_pair(p_f16, r, pair_to_f16<false>(pair_at(p, r))); });
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    static_for<0, 8, 1>{}([&](int im) {
      const int r = sequence<0, 1, 2, 3, 4, 5, 6, 7>::at(im);
      store_vector<4, 8>(vt_write(0, r), &vt.thread_buf_[r]);
    });
    // attention.ckd:20: for j in range(0, end, BN):
    const int j_1 = (j_iteration + 1) * 64;
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const Rows<f16> k_rows_1(g < Hk, Interval(j_1, 64).below(t_2), k_stride2);
    const auto k_view_1 = dense_rows<8>(k,
        u64(u32(b) * k_stride0 + u32(g) * k_stride1 + (i64(j_iteration) * 64 + 64) * k_stride2) * 2, k_rows_1,
        Interval(0, 64));
    const auto k_window_1 = make_tile_window(k_view_1, KVector::get_lengths(), {wave * 4, 0}, KVector{});
    static_for<0, 32, 8>{}([&](int r) {
      auto window = k_window_1;
      move_tile_window(window, {r / 8 * 16, 0});
      set_part(kt, load_tile(window), r);
    });
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    sync_shared();
    set_priority<0>();
    static_distributed_tensor<f16, KtPartDistribution> vt_part;
    static_for<0, 64, 8>{}([&](int r) { load_vector<8, 1>(&vt_part.thread_buf_[r], vt_read(0, r)); });
    static_for<0, 2, 1>{}([&](int ik) {
      static_for<0, 2, 1>{}([&](int jn) {
        static_for<0, 4, 1>{}([&](int im) {
          auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 32 + im * 8);
          WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(vt_part, im * 16 + ik * 8),
              part_of<WarpGemm::BWarpTensor>(p_f16, (jn * 16 + ik * 8) % 16 + (jn * 16 + ik * 8) / 16 * 32));
          set_part(acc, sums, jn * 32 + im * 8);
        });
      });
    });
    static_for<0, 64, 8>{}([&](int r) { keep_here(acc.thread_buf_[r]); });
    static_distributed_tensor<f16, KtPartDistribution> vt_part_1;
    static_for<0, 64, 8>{}([&](int r) { load_vector<8, 1>(&vt_part_1.thread_buf_[r], vt_read(32, r)); });
    static_for<0, 2, 1>{}([&](int ik) {
      static_for<0, 2, 1>{}([&](int jn) {
        static_for<0, 4, 1>{}([&](int im) {
          auto sums = part_of<WarpGemm::CWarpTensor>(acc, jn * 32 + im * 8);
          WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(vt_part_1, im * 16 + ik * 8),
              part_of<WarpGemm::BWarpTensor>(p_f16, 16 + (jn * 16 + ik * 8) % 16 + (jn * 16 + ik * 8) / 16 * 32));
          set_part(acc, sums, jn * 32 + im * 8);
        });
      });
    });
    static_for<0, 64, 8>{}([&](int r) { keep_here(acc.thread_buf_[r]); });
    // attention.ckd:20: for j in range(0, end, BN):
    peak = next_peak;
    to_words(kt_words, kt.thread_buf_.data);
  }
  from_words(kt.thread_buf_.data, kt_words);
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<16>(total)); }, total);
  // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
  auto chosen_3 = tile_elementwise_in([&](float total) { return (total != 0.0f) ? total : 1.0f; }, total);
  divide_all(acc.thread_buf_, chosen_3.thread_buf_, [](int r) { return r / 32; });
  static_distributed_tensor<f16, AccDistribution> quotients_f16;
  static_for<0, 64, 2>{}([&](int r) { set_pair(quotients_f16, r, pair_to_f16(pair_at(acc, r))); });
  const Rows<f16> o_rows(true, Interval(i, 128).below(Sq), o_stride2);
  const auto o_view = dense_rows<8>(o, u64(u32(b) * o_stride0 + u32(h) * o_stride1 + u32(i) * o_stride2) * 2, o_rows,
      Interval(0, 64));
  const auto o_window = make_tile_window(o_view, QVector::get_lengths(), {wave * 16, 0}, QVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = o_window;
    move_tile_window(window, {r / 32 * 64, r / 8 % 4 * 16});
    store_tile(window, part_of<static_distributed_tensor<f16, QVector>>(quotients_f16, r));
  });
}

