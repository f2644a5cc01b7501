extern "C" __global__ void __launch_bounds__(256) ckd_transpose(
    const f16* x,
    f16* y,
    i64 x_stride0,
    i64 y_stride0,
    int M,
    int N) {
  const int lane = threadIdx.x % 32;
  const int wave = wave_number() & 7;
  char* const shared = checked_shared_memory();
  wait_for_prior_launch();
  auto* const scratch_buffer = reinterpret_cast<f16*>(shared + 0);
  // transpose.ckd:3: grid j in range(0, N, BN), i in range(0, M, BM)
  const int ratio = int(quotient<u32>(N + 79, 80));
  const int program_id = blockIdx.x % u32(ratio);
  const int j = program_id * 80;
  const int ratio_1 = (M + 63) >> 6;
  const int program_id_1 = blockIdx.x / u32(ratio);
  const int i = program_id_1 * 64;
  // transpose.ckd:4: y[j:j + BN, i:i + BM] = x[i:i + BM, j:j + BN].T
  f16 x_tile[24];
  FOR(r, 24) if (r % 8 == 0)
    load_global<8, 1>(&x_tile[r], x, (i + wave * 8 + lane / 4) * x_stride0 + j + lane % 4 * 8 + r % 8 + r / 8 * 32,
      (lane % 4 * 8 + r % 8 + r / 8 * 32) < 80 && (i + wave * 8 + lane / 4) < M
      && (j + lane % 4 * 8 + r % 8 + r / 8 * 32) < N, reinterpret<f16>(u16(0x0)));
  FOR(r, 24)
    if ((lane % 4 * 8 + r % 8 + r / 8 * 32) < 80) store_vector<1,
      1>(scratch_buffer + wave * 8 + lane % 4 * 584 + lane / 4 + r % 8 * 72 + r / 8 * 2336, &x_tile[r]);
  synchronize<256>();
  f16 scratch_part[24];
  FOR(r, 24) if (r % 8 == 0)
    load_vector<8, 1>(&scratch_part[r], scratch_buffer + wave % 2 * 288 + wave / 2 * 584 + lane % 8 * 8 + lane / 8 * 72
      + r % 8 + r / 8 * 2336);
  FOR(r, 24) if (r % 8 == 0)
    if ((wave * 4 + lane / 8 + r / 8 * 32) < 80 && (j + wave * 4 + lane / 8 + r / 8 * 32) < N
      && (i + lane % 8 * 8 + r % 8) < M) store_global<8,
      1>(&y[(j + wave * 4 + lane / 8) * y_stride0 + i + lane % 8 * 8 + (r / 8 * 32) * y_stride0 + r % 8],
      &scratch_part[r]);
}

