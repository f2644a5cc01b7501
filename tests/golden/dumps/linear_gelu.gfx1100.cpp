extern "C" __global__ void __launch_bounds__(128) __attribute__((amdgpu_waves_per_eu(2, 7))) ckd_linear_gelu(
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
  extern __shared__ __attribute__((aligned(16))) char shared[];  // 17920 bytes
  auto* const x_buffer = reinterpret_cast<bf16*>(shared + 10752);
  auto* const weight_buffer = reinterpret_cast<bf16*>(shared + 0);
  auto* const scratch_buffer = reinterpret_cast<bf16*>(shared + 0);
  // linear_gelu.ckd:5: kernel linear_gelu[T = bf16, tune BM = 64, tune BN = 96, tune BK = 48](
  __builtin_assume(M >= 0);
  __builtin_assume(K >= 0);
  __builtin_assume(N >= 0);
  // linear_gelu.ckd:8: grid j in range(0, N, BN), i in range(0, M, BM)
  const int t = int(quotient<u32>(N + 95, 96));
  const int quotient_1 = uniform<int>(are_small(blockIdx.x, t) ? small_quotient(blockIdx.x, t) : u32(blockIdx.x) / u32(t));
  const int program_id = blockIdx.x - quotient_1 * t;
  __builtin_assume(program_id >= 0);
  const int j = program_id * 96;
  const int t_1 = (M + 63) >> 6;
  const int program_id_1 = quotient_1;
  __builtin_assume(program_id_1 >= 0);
  const int i = program_id_1 * 64;
  // linear_gelu.ckd:10: for k in range(0, K, BK):
  const int t_2 = int(quotient<u32>(K + 47, 48));
  // linear_gelu.ckd:11: acc += dot(x[i:i + BM, k:k + BK], weight[j:j + BN, k:k + BK].T)
  const int t_3 = smaller<int>(K, t_2 * 48);
  const auto x_window = window<Layout0, 8>(
      x, u64(u32(i) * x_stride0) * 2, true, Interval(i, 64).below(M), x_stride0, Interval(0, 48).below(t_3), wave * 16, 0);
  bf16 x_tile[24];
  FOR(r, 24) if (r % 8 == 0)
    load_window<1>(&x_tile[r], moved(x_window, 0, r % 8 + r / 8 * 16, Interval(0, 48).below(t_3).holds(lane % 2 * 8 + r % 8 + r / 8 * 16)));
  const auto weight_window = window<Layout1, 8>(
      weight, u64(u32(j) * weight_stride0) * 2, true, Interval(j, 96).below(N), weight_stride0, Interval(0, 48).below(t_3), wave * 4, 0);
  bf16 weight_tile[48];
  FOR(r, 48) if (r % 8 == 0)
    load_window<1>(&weight_tile[r], moved(weight_window, r / 8 * 16, r % 8, Interval(0, 48).below(t_3).holds(lane % 8 * 8 + r % 8)));
  // linear_gelu.ckd:10: for k in range(0, K, BK):
  bf16 t_4[24];
  FOR(r, 24) t_4[r] = x_tile[r];
  bf16 t_5[48];
  FOR(r, 48) t_5[r] = weight_tile[r];
  float acc[48];
  FOR(r, 48) acc[r] = 0.0f;
  opaque_tile(acc);
  u32 t_4_words[12];
  u32 t_5_words[24];
  to_words(t_4_words, t_4);
  to_words(t_5_words, t_5);
  #pragma unroll 1
  for (int k_iteration = 0; k_iteration < t_2; ++k_iteration) {
    from_words(t_4, t_4_words);
    from_words(t_5, t_5_words);
    // linear_gelu.ckd:11: acc += dot(x[i:i + BM, k:k + BK], weight[j:j + BN, k:k + BK].T)
    sync_shared();
    FOR(r, 24) if (r % 8 == 0)
      store_vector<8, 1>(x_buffer + wave * 896 + lane % 2 * 8 + lane / 2 * 56 + r % 8 + r / 8 * 16, &t_4[r]);
    FOR(r, 48) if (r % 8 == 0)
      if ((lane % 8 * 8) < 48) store_vector<8, 1>(weight_buffer + (lane % 8 * 8 + r % 8) % 48 + (wave * 4 + lane / 8 + r / 8 * 16) % 96 * 56, &t_5[r]);
    // linear_gelu.ckd:10: for k in range(0, K, BK):
    const int k = (k_iteration + 1) * 48;
    // linear_gelu.ckd:11: acc += dot(x[i:i + BM, k:k + BK], weight[j:j + BN, k:k + BK].T)
    const auto x_window_1 = window<Layout0, 8>(
        x, u64(u32(i) * x_stride0) * 2, true, Interval(i, 64).below(M), x_stride0, Interval(k, 48).below(t_3), wave * 16, 0);
    bf16 x_tile_1[24];
    FOR(r, 24) if (r % 8 == 0)
      load_window<1>(&x_tile_1[r], moved(x_window_1, 0, r % 8 + r / 8 * 16, Interval(k, 48).below(t_3).holds(lane % 2 * 8 + r % 8 + r / 8 * 16)));
    const auto weight_window_1 = window<Layout1, 8>(
        weight, u64(u32(j) * weight_stride0) * 2, true, Interval(j, 96).below(N), weight_stride0, Interval(k, 48).below(t_3), wave * 4, 0);
    bf16 weight_tile_1[48];
    FOR(r, 48) if (r % 8 == 0)
      load_window<1>(&weight_tile_1[r], moved(weight_window_1, r / 8 * 16, r % 8, Interval(k, 48).below(t_3).holds(lane % 8 * 8 + r % 8)));
    sync_shared();
    bf16 x_part[32];
    FOR(r, 32) if (r % 8 == 0)
      load_vector<8, 1>(&x_part[r], x_buffer + wave % 2 * 896 + lane % 16 * 56 + r % 16 + r / 16 * 1792);
    bf16 weight_part[48];
    FOR(r, 48) if (r % 8 == 0)
      load_vector<8, 1>(&weight_part[r], weight_buffer + wave / 2 * 896 + lane % 16 * 56 + r % 16 + r / 16 * 1792);
    float acc_1[48];
    FOR(r, 48) acc_1[r] = acc[r];
    FOR(jn, 3) FOR(im, 2) warp_gemm<bf16, 16, 16, 16>(&acc_1[jn * 16 + im * 8], &x_part[im * 16], &weight_part[jn * 16]);
    FOR(r, 6) keep_here(acc_1[r * 8]);
    bf16 x_part_1[32];
    FOR(r, 32) if (r % 8 == 0)
      load_vector<8, 1>(&x_part_1[r], x_buffer + wave % 2 * 896 + lane % 16 * 56 + 16 + r % 16 + r / 16 * 1792);
    bf16 weight_part_1[48];
    FOR(r, 48) if (r % 8 == 0)
      load_vector<8, 1>(&weight_part_1[r], weight_buffer + wave / 2 * 896 + lane % 16 * 56 + 16 + r % 16 + r / 16 * 1792);
    FOR(jn, 3) FOR(im, 2) warp_gemm<bf16, 16, 16, 16>(&acc_1[jn * 16 + im * 8], &x_part_1[im * 16], &weight_part_1[jn * 16]);
    FOR(r, 6) keep_here(acc_1[r * 8]);
    bf16 x_part_2[32];
    FOR(r, 32) if (r % 8 == 0)
      load_vector<8, 1>(&x_part_2[r], x_buffer + wave % 2 * 896 + lane % 16 * 56 + 32 + r % 16 + r / 16 * 1792);
    bf16 weight_part_2[48];
    FOR(r, 48) if (r % 8 == 0)
      load_vector<8, 1>(&weight_part_2[r], weight_buffer + wave / 2 * 896 + lane % 16 * 56 + 32 + r % 16 + r / 16 * 1792);
    FOR(jn, 3) FOR(im, 2) warp_gemm<bf16, 16, 16, 16>(&acc_1[jn * 16 + im * 8], &x_part_2[im * 16], &weight_part_2[jn * 16]);
    FOR(r, 6) keep_here(acc_1[r * 8]);
    // linear_gelu.ckd:10: for k in range(0, K, BK):
    FOR(r, 24) t_4[r] = x_tile_1[r];
    FOR(r, 48) t_5[r] = weight_tile_1[r];
    FOR(r, 48) acc[r] = acc_1[r];
    to_words(t_4_words, t_4);
    to_words(t_5_words, t_5);
  }
  from_words(t_4, t_4_words);
  from_words(t_5, t_5_words);
  // linear_gelu.ckd:12: out = gelu(acc + bias[j:j + BN][None, :])
  const auto bias_window = window<Layout2, 1>(
      bias, u64(0) * 4, true, Interval(0, 1), Interval(j, 96).below(N).count, Interval(j, 96).below(N), 0, wave / 2 * 16);
  float bias_tile[3];
  FOR(r, 3)
    load_window<1>(&bias_tile[r], moved(bias_window, 0, r * 32));
  float x_1[48];
  FOR(r, 48) x_1[r] = acc[r] + bias_tile[r / 16];
  // linear_gelu.ckd:3: return 0.5 * x * (1.0 + erf(x * 0.7071068))
  float out[48];
  FOR(r, 48) out[r] = times(times(0.5f, x_1[r]), 1.0f + erff(times(x_1[r], 0.7071068f)));
  // linear_gelu.ckd:15: y[i:i + BM, j:j + BN] = T(out)
  bf16 converted[48];
  FOR(r, 48) if (r % 2 == 0) pair_to_bf16(&converted[r], Pair{out[r], out[r + 1]});
  sync_shared();
  FOR(r, 48)
    store_vector<1, 1>(scratch_buffer + wave % 2 * 1536 + wave / 2 * 16 + lane % 16 + lane / 16 * 96 + r % 8 * 192 + r / 8 % 2 * 3072 + r / 16 * 32, &converted[r]);
  sync_shared();
  bf16 scratch_part[48];
  FOR(r, 48) if (r % 8 == 0)
    load_vector<8, 1>(&scratch_part[r], scratch_buffer + wave * 768 + lane % 4 * 8 + lane / 4 * 96 + r % 8 + r / 8 % 3 * 32 + r / 24 * 3072);
  const auto y_window = window<Layout3, 8>(
      y, u64(u32(i) * y_stride0) * 2, true, Interval(i, 64).below(M), y_stride0, Interval(j, 96).below(N), wave * 8, 0);
  FOR(r, 48) if (r % 8 == 0)
    store_window<1>(&scratch_part[r], moved(y_window, r / 24 * 32, r % 8 + r / 8 % 3 * 32, Interval(j, 96).below(N).holds(lane % 4 * 8 + r % 8 + r / 8 % 3 * 32)));
}

