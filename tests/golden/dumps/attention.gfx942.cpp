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
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 51200 bytes
  auto* const kt_buffer = reinterpret_cast<f16*>(shared + 0);
  auto* const vt_buffer = reinterpret_cast<f16*>(shared + 34816);
  // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
  __builtin_assume(B >= 0);
  __builtin_assume(H >= 0);
  __builtin_assume(Sq >= 0);
  __builtin_assume(Hk >= 0);
  __builtin_assume(Sk >= 0);
  // attention.ckd:11: grid i in range(0, Sq, BM), h in range(H), b in range(B)
  const int t = (Sq + 127) >> 7;
  const int quotient_1 = uniform<int>(are_small(blockIdx.x, t) ? small_quotient(blockIdx.x, t) : u32(blockIdx.x) / u32(t));
  const int program_id = blockIdx.x - quotient_1 * t;
  __builtin_assume(program_id >= 0);
  const int i = program_id * 128;
  const int quotient_2 = uniform<int>(are_small(quotient_1, H) ? small_quotient(quotient_1, H) : u32(quotient_1) / u32(H));
  const int h = quotient_1 - quotient_2 * H;
  __builtin_assume(h >= 0);
  const int t_1 = H * t;
  const int b = quotient_2;
  __builtin_assume(b >= 0);
  // attention.ckd:13: g = h // (H // Hk)
  const int ratio = uniform<int>(are_small(H, Hk) ? small_quotient(H, Hk) : int(quotient<u32>(H, Hk)));
  const int t_2 = ratio;
  const int ratio_1 = uniform<int>(are_small(h, t_2) ? small_quotient(h, t_2) : int(quotient<u32>(h, t_2)));
  const int g = ratio_1;
  // attention.ckd:15: qt = q[b, h, i:i + BM, :]
  const auto q_window = window<Layout0, 8>(
      q, u64(u32(b) * q_stride0 + u32(h) * q_stride1 + u32(i) * q_stride2) * 2, true, Interval(i, 128).below(Sq), q_stride2, Interval(0, 128), wave * 32, 0);
  f16 qt[64];
  FOR(r, 64) if (r % 8 == 0)
    load_window<1>(&qt[r], moved(q_window, 0, r % 8 + r / 8 * 16));
  // attention.ckd:19: end = minimum(Sk, i + BM) if CAUSAL else Sk
  const int end = smaller<int>(Sk, i + 128);
  // attention.ckd:20: for j in range(0, end, BN):
  const int t_3 = (end + 63) >> 6;
  // attention.ckd:14: rows = i + arange(BM)
  int rows[1];
  rows[0] = i + (wave * 32 + lane % 32);
  // attention.ckd:21: kt = k[b, g, j:j + BN, :]
  const int t_4 = smaller<int>(Sk, t_3 * 64);
  const auto k_window = window<Layout1, 2>(
      k, u64(u32(b) * k_stride0 + u32(g) * k_stride1) * 2, g < Hk, Interval(0, 64).below(t_4), k_stride2, Interval(0, 128), wave, 0);
  FOR(r, 32) if (r % 2 == 0)
    copy_window(kt_buffer + wave * 136 + r % 2 + r / 2 * 544, moved(k_window, r / 2 * 4, r % 2));
  // attention.ckd:20: for j in range(0, end, BN):
  float peak[1];
  peak[0] = float_bits(0xff800000);
  float total[1];
  total[0] = 0.0f;
  float acc[64];
  FOR(r, 64) acc[r] = 0.0f;
  opaque_tile(acc);
  #pragma unroll 1
  for (int j_iteration = 0; j_iteration < t_3; ++j_iteration) {
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const int t_5 = j_iteration & 1;
    ck_tile::s_waitcnt<0>();  // kt_buffer
    // attention.ckd:20: for j in range(0, end, BN):
    const int j = j_iteration * 64;
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    const auto v_window = window<Layout2, 8>(
        v, u64(u32(b) * v_stride0 + u32(g) * v_stride1 + (i64(j_iteration) * 64) * v_stride2) * 2, g < Hk, Interval(j, 64).below(Sk), v_stride2, Interval(0, 128), wave % 2 * 32, wave / 2 * 64);
    f16 vt[32];
    FOR(r, 32) if (r % 8 == 0)
      load_window<1>(&vt[r], moved(v_window, r / 8, r % 8));
    // attention.ckd:20: for j in range(0, end, BN):
    const int t_6 = j_iteration + 1;
    const int j_1 = t_6 * 64;
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const int t_7 = t_6 & 1;
    const auto k_window_1 = window<Layout1, 2>(
        k, u64(u32(b) * k_stride0 + u32(g) * k_stride1 + (i64(j_iteration) * 64 + 64) * k_stride2) * 2, g < Hk, Interval(j_1, 64).below(t_4), k_stride2, Interval(0, 128), wave, 0);
    FOR(r, 32) if (r % 2 == 0)
      copy_window(kt_buffer + t_7 * 8704 + wave * 136 + r % 2 + r / 2 * 544, moved(k_window_1, r / 2 * 4, r % 2));
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    sync_shared();
    f16 kt_part[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&kt_part[r], kt_buffer + t_5 * 8704 + lane % 32 * 136 + lane / 32 * 8 + r % 8 + r / 8 % 4 * 16 + r / 32 * 4352);
    f16 qt_1[32];
    FOR(r, 32) qt_1[r] = qt[r];
    float product[32];
    FOR(r, 32) product[r] = zero_in_lanes();
    FOR(ik, 8) FOR(im, 2) warp_gemm<f16, 32, 32, 8>(&product[im * 16], &kt_part[im * 32 + ik * 4], &qt_1[ik * 4]);
    f16 kt_part_1[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&kt_part_1[r], kt_buffer + t_5 * 8704 + lane % 32 * 136 + lane / 32 * 8 + 64 + r % 8 + r / 8 % 4 * 16 + r / 32 * 4352);
    f16 qt_2[32];
    FOR(r, 32) qt_2[r] = qt[32 + r];
    FOR(ik, 8) FOR(im, 2) warp_gemm<f16, 32, 32, 8>(&product[im * 16], &kt_part_1[im * 32 + ik * 4], &qt_2[ik * 4]);
    const bool t_8 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
    const float chosen = t_8 ? scale : 1.0f;
    const int chosen_1 = uniform(t_8 ? (smaller<int>(Sk, i) + int(i < Sk)) : (-2147483647 - 1));
    const bool t_9 = (j + 63) < chosen_1;
    float unscaled_s[32];
    if (t_9) {
      FOR(r, 32) unscaled_s[r] = product[r];
    } else {
      float t_10[32];
      if (t_8) {
        FOR(r, 32) t_10[r] = product[r];
      } else {
        float t_11[32];
        FOR(r, 32) t_11[r] = times(product[r], scale);
        FOR(r, 32) t_10[r] = t_11[r];
      }
      // attention.ckd:23: cols = j + arange(BN)
      int cols[32];
      FOR(r, 32) cols[r] = j + (lane / 32 * 4 + r % 4 + r / 4 * 8);
      // attention.ckd:24: seen = cols[None, :] < Sk
      bool t_12[32];
      FOR(r, 32) t_12[r] = at_most(r % 4 + r / 4 * 8, room(u32(Sk), u32(j_iteration) * 64 + lane / 32 * 4, 1));
      // attention.ckd:26: seen = seen & (cols[None, :] <= rows[:, None])
      bool seen[32];
      FOR(r, 32) seen[r] = bool(t_12[r] & at_most(r % 4 + r / 4 * 8, room(u32(program_id) * 128 + wave * 32 + lane % 32, u32(j_iteration) * 64 + lane / 32 * 4, 0)));
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      float chosen_2[32];
      FOR(r, 32) chosen_2[r] = seen[r] ? t_10[r] : float_bits(0xff800000);
      FOR(r, 32) unscaled_s[r] = chosen_2[r];
    }
    // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
    float maximum[1];
    maximum[0] = neutral();
    FOR(r, 32) maximum[0] = fmaxf(maximum[0], unscaled_s[r]);
    maximum[0] = maximum_of(with_other_lane<32>(maximum[0]));
    float next_peak[1];
    next_peak[0] = fmaxf(peak[0], times(maximum[0], chosen));
    // attention.ckd:2: return where(x == -inf, 0.0, x)
    float chosen_3[1];
    chosen_3[0] = (next_peak[0] != float_bits(0xff800000)) ? next_peak[0] : 0.0f;
    // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
    bool large[1];
    large[0] = is_large(chosen_3[0]);
    float slope[1];
    slope[0] = chosen * 1.442695f;
    float start[1];
    start[0] = -chosen_3[0] * 1.442695f;
    float p[32];
    FOR(r, 32) p[r] = unscaled_s[r];
    if (any_lane(any_of(large))) {
      FOR(r, 32) p[r] = large[0] ? times(p[r], chosen) - chosen_3[0] : p[r];
      FOR(r, 1) if (large[r]) slope[r] = 1.442695f, start[r] = 0.0f;
    }
    FOR(r, 32) if (r % 2 == 0) set_pair(&p[r], fma_pair(Pair{p[r], p[r + 1]}, Pair{slope[0], slope[0]}, Pair{start[0], start[0]}));
    FOR(r, 32) p[r] = power_of_2(p[r]);
    // attention.ckd:30: decay = exp(peak - finite(next_peak))
    float decay[1];
    decay[0] = power_of_2((peak[0] - chosen_3[0]) * 1.442695f);
    // attention.ckd:31: total = total * decay + sum(p, 1)
    Pair halves[1];
    FOR(r, 1) halves[r] = -0.0f;
    FOR(r, 32) if (r % 2 == 0) add_pair(halves[0], Pair{p[r], p[r + 1]});
    float add[1];
    add[0] = add_of(halves[0]);
    float t_13[1];
    t_13[0] = fmaf(total[0], decay[0], add[0]);
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    bool changes[1];
    changes[0] = decay[0] != 1.0f;
    float t_14[64];
    FOR(r, 64) t_14[r] = acc[r];
    if (any_lane(any_of(changes))) {
      FOR(r, 64) if (r % 2 == 0) set_pair(&t_14[r], times_pair(Pair{t_14[r], t_14[r + 1]}, Pair{decay[0], decay[0]}));
    }
    f16 converted[32];
    FOR(r, 32) if (r % 2 == 0) pair_to_f16<false>(&converted[r], Pair{p[r], p[r + 1]});
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    constexpr int order[] = {0, 4, 1, 5, 2, 6, 3, 7};
    FOR(im, 8) { const int r = order[im]; store_vector<4, 8>(swizzled_sum<0x38>(vt_buffer, swizzled<0x30, 5>(swizzled<0x18, 3>(wave % 2 * 32 + wave / 2 * 4096 + lane % 4 * 512 + lane / 4 % 2 * 8 + lane / 8 % 2 * 4 + lane / 16 % 2 * 2048 + lane / 32 * 16)), swizzled<0x30, 5>(swizzled<0x18, 3>(r % 8 * 64 + r / 8))), &vt[r]); }
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    sync_shared();
    f16 vt_part[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&vt_part[r], swizzled_sum<0x38>(vt_buffer, swizzled<0x30, 5>(swizzled<0x18, 3>(lane % 32 * 64 + lane / 32 * 8)), swizzled<0x30, 5>(swizzled<0x18, 3>(r % 8 + r / 8 % 2 * 16 + r / 16 * 2048))));
    f16 converted_1[16];
    FOR(r, 16) converted_1[r] = converted[r];
    FOR(ik, 4) FOR(im, 4) warp_gemm<f16, 32, 32, 8>(&t_14[im * 16], &vt_part[im * 16 + ik * 4], &converted_1[ik * 4]);
    f16 vt_part_1[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&vt_part_1[r], swizzled_sum<0x38>(vt_buffer, swizzled<0x30, 5>(swizzled<0x18, 3>(lane % 32 * 64 + lane / 32 * 8)), swizzled<0x30, 5>(swizzled<0x18, 3>(32 + r % 8 + r / 8 % 2 * 16 + r / 16 * 2048))));
    f16 converted_2[16];
    FOR(r, 16) converted_2[r] = converted[16 + r];
    FOR(ik, 4) FOR(im, 4) warp_gemm<f16, 32, 32, 8>(&t_14[im * 16], &vt_part_1[im * 16 + ik * 4], &converted_2[ik * 4]);
    // attention.ckd:20: for j in range(0, end, BN):
    peak[0] = next_peak[0];
    total[0] = t_13[0];
    FOR(r, 64) acc[r] = t_14[r];
  }
  // attention.ckd:21: kt = k[b, g, j:j + BN, :]
  ck_tile::s_waitcnt<0>();  // kt_buffer
  // attention.ckd:20: for j in range(0, end, BN):
  float total_1[1];
  total_1[0] = total[0];
  total_1[0] = add_of(with_other_lane<32>(total_1[0]));
  // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
  float chosen_4[1];
  chosen_4[0] = (total_1[0] != 0.0f) ? total_1[0] : 1.0f;
  f16 converted_3[64];
  FOR(r, 64) if (r % 2 == 0) pair_to_f16(&converted_3[r], Pair{acc[r] / chosen_4[0], acc[r + 1] / chosen_4[0]});
  const auto o_window = window<Layout3, 4>(
      o, u64(u32(b) * o_stride0 + u32(h) * o_stride1 + u32(i) * o_stride2) * 2, true, Interval(i, 128).below(Sq), o_stride2, Interval(0, 128), wave * 32, 0);
  FOR(r, 64) if (r % 4 == 0)
    store_window<1>(&converted_3[r], moved(o_window, 0, r % 4 + r / 4 * 8));
}

