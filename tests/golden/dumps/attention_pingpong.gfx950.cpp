extern "C" __global__ void __launch_bounds__(512) __attribute__((amdgpu_waves_per_eu(2, 4))) ckd_attention(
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
    int Nq,
    int H,
    int Bq,
    float scale,
    int Bk,
    int Hk,
    int Nk) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 7;
  prefetch_arguments<argument_bytes>();
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 67584 bytes
  const auto kt_buffer = [] { return reinterpret_cast<f16*>(shared + 26112); };
  const auto vt_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto scratch_buffer = [] { return reinterpret_cast<f16*>(shared + 0); };
  const auto kt_copy = [&](int stage, int start) { return kt_buffer() + stage * 4160 + wave * 520 + start; };
  const auto vt_copy = [&](int stage, int start) { return vt_buffer() + stage * 4352 + wave * 544 + start; };
  const auto kt_read = [&](int stage, int start, int r) {
    return kt_buffer() + stage * 4160 + lane % 8 * 520 + lane / 8 % 4 * 128 + lane / 32 * 8 + start + r / 8 * 16;
  };
  const auto vt_read = [&](int stage, int start, int r) {
    return vt_buffer() + stage * 4352 + lane % 4 * 4 + lane / 4 % 4 * 544 + lane / 16 % 2 * 16 + lane / 32 * 2176
        + start + r / 4 % 4 * 128 + r / 16 * 32;
  };
  const auto scratch_write = [&](int start, int r) {
    return scratch_buffer() + wave * 4224 + lane % 32 * 132 + lane / 32 * 4 + start + r / 4 * 8;
  };
  const auto scratch_read = [&](int start, int r) {
    return scratch_buffer() + wave * 528 + lane % 16 * 8 + lane / 16 * 132 + start + r / 4 % 2 * 4 + r / 8 * 4224;
  };
  // forward.ckd:26: kernel attention[
  __builtin_assume(Nq >= 0);
  const int ratio = (Nq + 255) >> 8;
  __builtin_assume(H >= 0);
  __builtin_assume(Bq >= 0);
  const int linear_id = blockIdx.x;
  const int ratio_1 = (ratio * (H * Bq)) >> 3;
  const int t = larger<int>(smaller<int>(ratio, ratio_1), 1);
  const int ratio_2 = linear_id >> 3;
  const int ratio_3 = uniform<int>(__builtin_expect(are_small(ratio_2, t), true) ? small_quotient(ratio_2, t)
      : floor_div_by_size<int, u32>(ratio_2, t));
  const int t_1 = remainder_of(ratio_2, t, ratio_3);
  const int ratio_4 = uniform<int>(__builtin_expect(are_small(ratio_1, t), true) ? small_quotient(ratio_1, t)
      : int(quotient<u32>(ratio_1, t)));
  const int chosen = (ratio_3 < ratio_4) ? ((((ratio_3 * 8) + (linear_id & 7)) * t) + t_1) : linear_id;
  __builtin_assume(Bk >= 0);
  __builtin_assume(Hk >= 0);
  __builtin_assume(Nk >= 0);
  // forward.ckd:78: G, units, splits = H // Hk, Hk if PACK else H, Z if SPLIT else 1
  const int G = uniform<int>(__builtin_expect(are_small(H, Hk), true) ? small_quotient(H, Hk)
      : int(quotient<u32>(H, Hk)));
  // forward.ckd:81: grid tile in range(counts[0]), part in range(splits), unit in range(counts[1]), e in range(count...
  const int ratio_5 = uniform<int>(__builtin_expect(are_small(chosen, ratio), true) ? small_quotient(chosen, ratio)
      : u32(chosen) / u32(ratio));
  const int tile = remainder_of(chosen, ratio, ratio_5);
  __builtin_assume(tile >= 0);
  const int e = uniform<int>(__builtin_expect(are_small(ratio_5, H), true) ? small_quotient(ratio_5, H)
      : u32(ratio_5) / u32(H));
  const int unit = remainder_of(ratio_5, H, e);
  __builtin_assume(unit >= 0);
  __builtin_assume(e >= 0);
  // sequences.ckd:35: return entry, tile * TILE
  const int first = tile * 256;
  // forward.ckd:98: rows, g = first + arange(BM), unit if PACK else unit // G
  const int g = uniform<int>(__builtin_expect(are_small(unit, G), true) ? small_quotient(unit, G)
      : int(quotient<u32>(unit, G)));
  // forward.ckd:205: qt = q[e, :, q0:q0 + Sq][h, i]
  static_distributed_tensor<f16, QtDistribution> qt;
  const Rows<f16> q_rows(true, Interval(first, 256).below(Nq), q_stride2);
  const auto q_view = dense_rows<8>(q, u64(u32(e) * q_stride0 + u32(unit) * q_stride1 + u32(first) * q_stride2) * 2,
      q_rows, Interval(0, 128));
  const auto q_window = make_tile_window(q_view, QVector::get_lengths(), {wave * 32, 0}, QVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = q_window;
    move_tile_window(window, {0, r / 8 * 16});
    set_part(qt, load_tile(window), r);
  });
  vectors_in_order();
  // softmax.ckd:38: for step in range(lo, hi, BN):
  const int iterations = (Nk + 31) >> 5;
  // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
  const bool t_2 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
  // forward.ckd:225: return where(seen, s, -inf)
  const int chosen_1 = uniform(t_2 ? Nk : (-2147483647 - 1));
  // forward.ckd:175: return k[source, g, slots], read(v)
  const int t_3 = smaller<int>(Nk, iterations * 32);
  const Rows<f16> k_rows(e < Bk && g < Hk, Interval(0, 32).below(t_3), k_stride2);
  const auto k_view = dense_rows<8>(k, u64(u32(e) * k_stride0 + u32(g) * k_stride1) * 2, k_rows, Interval(0, 128));
  const auto k_window = make_tile_window(k_view, KVector::get_lengths(), {wave, 0}, KVector{});
  static_for<0, 8, 8>{}([&](int r) {
    auto window = k_window;
    move_tile_window(window, {0, 0});
    async_load_unseen(kt_copy(0, 0), window);
  });
  s_waitcnt<0>();  /* kt_buffer */
  const Rows<f16> k_rows_1(e < Bk && g < Hk, Interval(32, 32).below(t_3), k_stride2);
  const auto k_view_1 = dense_rows<8>(k, u64(u32(e) * k_stride0 + u32(g) * k_stride1 + u32(32) * k_stride2) * 2,
      k_rows_1, Interval(0, 128));
  const auto k_window_1 = make_tile_window(k_view_1, KVector::get_lengths(), {wave, 0}, KVector{});
  static_for<0, 8, 8>{}([&](int r) {
    auto window = k_window_1;
    move_tile_window(window, {0, 0});
    async_load_unseen(kt_copy(1, 0), window);
  });
  // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  const Rows<f16> v_rows(e < Bk && g < Hk, Interval(0, 32).below(t_3), v_stride2);
  const auto v_view = dense_rows<8>(v, u64(u32(e) * v_stride0 + u32(g) * v_stride1) * 2, v_rows, Interval(0, 128));
  const auto v_window = make_tile_window(v_view, KVector::get_lengths(), {wave, 0}, KVector{});
  static_for<0, 8, 8>{}([&](int r) {
    auto window = v_window;
    move_tile_window(window, {0, 0});
    async_load_unseen(vt_copy(0, 0), window);
  });
  // forward.ckd:175: return k[source, g, slots], read(v)
  s_waitcnt<1>();  /* kt_buffer */
  // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  s_waitcnt<0>();  /* vt_buffer */
  // forward.ckd:175: return k[source, g, slots], read(v)
  const Rows<f16> k_rows_2(e < Bk && g < Hk, Interval(64, 32).below(t_3), k_stride2);
  const auto k_view_2 = dense_rows<8>(k, u64(u32(e) * k_stride0 + u32(g) * k_stride1 + u32(64) * k_stride2) * 2,
      k_rows_2, Interval(0, 128));
  const auto k_window_2 = make_tile_window(k_view_2, KVector::get_lengths(), {wave, 0}, KVector{});
  static_for<0, 8, 8>{}([&](int r) {
    auto window = k_window_2;
    move_tile_window(window, {0, 0});
    async_load_unseen(kt_copy(2, 0), window);
  });
  // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  const Rows<f16> v_rows_1(e < Bk && g < Hk, Interval(32, 32).below(t_3), v_stride2);
  const auto v_view_1 = dense_rows<8>(v, u64(u32(e) * v_stride0 + u32(g) * v_stride1 + u32(32) * v_stride2) * 2,
      v_rows_1, Interval(0, 128));
  const auto v_window_1 = make_tile_window(v_view_1, KVector::get_lengths(), {wave, 0}, KVector{});
  static_for<0, 8, 8>{}([&](int r) {
    auto window = v_window_1;
    move_tile_window(window, {0, 0});
    async_load_unseen(vt_copy(1, 0), window);
  });
  // softmax.ckd:41: scores = dot(qt, qt.dtype(kt).T)
  sync_shared();
  static_distributed_tensor<f16, KtPartDistribution> kt_part;
  static_for<0, 64, 8>{}([&](int r) { load_vector<8, 1>(&kt_part.thread_buf_[r], kt_read(0, 0, r)); });
  static_distributed_tensor<float, ScoresDistribution> scores;
  set_tile(scores, zero_in_lanes());
  static_for<0, 8, 1>{}([&](int ik) {
    auto sums = part_of<WarpGemm::CWarpTensor>(scores, 0);
    WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part, ik * 8), part_of<WarpGemm::BWarpTensor>(qt, ik * 8));
    set_part(scores, sums, 0);
  });
  // softmax.ckd:38: for step in range(lo, hi, BN):
  end_phase();
  if (wave >= 4) end_phase();
  static_distributed_tensor<float, PeakDistribution> peak;
  set_tile(peak, -infinity());
  static_distributed_tensor<float, PeakDistribution> shift;
  clear_tile(shift);
  static_distributed_tensor<float, PeakDistribution> total;
  clear_tile(total);
  static_distributed_tensor<float, AccDistribution> acc;
  clear_tile(acc);
  opaque_tile(acc);
  #pragma unroll 1
  for (int step_iteration = 0; step_iteration < iterations; ++step_iteration) {
    // forward.ckd:175: return k[source, g, slots], read(v)
    const int t_4 = step_iteration + 2;
    const int vt_stage = int(leftover<u32>(t_4, 3));
    s_waitcnt<1>();  /* kt_buffer */
    // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
    const int kt_stage = int(leftover<u32>(step_iteration + 1, 3));
    s_waitcnt<0>();  /* vt_buffer */
    // softmax.ckd:38: for step in range(lo, hi, BN):
    const int step = step_iteration * 32;
    // forward.ckd:175: return k[source, g, slots], read(v)
    const int vt_stage_1 = int(leftover<u32>(step_iteration, 3));
    // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
    const float chosen_2 = t_2 ? scale : 1.0f;
    // forward.ckd:225: return where(seen, s, -inf)
    const bool t_5 = (step + 31) < chosen_1;
    static_distributed_tensor<float, ScoresDistribution> unscaled_s;
    if (__builtin_expect(t_5, true)) {
      unscaled_s = scores;
    } else {
      // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
      if (__builtin_expect(!t_2, false)) {
        tile_elementwise_inout([&](float& scores) { scores = times(scores, scale); }, scores);
      }
      // forward.ckd:219: seen = key < Sk if sink_tokens is None and key_indices is None else between(key, begin, end)
      static_distributed_tensor<bool, SlotsDistribution> t_6;
      static_for<0, 16, 1>{}([&](int r) {
        t_6.thread_buf_[r] = at_most(r % 4 + r / 4 * 8, room(u32(Nk), u32(step_iteration) * 32 + lane / 32 * 4, 1));
      });
      // forward.ckd:225: return where(seen, s, -inf)
      tile_elementwise_inout([&](float& unscaled_s, bool t_6, float scores) {
        unscaled_s = t_6 ? scores : (-infinity());
      }, unscaled_s, t_6, scores);
    }
    // softmax.ckd:38: for step in range(lo, hi, BN):
    end_phase();
    const int t_7 = step_iteration + 3;
    const int step_1 = t_7 * 32;
    // forward.ckd:175: return k[source, g, slots], read(v)
    const int kt_stage_1 = int(leftover<u32>(t_7, 3));
    const Rows<f16> k_rows_3(e < Bk && g < Hk, Interval(step_1, 32).below(t_3), k_stride2);
    const auto k_view_3 = dense_rows<8>(k,
        u64(u32(e) * k_stride0 + u32(g) * k_stride1 + (i64(step_iteration) * 32 + 96) * k_stride2) * 2, k_rows_3,
        Interval(0, 128));
    const auto k_window_3 = make_tile_window(k_view_3, KVector::get_lengths(), {wave, 0}, KVector{});
    static_for<0, 8, 8>{}([&](int r) {
      auto window = k_window_3;
      move_tile_window(window, {0, 0});
      async_load_unseen(kt_copy(uniform(kt_stage_1), 0), window);
    });
    // softmax.ckd:38: for step in range(lo, hi, BN):
    const int step_2 = t_4 * 32;
    // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
    const Rows<f16> v_rows_2(e < Bk && g < Hk, Interval(step_2, 32).below(t_3), v_stride2);
    const auto v_view_2 = dense_rows<8>(v,
        u64(u32(e) * v_stride0 + u32(g) * v_stride1 + (i64(step_iteration) * 32 + 64) * v_stride2) * 2, v_rows_2,
        Interval(0, 128));
    const auto v_window_2 = make_tile_window(v_view_2, KVector::get_lengths(), {wave, 0}, KVector{});
    static_for<0, 8, 8>{}([&](int r) {
      auto window = v_window_2;
      move_tile_window(window, {0, 0});
      async_load_unseen(vt_copy(uniform(vt_stage), 0), window);
    });
    // softmax.ckd:41: scores = dot(qt, qt.dtype(kt).T)
    static_distributed_tensor<f16, KtPartDistribution> kt_part_1;
    static_for<0, 64, 8>{}([&](int r) {
      load_vector<8, 1>(&kt_part_1.thread_buf_[r], kt_read(uniform(kt_stage), 0, r));
    });
    // softmax.ckd:38: for step in range(lo, hi, BN):
    end_phase();
    // softmax.ckd:43: largest = max(s, 1)
    static_distributed_tensor<float, PeakDistribution> maximum;
    set_tile(maximum, neutral());
    static_for<0, 16, 1>{}([&](int r) {
      maximum.thread_buf_[0] = fmaxf(maximum.thread_buf_[0], unscaled_s.thread_buf_[r]);
    });
    // softmax.ckd:46: rises = largest > peak
    static_distributed_tensor<bool, PeakDistribution> t_8;
    tile_elementwise_inout([&](bool& t_8, float peak, float maximum) {
      t_8 = peak < times(maximum, chosen_2);
    }, t_8, peak, maximum);
    // softmax.ckd:48: next_peak, shift = where(rises, largest + SLACK, peak), where(rises, top, shift)
    const bool in_any_lane = any_lane(any_of(t_8.thread_buf_));
    if (__builtin_expect(in_any_lane, false)) {
      tile_elementwise_inout([&](float& maximum) { maximum = maximum_of(with_other_lane<32>(maximum)); }, maximum);
      // softmax.ckd:43: largest = max(s, 1)
      auto largest = tile_elementwise_in([&](float maximum) { return times(maximum, chosen_2); }, maximum);
      // softmax.ckd:46: rises = largest > peak
      static_distributed_tensor<bool, PeakDistribution> rises;
      tile_elementwise_inout([&](bool& rises, float peak, float largest) {
        rises = peak < largest;
      }, rises, peak, largest);
      // softmax.ckd:17: low = top - gap
      auto low = tile_elementwise_in([&](float largest) { return largest - 5.5451775f; }, largest);
      // softmax.ckd:18: return where(top - low < gap + 0.25, low, top)  # a huge score may round further down than t...
      auto top = tile_elementwise_in([&](float largest, float low) {
        return ((largest - low) < 5.7951775f) ? low : largest;
      }, largest, low);
      // softmax.ckd:47: decay = where(rises, exp(where(peak == -inf, 0.0, shift - top)), 1.0)
      auto decay = tile_elementwise_in([&](bool rises, float peak, float shift, float top) {
        return rises ? power_of_2(((peak != (-infinity())) ? (shift - top) : 0.0f) * 1.442695f) : 1.0f;
      }, rises, peak, shift, top);
      // softmax.ckd:48: next_peak, shift = where(rises, largest + SLACK, peak), where(rises, top, shift)
      tile_elementwise_inout([&](float& peak, bool rises, float largest) {
        peak = rises ? (largest + 5.0f) : peak;
      }, peak, rises, largest);
      tile_elementwise_inout([&](float& shift, bool rises, float top) {
        shift = rises ? top : shift;
      }, shift, rises, top);
      // softmax.ckd:58: total = total * decay + sum(p, 1)
      tile_elementwise_inout([&](float& total, float decay) { total = times(total, decay); }, total, decay);
      // softmax.ckd:62: acc = acc * decay[:, None] + mix(p, vt, j)
      static_distributed_tensor<bool, PeakDistribution> changes;
      tile_elementwise_inout([&](bool& changes, float decay) { changes = decay != 1.0f; }, changes, decay);
      const bool in_any_lane_1 = any_lane(any_of(changes.thread_buf_));
      if (in_any_lane_1) {
        tile_elementwise_inout([&](float& acc) { acc = times(acc, decay.thread_buf_[0]); }, acc);
      }
    }
    // softmax.ckd:49: p = exp(s - shift[:, None])
    static_distributed_tensor<bool, PeakDistribution> large;
    tile_elementwise_inout([&](bool& large, float shift) { large = !(fabsf(shift) <= 64.0f); }, large, shift);
    auto start = tile_elementwise_in([&](float shift) { return times(shift, -1.442695f); }, shift);
    const bool in_any_lane_2 = any_lane(any_of(large.thread_buf_));
    if (__builtin_expect(in_any_lane_2, false)) {
      const float t_9 = 1.0f / chosen_2;
      tile_elementwise_inout([&](float& unscaled_s) {
        unscaled_s = large.thread_buf_[0] ? times(times(unscaled_s, chosen_2) - shift.thread_buf_[0], t_9) : unscaled_s;
      }, unscaled_s);
      tile_elementwise_inout([&](float& start, bool large) { start = large ? 0.0f : start; }, start, large);
    }
    const float t_10 = times(chosen_2, 1.442695f);
    static_distributed_tensor<float, ScoresDistribution> p;
    // softmax.ckd:58: total = total * decay + sum(p, 1)
    Pair halves[1];
    static_distributed_tensor<float, PeakDistribution> add;
    // forward.ckd:233: as_weights = lambda p: interleave(WEIGHT(p)) if TURNED else WEIGHT(p)
    static_distributed_tensor<f16, ScoresDistribution> p_f16;
    // softmax.ckd:41: scores = dot(qt, qt.dtype(kt).T)
    interleave(
      // softmax.ckd:49: p = exp(s - shift[:, None])
      spread<0, 8, 16>([&](int r) {
        p.thread_buf_[r] = power_of_2(fmaf(unscaled_s.thread_buf_[r], t_10, start.thread_buf_[0]));
      }),
      // softmax.ckd:58: total = total * decay + sum(p, 1)
      spread<0>([&](int) { halves[0] = -0.0f; }),
      spread<0, 8, 8>([&](int n) {
        const int r = n * 2;
        add_pair(halves[0], pair_at(p, r));
      }),
      spread<7>([&](int) { add.thread_buf_[0] = add_of(halves[0]); }),
      spread<7>([&](int) { total.thread_buf_[0] = total.thread_buf_[0] + add.thread_buf_[0]; }),
      // forward.ckd:233: as_weights = lambda p: interleave(WEIGHT(p)) if TURNED else WEIGHT(p)
      spread<0, 8, 8>([&](int n) {
        const int r = n * 2;
        set_pair(p_f16, r, pair_to_f16<false>(pair_at(p, r)));
      }),
      // softmax.ckd:41: scores = dot(qt, qt.dtype(kt).T)
      spread<0, 1, 16>([&](int r) { scores.thread_buf_[r] = zero_in_lanes(); }),
      spread<0, 8, 8>([&](int n) {
        const int ik = n;
        auto sums = part_of<WarpGemm::CWarpTensor>(scores, 0);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(kt_part_1, ik * 8), part_of<WarpGemm::BWarpTensor>(qt, ik * 8));
        set_part(scores, sums, 0);
      }));
    // forward.ckd:250: return dot(as_weights(p), WEIGHT(vt)) * descale
    end_phase();
    static_distributed_tensor<f16, VtPartDistribution> vt_part;
    static_for<0, 64, 4>{}([&](int r) {
      load_transposed<4, 1>(&vt_part.thread_buf_[r], vt_read(uniform(vt_stage_1), 0, r));
    });
    end_phase();
    interleave(
      spread<0, 8, 8>([&](int n) {
        const int ik = n / 4, im = n % 4;
        auto sums = part_of<WarpGemm::CWarpTensor>(acc, im * 16);
        WarpGemm{}(sums, part_of<WarpGemm::AWarpTensor>(vt_part, im * 16 + ik * 8),
            part_of<WarpGemm::BWarpTensor>(p_f16, ik * 8));
        set_part(acc, sums, im * 16);
      }));
  }
  // softmax.ckd:38: for step in range(lo, hi, BN):
  if (wave < 4) end_phase();
  // forward.ckd:175: return k[source, g, slots], read(v)
  s_waitcnt<1>();  /* kt_buffer */
  // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  s_waitcnt<0>();  /* vt_buffer */
  // softmax.ckd:38: for step in range(lo, hi, BN):
  tile_elementwise_inout([&](float& total) { total = add_of(with_other_lane<32>(total)); }, total);
  // softmax.ckd:77: return acc * (share / where(total == 0.0, 1.0, total))[:, None], peak + log(total)
  auto t_11 = tile_elementwise_in([&](float total) { return 1.0f / ((total != 0.0f) ? total : 1.0f); }, total);
  auto out = tile_elementwise_in([&](float acc) { return times(acc, t_11.thread_buf_[0]); }, acc);
  // softmax.ckd:81: o[e, :, q0:q0 + Sq][h, i] = o.dtype(out)
  static_distributed_tensor<f16, AccDistribution> out_f16;
  static_for<0, 64, 2>{}([&](int r) { set_pair(out_f16, r, pair_to_f16(pair_at(out, r))); });
  sync_shared();
  static_for<0, 64, 4>{}([&](int r) { store_vector<4, 1>(scratch_write(0, r), &out_f16.thread_buf_[r]); });
  sync_shared();
  static_distributed_tensor<f16, ScratchPartDistribution> scratch_part;
  static_for<0, 64, 4>{}([&](int r) { load_vector<4, 1>(&scratch_part.thread_buf_[r], scratch_read(0, r)); });
  const Rows<f16> o_rows(true, Interval(first, 256).below(Nq), o_stride2);
  const auto o_view = dense_rows<8>(o, u64(u32(e) * o_stride0 + u32(unit) * o_stride1 + u32(first) * o_stride2) * 2,
      o_rows, Interval(0, 128));
  const auto o_window = make_tile_window(o_view, OVector::get_lengths(), {wave * 4, 0}, OVector{});
  static_for<0, 64, 8>{}([&](int r) {
    auto window = o_window;
    move_tile_window(window, {r / 8 * 32, 0});
    store_tile(window, part_of<static_distributed_tensor<f16, OVector>>(scratch_part, r));
  });
}

