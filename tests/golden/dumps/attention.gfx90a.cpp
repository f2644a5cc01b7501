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
    float scale,
    int B,
    int H,
    int Sq,
    int Hk,
    int Sk) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 3;
  prefetch_arguments<argument_bytes>();
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 32768 bytes
  const auto kt_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto vt_buffer = [] { return reinterpret_cast<f16*>(shared + 16384); };
  const auto kt_swizzled = [&](int x) { return swizzled<0x20, 6>(swizzled<0x18, 4>(x)); };
  const auto kt_write = [&](int start, int r) {
    return swizzled_sum<0x38>(kt_buffer(), kt_swizzled(wave * 1024 + lane % 8 * 8 + lane / 8 * 128),
        kt_swizzled(start + r / 8 % 2 * 64 + r / 16 * 4096));
  };
  const auto kt_read = [&](int start, int r) {
    return swizzled_sum<0x38>(kt_buffer(), kt_swizzled(lane % 32 * 128 + lane / 32 * 8),
        kt_swizzled(start + r / 8 % 4 * 16 + r / 32 * 4096));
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
  // attention.ckd:20: for j in range(0, end, BN):
  const int iterations = (Sk + 63) >> 6;
  // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
  const bool t_1 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
  const int chosen = uniform(t_1 ? Sk : (-2147483647 - 1));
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
    const int j = j_iteration * 64;
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    const bool t_2 = (j + 63) < chosen;
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    static_distributed_tensor<f16, KtDistribution> kt;
    const Rows<f16> k_rows(g < Hk, Interval(j, 64).below(Sk), k_stride2);
    const auto k_view = dense_rows<8>(k,
        u64(u32(b) * k_stride0 + u32(g) * k_stride1 + (i64(j_iteration) * 64) * k_stride2) * 2, k_rows,
        Interval(0, 128));
    const auto k_window = make_tile_window(k_view, KVector::get_lengths(), {wave * 8, 0}, KVector{});
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    static_distributed_tensor<f16, VtDistribution> vt;
    const Rows<f16> v_rows(g < Hk, Interval(j, 64).below(Sk), v_stride2);
    const auto v_view = dense_rows<8>(v,
        u64(u32(b) * v_stride0 + u32(g) * v_stride1 + (i64(j_iteration) * 64) * v_stride2) * 2, v_rows,
        Interval(0, 128));
    const auto v_window = make_tile_window(v_view, VVector::get_lengths(), {wave % 2 * 32, wave / 2 * 64}, VVector{});
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    static_distributed_tensor<f16, KtPartDistribution> kt_part;
    static_distributed_tensor<float, UnscaledSDistribution> unscaled_s;
    static_distributed_tensor<f16, KtPartDistribution> kt_part_1;
    interleave(
      // attention.ckd:21: kt = k[b, g, j:j + BN, :]
      spread<0, 8, 4>([&](int n) {
        const int r = n * 8;
        auto window = k_window;
        move_tile_window(window, {r / 16 * 32, r / 8 % 2 * 64});
        set_part(kt, load_tile(window), r);
      }),
      // attention.ckd:22: vt = v[b, g, j:j + BN, :]
      spread<8, 8, 4>([&](int n) {
        const int r = n * 8;
        auto window = v_window;
        move_tile_window(window, {r / 8, 0});
        set_part(vt, load_tile(window), r);
      }),
      // attention.ckd:21: kt = k[b, g, j:j + BN, :]
      spread<26, 4, 4>([&](int n) {
        const int r = n * 8;
        store_vector<8, 1>(kt_write(0, r), &kt.thread_buf_[r]);
      }),
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      spread<33>([&](int) { sync_shared(); }),
      spread<34, 14, 8>([&](int n) {
        const int r = n % 2 * 32 + n / 2 * 8;
        load_vector<8, 1>(&kt_part.thread_buf_[r], kt_read(0, r));
      }),
      spread<39, 1, 32>([&](int r) { unscaled_s.thread_buf_[r] = zero_in_lanes(); }),
      spread<39, 16, 16>([&](int n) {
        const int ik = n / 2, im = n % 2;
        auto sums = part_of<WarpGemm::CWarpTensor>(unscaled_s, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part, im * 32 + ik * 4),
            part_of<WarpGemm::BWarpTensor>(qt, ik * 4));
        set_part(unscaled_s, sums, im * 16);
      }),
      spread<50, 14, 8>([&](int n) {
        const int r = n % 2 * 32 + n / 2 * 8;
        load_vector<8, 1>(&kt_part_1.thread_buf_[r], kt_read(64, r));
      }),
      spread<55, 16, 16>([&](int n) {
        const int ik = n / 2, im = n % 2;
        auto sums = part_of<WarpGemm::CWarpTensor>(unscaled_s, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part_1, im * 32 + ik * 4),
            part_of<WarpGemm::BWarpTensor>(qt, 32 + ik * 4));
        set_part(unscaled_s, sums, im * 16);
      }));
    if (__builtin_expect(!t_2, false)) {
      if (__builtin_expect(!t_1, false)) {
        tile_elementwise_inout([&](float& unscaled_s) { unscaled_s = times(unscaled_s, scale); }, unscaled_s);
      }
      // attention.ckd:24: seen = cols[None, :] < Sk
      static_distributed_tensor<bool, ColsDistribution> t_3;
      static_for<0, 32, 1>{}([&](int r) {
        t_3.thread_buf_[r] = at_most(r % 4 + r / 4 * 8, room(u32(Sk), u32(j_iteration) * 64 + lane / 32 * 4, 1));
      });
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      tile_elementwise_inout([&](float& unscaled_s, bool t_3) {
        unscaled_s = t_3 ? unscaled_s : (-infinity());
      }, unscaled_s, t_3);
    }
    const float chosen_1 = t_1 ? scale : 1.0f;
    // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
    static_distributed_tensor<float, PeakDistribution> maximum;
    set_tile(maximum, neutral());
    static_for<0, 32, 1>{}([&](int r) {
      maximum.thread_buf_[0] = fmaxf(maximum.thread_buf_[0], unscaled_s.thread_buf_[r]);
    });
    tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<32>(maximum)); }, maximum);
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
      const float t_4 = 1.0f / chosen_1;
      tile_elementwise_inout([&](float& unscaled_s) {
        unscaled_s = large.thread_buf_[0] ? times(times(unscaled_s, chosen_1) - chosen_2.thread_buf_[0], t_4)
            : unscaled_s;
      }, unscaled_s);
      tile_elementwise_inout([&](float& start, bool large) { start = large ? 0.0f : start; }, start, large);
    }
    // attention.ckd:30: decay = exp(peak - finite(next_peak))
    auto decay = tile_elementwise_in([&](float peak, float chosen_2) {
      return power_of_2((peak - chosen_2) * 1.442695f);
    }, peak, chosen_2);
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    static_distributed_tensor<bool, PeakDistribution> changes;
    tile_elementwise_inout([&](bool& changes, float decay) { changes = decay != 1.0f; }, changes, decay);
    const bool in_any_lane_1 = any_lane(any_of(changes.thread_buf_));
    if (in_any_lane_1) {
      tile_elementwise_inout([&](float& acc) { acc = times(acc, decay.thread_buf_[0]); }, acc);
    }
    // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
    const float t_5 = times(chosen_1, 1.442695f);
    static_distributed_tensor<float, UnscaledSDistribution> p;
    // attention.ckd:31: total = total * decay + sum(p, 1)
    Pair halves[1];
    static_distributed_tensor<float, PeakDistribution> add;
    static_distributed_tensor<float, PeakDistribution> total_1;
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    static_distributed_tensor<f16, UnscaledSDistribution> p_f16;
    static_distributed_tensor<f16, VtPartDistribution> vt_part;
    static_distributed_tensor<f16, VtPartDistribution> vt_part_1;
    interleave(
      // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
      spread<10, 32, 32>([&](int r) {
        p.thread_buf_[r] = power_of_2(fmaf(unscaled_s.thread_buf_[r], t_5, start.thread_buf_[0]));
      }),
      // attention.ckd:31: total = total * decay + sum(p, 1)
      spread<14>([&](int) { halves[0] = -0.0f; }),
      spread<14, 32, 16>([&](int n) {
        const int r = n * 2;
        add_pair(halves[0], pair_at(p, r));
      }),
      spread<45>([&](int) { add.thread_buf_[0] = add_of(halves[0]); }),
      spread<45>([&](int) {
        total_1.thread_buf_[0] = fmaf(total.thread_buf_[0], decay.thread_buf_[0], add.thread_buf_[0]);
      }),
      // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
      spread<11, 32, 16>([&](int n) {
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
    total = total_1;
  }
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<32>(total)); }, total);
  // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
  auto chosen_3 = tile_elementwise_in([&](float total) { return (total != 0.0f) ? total : 1.0f; }, total);
  divide_all(acc.thread_buf_, chosen_3.thread_buf_, [](int r) { return 0; });
  static_distributed_tensor<f16, AccDistribution> quotients_f16;
  static_for<0, 64, 2>{}([&](int r) { set_pair(quotients_f16, r, pair_to_f16(pair_at(acc, r))); });
  const Rows<f16> o_rows(true, Interval(i, 128).below(Sq), o_stride2);
  const auto o_view = dense_rows<4>(o, u64(u32(b) * o_stride0 + u32(h) * o_stride1 + u32(i) * o_stride2) * 2, o_rows,
      Interval(0, 128));
  const auto o_window = make_tile_window(o_view, OVector::get_lengths(), {wave * 32, 0}, OVector{});
  static_for<0, 64, 4>{}([&](int r) {
    auto window = o_window;
    move_tile_window(window, {0, r / 4 * 8});
    store_tile(window, part_of<static_distributed_tensor<f16, OVector>>(quotients_f16, r));
  });
}

