extern "C" __global__ void __launch_bounds__(64) __attribute__((amdgpu_waves_per_eu(2, 8))) ckd_softmax(
    const float* __restrict__ x,
    float* y,
    i64 x_stride0,
    i64 y_stride0,
    int M,
    int N) {
  const int lane = threadIdx.x % 64;
  const int wave = wave_number() & 0;
  // softmax.ckd:2: kernel softmax[T = f32, tune BM = 4, tune BN = 200](x: T[M, N]) -> (y: T[M, N]):
  __builtin_assume(M >= 0);
  __builtin_assume(N >= 0);
  // softmax.ckd:3: grid i in range(0, M, BM)
  const int t = (M + 3) >> 2;
  const int program_id = blockIdx.x;
  __builtin_assume(program_id >= 0);
  const int i = program_id * 4;
  // softmax.ckd:5: for j in range(0, N, BN):
  const int t_1 = int(quotient<u32>(N + 199, 200));
  float total[4];
  FOR(r, 4) total[r] = 0.0f;
  float peak[4];
  FOR(r, 4) peak[r] = -3e+38f;
  for (int j_iteration = 0; j_iteration < t_1; ++j_iteration) {
    const int j = j_iteration * 200;
    // softmax.ckd:6: s = f32(load(x[i:i + BM, j:j + BN], fill=-inf))
    float s[16];
    FOR(r, 16) if (r % 4 == 0)
      load_global<4, 1>(&s[r], x, i * x_stride0 + j + lane * 4 + (r / 4) * x_stride0 + r % 4, (lane * 4) < 200 && (i + r / 4) < M && (j + lane * 4 + r % 4) < N, float_bits(0xff800000));
    // softmax.ckd:7: next_peak = maximum(peak, max(s, 1))
    bool t_2[4];
    FOR(r, 4) t_2[r] = (lane * 4 + r) < 200;
    float s_1[16];
    FOR(r, 16) s_1[r] = s[r];
    float chosen[16];
    FOR(r, 16) chosen[r] = t_2[r % 4] ? s_1[r] : float_bits(0x7fc00000);
    float maximum[4];
    FOR(r, 4) maximum[r] = neutral();
    FOR(r, 16) maximum[r / 4] = fmaxf(maximum[r / 4], chosen[r]);
    FOR(r, 4) maximum[r] = maximum_of(with_other_lane<1>(maximum[r]));
    FOR(r, 4) maximum[r] = maximum_of(with_other_lane<2>(maximum[r]));
    FOR(r, 4) maximum[r] = maximum_of(with_other_lane<4>(maximum[r]));
    FOR(r, 4) maximum[r] = maximum_of(with_other_lane<8>(maximum[r]));
    FOR(r, 4) maximum[r] = maximum_of(with_other_lane<16>(maximum[r]));
    FOR(r, 4) maximum[r] = maximum_of(with_other_lane<32>(maximum[r]));
    float next_peak[4];
    FOR(r, 4) next_peak[r] = fmaxf(peak[r], maximum[r]);
    // softmax.ckd:8: total = total * exp(peak - next_peak) + sum(exp(s - next_peak[:, None]), 1)
    float t_3[16];
    FOR(r, 16) if (r % 2 == 0) set_pair(&t_3[r], Pair{s[r], s[r + 1]} - Pair{next_peak[r / 4], next_peak[(r + 1) / 4]});
    float t_4[16];
    FOR(r, 16) t_4[r] = power_of_2(t_3[r] * 1.442695f);
    float t_5[16];
    FOR(r, 16) t_5[r] = t_4[r];
    float chosen_1[16];
    FOR(r, 16) chosen_1[r] = t_2[r % 4] ? t_5[r] : (-0.0f);
    Pair halves[4];
    FOR(r, 4) halves[r] = -0.0f;
    FOR(r, 16) if (r % 2 == 0) add_pair(halves[r / 4], Pair{chosen_1[r], chosen_1[r + 1]});
    float add[4];
    FOR(r, 4) add[r] = add_of(halves[r]);
    FOR(r, 4) add[r] = add_of(with_other_lane<1>(add[r]));
    FOR(r, 4) add[r] = add_of(with_other_lane<2>(add[r]));
    FOR(r, 4) add[r] = add_of(with_other_lane<4>(add[r]));
    FOR(r, 4) add[r] = add_of(with_other_lane<8>(add[r]));
    FOR(r, 4) add[r] = add_of(with_other_lane<16>(add[r]));
    FOR(r, 4) add[r] = add_of(with_other_lane<32>(add[r]));
    float total_1[4];
    FOR(r, 4) total_1[r] = fmaf(total[r], power_of_2((peak[r] - next_peak[r]) * 1.442695f), add[r]);
    // softmax.ckd:5: for j in range(0, N, BN):
    FOR(r, 4) total[r] = total_1[r];
    FOR(r, 4) peak[r] = next_peak[r];
  }
  // softmax.ckd:10: for j in range(0, N, BN):
  #pragma unroll 1
  for (int j_iteration_1 = 0; j_iteration_1 < t_1; ++j_iteration_1) {
    const int j_1 = j_iteration_1 * 200;
    // softmax.ckd:11: y[i:i + BM, j:j + BN] = T(exp(f32(x[i:i + BM, j:j + BN]) - peak[:, None]) / total[:, None])
    const auto x_window = window<Layout0, 4>(
        x, u64(u32(i) * x_stride0) * 4, true, Interval(i, 4).below(M), x_stride0, Interval(j_1, 200).below(N), 0, 0);
    float x_tile[16];
    FOR(r, 16) if (r % 4 == 0)
      load_window<1>(&x_tile[r], moved(x_window, r / 4, r % 4, Interval(j_1, 200).below(N).holds(lane * 4 + r % 4)));
    float t_6[16];
    FOR(r, 16) if (r % 2 == 0) set_pair(&t_6[r], Pair{x_tile[r], x_tile[r + 1]} - Pair{peak[r / 4], peak[(r + 1) / 4]});
    float t_7[16];
    FOR(r, 16) t_7[r] = power_of_2(t_6[r] * 1.442695f) / total[r / 4];
    __syncthreads();
    const auto y_window = window<Layout0, 4>(
        y, u64(u32(i) * y_stride0) * 4, true, Interval(i, 4).below(M), y_stride0, Interval(j_1, 200).below(N), 0, 0);
    FOR(r, 16) if (r % 4 == 0)
      store_window<1>(&t_7[r], moved(y_window, r / 4, r % 4, Interval(j_1, 200).below(N).holds(lane * 4 + r % 4)));
  }
}

