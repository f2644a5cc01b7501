extern "C" __global__ void __launch_bounds__(512) __attribute__((amdgpu_waves_per_eu(2, 6))) ckd_attention(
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
    int Bq,
    int H,
    int Nq,
    int Bk,
    int Hk,
    int Nk) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 7;
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 51072 bytes
  auto* const kt_buffer = reinterpret_cast<f16*>(shared + 26112);
  auto* const vt_buffer = reinterpret_cast<f16*>(shared + 0);
  // forward.ckd:24: kernel attention[
  __builtin_assume(Bq >= 0);
  __builtin_assume(H >= 0);
  __builtin_assume(Nq >= 0);
  __builtin_assume(Bk >= 0);
  __builtin_assume(Hk >= 0);
  __builtin_assume(Nk >= 0);
  // forward.ckd:66: G, splits = H // Hk, Z if SPLIT else 1
  const int ratio = uniform<int>(are_small(H, Hk) ? small_quotient(H, Hk) : int(quotient<u32>(H, Hk)));
  const int G = ratio;
  // sequences.ckd:27: return cdiv(rows, TILE) if starts is None else rows // TILE + len(starts) - 1
  const int t = (Nq + 255) >> 8;
  // forward.ckd:69: tile in range(count_tiles(Nq, starts_q, BM, heads)), part in range(splits),
  const int quotient_1 = uniform<int>(are_small(blockIdx.x, t) ? small_quotient(blockIdx.x, t) : u32(blockIdx.x) / u32(t));
  const int tile = blockIdx.x - quotient_1 * t;
  __builtin_assume(tile >= 0);
  // forward.ckd:70: unit in range(Hk if PACK else H), e in range(Bq),
  const int quotient_2 = uniform<int>(are_small(quotient_1, H) ? small_quotient(quotient_1, H) : u32(quotient_1) / u32(H));
  const int unit = quotient_1 - quotient_2 * H;
  __builtin_assume(unit >= 0);
  const int t_1 = H * t;
  const int e = quotient_2;
  __builtin_assume(e >= 0);
  // sequences.ckd:35: return entry, tile * TILE
  const int first = tile * 256;
  // forward.ckd:82: g, h, i = (unit, unit * G + rows % G, rows // G) if PACK else (unit // G, unit, rows)
  const int ratio_1 = uniform<int>(are_small(unit, G) ? small_quotient(unit, G) : int(quotient<u32>(unit, G)));
  const int g = ratio_1;
  // forward.ckd:206: qt = q[e, :, q0:q0 + Sq][h, i]
  const auto q_window = window<Layout0, 8>(
      q, u64(u32(e) * q_stride0 + u32(unit) * q_stride1 + u32(first) * q_stride2) * 2, true, Interval(first, 256).below(Nq), q_stride2, Interval(0, 128), wave * 32, 0);
  f16 qt[64];
  FOR(r, 64) if (r % 8 == 0)
    load_window<1>(&qt[r], moved(q_window, 0, r % 8 + r / 8 * 16));
  // softmax.ckd:36: for step in range(lo, hi, BN):
  const int t_2 = (Nk + 31) >> 5;
  // forward.ckd:145: return k[source, g, slots], read(v)
  const int t_3 = smaller<int>(Nk, t_2 * 32);
  const auto k_window = window<Layout1, 8>(
      k, u64(u32(e) * k_stride0 + u32(g) * k_stride1) * 2, e < Bk && g < Hk, Interval(0, 32).below(t_3), k_stride2, Interval(0, 128), wave, 0);
  FOR(r, 8) if (r % 8 == 0)
    copy_window_unseen(kt_buffer + wave * 520 + r, moved(k_window, 0, r));
  ck_tile::s_waitcnt<0>();  // kt_buffer
  const auto k_window_1 = window<Layout1, 8>(
      k, u64(u32(e) * k_stride0 + u32(g) * k_stride1 + u32(32) * k_stride2) * 2, e < Bk && g < Hk, Interval(32, 32).below(t_3), k_stride2, Interval(0, 128), wave, 0);
  FOR(r, 8) if (r % 8 == 0)
    copy_window_unseen(kt_buffer + 1 * 4160 + wave * 520 + r, moved(k_window_1, 0, r));
  // forward.ckd:141: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  const auto v_window = window<Layout1, 8>(
      v, u64(u32(e) * v_stride0 + u32(g) * v_stride1) * 2, e < Bk && g < Hk, Interval(0, 32).below(t_3), v_stride2, Interval(0, 128), wave, 0);
  FOR(r, 8) if (r % 8 == 0)
    copy_window_unseen(vt_buffer + wave * 544 + r, moved(v_window, 0, r));
  // forward.ckd:145: return k[source, g, slots], read(v)
  ck_tile::s_waitcnt<1>();  // kt_buffer
  // forward.ckd:141: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  ck_tile::s_waitcnt<0>();  // vt_buffer
  // forward.ckd:145: return k[source, g, slots], read(v)
  const auto k_window_2 = window<Layout1, 8>(
      k, u64(u32(e) * k_stride0 + u32(g) * k_stride1 + u32(64) * k_stride2) * 2, e < Bk && g < Hk, Interval(64, 32).below(t_3), k_stride2, Interval(0, 128), wave, 0);
  FOR(r, 8) if (r % 8 == 0)
    copy_window_unseen(kt_buffer + 2 * 4160 + wave * 520 + r, moved(k_window_2, 0, r));
  // forward.ckd:141: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  const auto v_window_1 = window<Layout1, 8>(
      v, u64(u32(e) * v_stride0 + u32(g) * v_stride1 + u32(32) * v_stride2) * 2, e < Bk && g < Hk, Interval(32, 32).below(t_3), v_stride2, Interval(0, 128), wave, 0);
  FOR(r, 8) if (r % 8 == 0)
    copy_window_unseen(vt_buffer + 1 * 4352 + wave * 544 + r, moved(v_window_1, 0, r));
  // softmax.ckd:39: scores = dot(qt, qt.dtype(kt).T)
  sync_shared();
  f16 kt_part[64];
  FOR(r, 64) if (r % 8 == 0)
    load_vector<8, 1>(&kt_part[r], kt_buffer + lane % 8 * 520 + lane / 8 % 4 * 128 + lane / 32 * 8 + r % 8 + r / 8 * 16);
  float scores[16];
  FOR(r, 16) scores[r] = zero_in_lanes();
  FOR(ik, 8) warp_gemm<f16, 32, 32, 16>(&scores[0], &kt_part[ik * 8], &qt[ik * 8]);
  // softmax.ckd:36: for step in range(lo, hi, BN):
  end_phase();
  if (wave >= 4) end_phase();
  float scores_1[16];
  FOR(r, 16) scores_1[r] = scores[r];
  float peak[1];
  peak[0] = float_bits(0xff800000);
  float shift[1];
  shift[0] = 0.0f;
  float total[1];
  total[0] = 0.0f;
  float acc[64];
  FOR(r, 64) acc[r] = 0.0f;
  opaque_tile(acc);
  #pragma unroll 1
  for (int step_iteration = 0; step_iteration < t_2; ++step_iteration) {
    // forward.ckd:145: return k[source, g, slots], read(v)
    const int t_4 = step_iteration + 2;
    const int t_5 = int(leftover<u32>(t_4, 3));
    ck_tile::s_waitcnt<1>();  // kt_buffer
    // forward.ckd:141: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
    const int t_6 = int(leftover<u32>(step_iteration + 1, 3));
    ck_tile::s_waitcnt<0>();  // vt_buffer
    // softmax.ckd:36: for step in range(lo, hi, BN):
    const int step = step_iteration * 32;
    // forward.ckd:145: return k[source, g, slots], read(v)
    const int t_7 = int(leftover<u32>(step_iteration, 3));
    // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
    const bool t_8 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
    const float chosen = t_8 ? scale : 1.0f;
    // forward.ckd:176: return where(seen, s, -inf)
    const int chosen_1 = uniform(t_8 ? Nk : (-2147483647 - 1));
    const bool t_9 = (step + 31) < chosen_1;
    float unscaled_s[16];
    if (t_9) {
      FOR(r, 16) unscaled_s[r] = scores_1[r];
    } else {
      // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
      float unscaled_s_1[16];
      if (t_8) {
        FOR(r, 16) unscaled_s_1[r] = scores_1[r];
      } else {
        float s[16];
        FOR(r, 16) s[r] = times(scores_1[r], scale);
        FOR(r, 16) unscaled_s_1[r] = s[r];
      }
      // forward.ckd:123: return entry, k0 + j + arange(BN), k0 + begin, k0 + end
      int slots[16];
      FOR(r, 16) slots[r] = step + (lane / 32 * 4 + r % 4 + r / 4 * 8);
      // forward.ckd:170: seen = key < Sk if sink_tokens is None else between(key, begin, end)
      bool t_10[16];
      FOR(r, 16) t_10[r] = at_most(r % 4 + r / 4 * 8, room(u32(Nk), u32(step_iteration) * 32 + lane / 32 * 4, 1));
      // forward.ckd:176: return where(seen, s, -inf)
      float chosen_2[16];
      FOR(r, 16) chosen_2[r] = t_10[r] ? unscaled_s_1[r] : float_bits(0xff800000);
      FOR(r, 16) unscaled_s[r] = chosen_2[r];
    }
    // softmax.ckd:36: for step in range(lo, hi, BN):
    end_phase();
    const int t_11 = step_iteration + 3;
    const int step_1 = t_11 * 32;
    // forward.ckd:145: return k[source, g, slots], read(v)
    const int t_12 = int(leftover<u32>(t_11, 3));
    const auto k_window_3 = window<Layout1, 8>(
        k, u64(u32(e) * k_stride0 + u32(g) * k_stride1 + (i64(step_iteration) * 32 + 96) * k_stride2) * 2, e < Bk && g < Hk, Interval(step_1, 32).below(t_3), k_stride2, Interval(0, 128), wave, 0);
    FOR(r, 8) if (r % 8 == 0)
      copy_window_unseen(kt_buffer + uniform(t_12) * 4160 + wave * 520 + r, moved(k_window_3, 0, r));
    // softmax.ckd:36: for step in range(lo, hi, BN):
    const int step_2 = t_4 * 32;
    // forward.ckd:141: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
    const auto v_window_2 = window<Layout1, 8>(
        v, u64(u32(e) * v_stride0 + u32(g) * v_stride1 + (i64(step_iteration) * 32 + 64) * v_stride2) * 2, e < Bk && g < Hk, Interval(step_2, 32).below(t_3), v_stride2, Interval(0, 128), wave, 0);
    FOR(r, 8) if (r % 8 == 0)
      copy_window_unseen(vt_buffer + uniform(t_5) * 4352 + wave * 544 + r, moved(v_window_2, 0, r));
    // softmax.ckd:39: scores = dot(qt, qt.dtype(kt).T)
    f16 kt_part_1[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&kt_part_1[r], kt_buffer + uniform(t_6) * 4160 + lane % 8 * 520 + lane / 8 % 4 * 128 + lane / 32 * 8 + r % 8 + r / 8 * 16);
    // softmax.ckd:36: for step in range(lo, hi, BN):
    end_phase();
    // softmax.ckd:41: top = lowered(max(s, 1), qt.dtype, SLACK)
    float maximum[1];
    maximum[0] = neutral();
    FOR(r, 16) maximum[0] = fmaxf(maximum[0], unscaled_s[r]);
    float t_13[1];
    t_13[0] = times(maximum[0], chosen);
    // softmax.ckd:17: low = top - gap
    float t_14[1];
    t_14[0] = t_13[0] - 5.5451775f;
    // softmax.ckd:43: rises = top > peak
    bool t_15[1];
    t_15[0] = peak[0] < (((t_13[0] - t_14[0]) < 5.7951775f) ? t_14[0] : t_13[0]);
    // softmax.ckd:45: next_peak, shift = where(rises, top + SLACK, peak), where(rises, top, shift)
    const bool t_16 = any_lane(any_of(t_15));
    float next_peak[1];
    float shift_1[1];
    float t_17[1];
    float t_18[64];
    if (t_16) {
      float maximum_1[1];
      maximum_1[0] = maximum[0];
      maximum_1[0] = maximum_of(with_other_lane<32>(maximum_1[0]));
      // softmax.ckd:41: top = lowered(max(s, 1), qt.dtype, SLACK)
      float top[1];
      top[0] = times(maximum_1[0], chosen);
      // softmax.ckd:17: low = top - gap
      float low[1];
      low[0] = top[0] - 5.5451775f;
      // softmax.ckd:18: return where(top - low < gap + 0.25, low, top)  # a huge score may round further down than the type can take
      float top_1[1];
      top_1[0] = ((top[0] - low[0]) < 5.7951775f) ? low[0] : top[0];
      // softmax.ckd:43: rises = top > peak
      bool rises[1];
      rises[0] = peak[0] < top_1[0];
      // softmax.ckd:44: decay = where(rises, exp(where(peak == -inf, 0.0, shift - top)), 1.0)
      float decay[1];
      decay[0] = rises[0] ? power_of_2(((peak[0] != float_bits(0xff800000)) ? (shift[0] - top_1[0]) : 0.0f) * 1.442695f) : 1.0f;
      // softmax.ckd:45: next_peak, shift = where(rises, top + SLACK, peak), where(rises, top, shift)
      float next_peak_1[1];
      next_peak_1[0] = rises[0] ? (top_1[0] + 5.0f) : peak[0];
      float shift_2[1];
      shift_2[0] = rises[0] ? top_1[0] : shift[0];
      // softmax.ckd:55: total = total * decay + sum(p, 1)
      float t_19[1];
      t_19[0] = times(total[0], decay[0]);
      // softmax.ckd:59: acc = acc * decay[:, None] + mix(p, vt, j)
      bool changes[1];
      changes[0] = decay[0] != 1.0f;
      float t_20[64];
      FOR(r, 64) t_20[r] = acc[r];
      if (any_lane(any_of(changes))) {
        FOR(r, 64) t_20[r] = times(t_20[r], decay[0]);
      }
      next_peak[0] = next_peak_1[0];
      shift_1[0] = shift_2[0];
      t_17[0] = t_19[0];
      FOR(r, 64) t_18[r] = t_20[r];
    } else {
      next_peak[0] = peak[0];
      shift_1[0] = shift[0];
      t_17[0] = total[0];
      FOR(r, 64) t_18[r] = acc[r];
    }
    // softmax.ckd:46: p = exp(s - shift[:, None])
    bool large[1];
    large[0] = is_large(shift_1[0]);
    float slope[1];
    slope[0] = chosen * 1.442695f;
    float start[1];
    start[0] = -shift_1[0] * 1.442695f;
    float p[16];
    FOR(r, 16) p[r] = unscaled_s[r];
    if (any_lane(any_of(large))) {
      FOR(r, 16) p[r] = large[0] ? times(p[r], chosen) - shift_1[0] : p[r];
      FOR(r, 1) if (large[r]) slope[r] = 1.442695f, start[r] = 0.0f;
    }
    FOR(r, 16) keep_here(p[r] = fmaf(p[r], slope[0], start[0]));
    // softmax.ckd:39: scores = dot(qt, qt.dtype(kt).T)
    float scores_2[16];
    FOR(r, 16) scores_2[r] = zero_in_lanes();
    FOR(ik, 8) { in_order(); warp_gemm<f16, 32, 32, 16>(&scores_2[0], &kt_part_1[ik * 8], &qt[ik * 8]); in_order(); FOR(r, 16) if (r * 8 / 16 == ik) keep_here(p[r] = power_of_2(p[r])); }
    // softmax.ckd:55: total = total * decay + sum(p, 1)
    float add[1];
    add[0] = -0.0f;
    FOR(r, 16) add[0] = add[0] + p[r];
    float t_21[1];
    t_21[0] = t_17[0] + add[0];
    // forward.ckd:186: as_weights = lambda p: interleave(WEIGHT(p)) if TURNED else WEIGHT(p)
    f16 converted[16];
    FOR(r, 16) if (r % 2 == 0) pair_to_f16<false>(&converted[r], Pair{p[r], p[r + 1]});
    // forward.ckd:201: return dot(as_weights(p), WEIGHT(vt)) * descale
    end_phase();
    f16 vt_part[64];
    FOR(r, 64) if (r % 4 == 0)
      load_transposed<4, 1>(&vt_part[r], vt_buffer + uniform(t_7) * 4352 + lane % 4 * 4 + lane / 4 % 4 * 544 + lane / 16 % 2 * 16 + lane / 32 * 2176 + r % 4 + r / 4 % 4 * 128 + r / 16 * 32);
    end_phase();
    float acc_1[64];
    FOR(r, 64) acc_1[r] = t_18[r];
    FOR(ik, 2) FOR(im, 4) warp_gemm<f16, 32, 32, 16>(&acc_1[im * 16], &vt_part[im * 16 + ik * 8], &converted[ik * 8]);
    // softmax.ckd:36: for step in range(lo, hi, BN):
    FOR(r, 16) scores_1[r] = scores_2[r];
    peak[0] = next_peak[0];
    shift[0] = shift_1[0];
    total[0] = t_21[0];
    FOR(r, 64) acc[r] = acc_1[r];
  }
  if (wave < 4) end_phase();
  // forward.ckd:145: return k[source, g, slots], read(v)
  ck_tile::s_waitcnt<1>();  // kt_buffer
  // forward.ckd:141: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
  ck_tile::s_waitcnt<0>();  // vt_buffer
  // softmax.ckd:36: for step in range(lo, hi, BN):
  float total_1[1];
  total_1[0] = total[0];
  total_1[0] = add_of(with_other_lane<32>(total_1[0]));
  // softmax.ckd:74: return acc * (share / where(total == 0.0, 1.0, total))[:, None], peak + log(total)
  float t_22[1];
  t_22[0] = 1.0f / ((total_1[0] != 0.0f) ? total_1[0] : 1.0f);
  float out[64];
  FOR(r, 64) out[r] = times(acc[r], t_22[0]);
  // forward.ckd:223: o[e, :, q0:q0 + Sq][h, i] = o.dtype(out)
  f16 converted_1[64];
  FOR(r, 64) if (r % 2 == 0) pair_to_f16(&converted_1[r], Pair{out[r], out[r + 1]});
  const auto o_window = window<Layout2, 4>(
      o, u64(u32(e) * o_stride0 + u32(unit) * o_stride1 + u32(first) * o_stride2) * 2, true, Interval(first, 256).below(Nq), o_stride2, Interval(0, 128), wave * 32, 0);
  FOR(r, 64) if (r % 4 == 0)
    store_window<1>(&converted_1[r], moved(o_window, 0, r % 4 + r / 4 * 8));
}

