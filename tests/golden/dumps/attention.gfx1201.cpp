extern "C" __global__ void __launch_bounds__(128) __attribute__((amdgpu_waves_per_eu(2, 7))) ckd_attention(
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
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 17408 bytes
  auto* const kt_buffer = reinterpret_cast<f16*>(shared + 0);
  auto* const vt_buffer = reinterpret_cast<f16*>(shared + 9216);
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
      q, u64(u32(b) * q_stride0 + u32(h) * q_stride1 + u32(i) * q_stride2) * 2, true, Interval(i, 128).below(Sq), q_stride2, Interval(0, 64), wave * 16, 0);
  f16 qt[64];
  FOR(r, 64) if (r % 8 == 0)
    load_window<1>(&qt[r], moved(q_window, r / 32 * 64, r % 8 + r / 8 % 4 * 16));
  // attention.ckd:20: for j in range(0, end, BN):
  const int t_3 = (Sk + 63) >> 6;
  // attention.ckd:21: kt = k[b, g, j:j + BN, :]
  const int t_4 = smaller<int>(Sk, t_3 * 64);
  const auto k_window = window<Layout1, 8>(
      k, u64(u32(b) * k_stride0 + u32(g) * k_stride1) * 2, g < Hk, Interval(0, 64).below(t_4), k_stride2, Interval(0, 64), wave * 4, 0);
  f16 kt[32];
  FOR(r, 32) if (r % 8 == 0)
    load_window<1>(&kt[r], moved(k_window, r / 8 * 16, r % 8));
  // attention.ckd:20: for j in range(0, end, BN):
  f16 kt_1[32];
  FOR(r, 32) kt_1[r] = kt[r];
  float peak[2];
  FOR(r, 2) peak[r] = float_bits(0xff800000);
  float total[2];
  FOR(r, 2) total[r] = 0.0f;
  float acc[64];
  FOR(r, 64) acc[r] = 0.0f;
  opaque_tile(acc);
  u32 kt_1_words[16];
  to_words(kt_1_words, kt_1);
  #pragma unroll 1
  for (int j_iteration = 0; j_iteration < t_3; ++j_iteration) {
    from_words(kt_1, kt_1_words);
    const int j = j_iteration * 64;
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    const auto v_window = window<Layout2, 8>(
        v, u64(u32(b) * v_stride0 + u32(g) * v_stride1 + (i64(j_iteration) * 64) * v_stride2) * 2, g < Hk, Interval(j, 64).below(Sk), v_stride2, Interval(0, 64), wave * 16, 0);
    f16 vt[32];
    FOR(r, 32) if (r % 8 == 0)
      load_window<1>(&vt[r], moved(v_window, r / 8, r % 8));
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    FOR(r, 32) if (r % 8 == 0)
      store_vector<8, 1>(kt_buffer + wave * 288 + lane % 8 * 8 + lane / 8 * 72 + r % 8 + r / 8 * 1152, &kt_1[r]);
    // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
    sync_shared();
    f16 kt_part[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&kt_part[r], kt_buffer + lane % 16 * 72 + lane / 16 * 8 + r % 8 + r / 8 % 2 * 16 + r / 16 * 1152);
    f16 qt_1[32];
    FOR(r, 32) qt_1[r] = qt[r % 16 + r / 16 * 32];
    float product[64];
    FOR(r, 64) product[r] = zero_in_lanes();
    FOR(ik, 2) FOR(jn, 2) FOR(im, 4) warp_gemm<f16, 16, 16, 16>(&product[jn * 32 + im * 8], &kt_part[im * 16 + ik * 8], &qt_1[jn * 16 + ik * 8]);
    FOR(r, 8) keep_here(product[r * 8]);
    f16 kt_part_1[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&kt_part_1[r], kt_buffer + lane % 16 * 72 + lane / 16 * 8 + 32 + r % 8 + r / 8 % 2 * 16 + r / 16 * 1152);
    f16 qt_2[32];
    FOR(r, 32) qt_2[r] = qt[16 + r % 16 + r / 16 * 32];
    FOR(ik, 2) FOR(jn, 2) FOR(im, 4) warp_gemm<f16, 16, 16, 16>(&product[jn * 32 + im * 8], &kt_part_1[im * 16 + ik * 8], &qt_2[jn * 16 + ik * 8]);
    FOR(r, 8) keep_here(product[r * 8]);
    const bool t_5 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
    const float chosen = t_5 ? scale : 1.0f;
    const int chosen_1 = uniform(t_5 ? Sk : (-2147483647 - 1));
    const bool t_6 = (j + 63) < chosen_1;
    float unscaled_s[64];
    if (t_6) {
      FOR(r, 64) unscaled_s[r] = product[r];
    } else {
      float t_7[64];
      if (t_5) {
        FOR(r, 64) t_7[r] = product[r];
      } else {
        float t_8[64];
        FOR(r, 64) t_8[r] = times(product[r], scale);
        FOR(r, 64) t_7[r] = t_8[r];
      }
      // attention.ckd:23: cols = j + arange(BN)
      int cols[32];
      FOR(r, 32) cols[r] = j + (lane / 16 * 8 + r % 8 + r / 8 * 16);
      // attention.ckd:24: seen = cols[None, :] < Sk
      bool t_9[32];
      FOR(r, 32) t_9[r] = at_most(r % 8 + r / 8 * 16, room(u32(Sk), u32(j_iteration) * 64 + lane / 16 * 8, 1));
      // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
      float chosen_2[64];
      FOR(r, 64) chosen_2[r] = t_9[r % 32] ? t_7[r] : float_bits(0xff800000);
      FOR(r, 64) unscaled_s[r] = chosen_2[r];
    }
    // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
    float maximum[2];
    FOR(r, 2) maximum[r] = neutral();
    FOR(r, 64) maximum[r / 32] = fmaxf(maximum[r / 32], unscaled_s[r]);
    FOR(r, 2) maximum[r] = maximum_of(with_other_lane<16>(maximum[r]));
    float next_peak[2];
    FOR(r, 2) next_peak[r] = fmaxf(peak[r], times(maximum[r], chosen));
    // attention.ckd:2: return where(x == -inf, 0.0, x)
    float chosen_3[2];
    FOR(r, 2) chosen_3[r] = (next_peak[r] != float_bits(0xff800000)) ? next_peak[r] : 0.0f;
    // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
    bool large[2];
    FOR(r, 2) large[r] = is_large(chosen_3[r]);
    float slope[2];
    FOR(r, 2) slope[r] = chosen * 1.442695f;
    float start[2];
    FOR(r, 2) start[r] = -chosen_3[r] * 1.442695f;
    float p[64];
    FOR(r, 64) p[r] = unscaled_s[r];
    if (any_lane(any_of(large))) {
      FOR(r, 64) p[r] = large[r / 32] ? times(p[r], chosen) - chosen_3[r / 32] : p[r];
      FOR(r, 2) if (large[r]) slope[r] = 1.442695f, start[r] = 0.0f;
    }
    FOR(r, 64) p[r] = power_of_2(fmaf(p[r], slope[r / 32], start[r / 32]));
    // attention.ckd:30: decay = exp(peak - finite(next_peak))
    float decay[2];
    FOR(r, 2) decay[r] = power_of_2((peak[r] - chosen_3[r]) * 1.442695f);
    // attention.ckd:31: total = total * decay + sum(p, 1)
    Pair halves[2];
    FOR(r, 2) halves[r] = -0.0f;
    FOR(r, 64) if (r % 2 == 0) add_pair(halves[r / 32], Pair{p[r], p[r + 1]});
    float add[2];
    FOR(r, 2) add[r] = add_of(halves[r]);
    FOR(r, 2) keep_here(add[r]);
    float t_10[2];
    FOR(r, 2) t_10[r] = fmaf(total[r], decay[r], add[r]);
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    bool changes[2];
    FOR(r, 2) changes[r] = decay[r] != 1.0f;
    float t_11[64];
    FOR(r, 64) t_11[r] = acc[r];
    if (any_lane(any_of(changes))) {
      FOR(r, 64) t_11[r] = times(t_11[r], decay[r / 32]);
    }
    f16 converted[64];
    FOR(r, 64) if (r % 2 == 0) pair_to_f16<false>(&converted[r], Pair{p[r], p[r + 1]});
    // attention.ckd:22: vt = v[b, g, j:j + BN, :]
    constexpr int order[] = {0, 1, 2, 3, 4, 5, 6, 7};
    FOR(im, 8) { const int r = order[im]; store_vector<4, 8>(swizzled_sum<0x38>(vt_buffer, swizzled<0x30, 5>(swizzled<0x38, 3>(wave * 16 + lane % 4 * 512 + lane / 4 % 4 * 4 + lane / 16 * 2048)), swizzled<0x30, 5>(swizzled<0x38, 3>(r % 8 * 64 + r / 8))), &vt[r]); }
    // attention.ckd:20: for j in range(0, end, BN):
    const int j_1 = (j_iteration + 1) * 64;
    // attention.ckd:21: kt = k[b, g, j:j + BN, :]
    const auto k_window_1 = window<Layout1, 8>(
        k, u64(u32(b) * k_stride0 + u32(g) * k_stride1 + (i64(j_iteration) * 64 + 64) * k_stride2) * 2, g < Hk, Interval(j_1, 64).below(t_4), k_stride2, Interval(0, 64), wave * 4, 0);
    f16 kt_2[32];
    FOR(r, 32) if (r % 8 == 0)
      load_window<1>(&kt_2[r], moved(k_window_1, r / 8 * 16, r % 8));
    // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
    sync_shared();
    f16 vt_part[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&vt_part[r], swizzled_sum<0x38>(vt_buffer, swizzled<0x30, 5>(swizzled<0x38, 3>(lane % 16 * 64 + lane / 16 * 8)), swizzled<0x30, 5>(swizzled<0x38, 3>(r % 8 + r / 8 % 2 * 16 + r / 16 * 1024))));
    f16 converted_1[32];
    FOR(r, 32) converted_1[r] = converted[r % 16 + r / 16 * 32];
    FOR(ik, 2) FOR(jn, 2) FOR(im, 4) warp_gemm<f16, 16, 16, 16>(&t_11[jn * 32 + im * 8], &vt_part[im * 16 + ik * 8], &converted_1[jn * 16 + ik * 8]);
    FOR(r, 8) keep_here(t_11[r * 8]);
    f16 vt_part_1[64];
    FOR(r, 64) if (r % 8 == 0)
      load_vector<8, 1>(&vt_part_1[r], swizzled_sum<0x38>(vt_buffer, swizzled<0x30, 5>(swizzled<0x38, 3>(lane % 16 * 64 + lane / 16 * 8)), swizzled<0x30, 5>(swizzled<0x38, 3>(32 + r % 8 + r / 8 % 2 * 16 + r / 16 * 1024))));
    f16 converted_2[32];
    FOR(r, 32) converted_2[r] = converted[16 + r % 16 + r / 16 * 32];
    FOR(ik, 2) FOR(jn, 2) FOR(im, 4) warp_gemm<f16, 16, 16, 16>(&t_11[jn * 32 + im * 8], &vt_part_1[im * 16 + ik * 8], &converted_2[jn * 16 + ik * 8]);
    FOR(r, 8) keep_here(t_11[r * 8]);
    // attention.ckd:20: for j in range(0, end, BN):
    FOR(r, 32) kt_1[r] = kt_2[r];
    FOR(r, 2) peak[r] = next_peak[r];
    FOR(r, 2) total[r] = t_10[r];
    FOR(r, 64) acc[r] = t_11[r];
    to_words(kt_1_words, kt_1);
  }
  from_words(kt_1, kt_1_words);
  float total_1[2];
  FOR(r, 2) total_1[r] = total[r];
  FOR(r, 2) total_1[r] = add_of(with_other_lane<16>(total_1[r]));
  // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
  float chosen_4[2];
  FOR(r, 2) chosen_4[r] = (total_1[r] != 0.0f) ? total_1[r] : 1.0f;
  f16 converted_3[64];
  FOR(r, 64) if (r % 2 == 0) pair_to_f16(&converted_3[r], Pair{acc[r] / chosen_4[r / 32], acc[r + 1] / chosen_4[(r + 1) / 32]});
  const auto o_window = window<Layout0, 8>(
      o, u64(u32(b) * o_stride0 + u32(h) * o_stride1 + u32(i) * o_stride2) * 2, true, Interval(i, 128).below(Sq), o_stride2, Interval(0, 64), wave * 16, 0);
  FOR(r, 64) if (r % 8 == 0)
    store_window<1>(&converted_3[r], moved(o_window, r / 32 * 64, r % 8 + r / 8 % 4 * 16));
}

