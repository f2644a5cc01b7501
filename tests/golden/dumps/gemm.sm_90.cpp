extern "C" __global__ void __launch_bounds__(384, 1) ckd_gemm(
    const __grid_constant__ TensorMap a_map,
    const __grid_constant__ TensorMap b_map,
    const __grid_constant__ TensorMap c_map,
    f16* c,
    u32* counter,
    i64 c_stride0,
    i64 c_stride1,
    i64 c_stride2,
    int M,
    int N,
    int F,
    int E,
    int K,
    int G,
    float scale) {
  const int lane = threadIdx.x % 32;
  const int wave = wave_number() & 15;
  char* const shared = checked_shared_memory();
  Mbarriers<4> at_full{shared_address(shared) + 229376, 0};
  Mbarriers<4> bt_full{shared_address(shared) + 229408, 0};
  Mbarriers<4> at_free{shared_address(shared) + 229440, ~0u};
  Mbarriers<4> bt_free{shared_address(shared) + 229472, ~0u};
  TileScheduler tile_scheduler(shared_address(shared) + 229504);
  const SubtileGuard subtile_guard;
  prefetch_tensor_maps(a_map, b_map, c_map);
  if (threadIdx.x == 0) {
    at_full.create(1);
    bt_full.create(1);
    at_free.create(8);
    bt_free.create(8);
    tile_scheduler.create(8);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_prior_launch();
  auto* const at_buffer = reinterpret_cast<f16*>(shared + 131072);
  auto* const bt_buffer = reinterpret_cast<f16*>(shared + 0);
  auto* const epilogue_buffer_buffer = reinterpret_cast<u8*>(shared + 196608);
  // gemm.ckd:31: kernel gemm[
  if (wave >= 8) {
    give_up_registers<24>();
    if (wave == 8 && elected()) {
      const int rows = (M + 127) >> 7;
      const int columns = (N + 255) >> 8;
      const int t = rows * columns;
      const int t_1 = (t * F) * E;
      // gemm.ckd:116: c[e, f, :end][i:i + BM, j:j + BN] = OUT(result)
      #pragma unroll 1
      for (u32 linear_id = blockIdx.x; linear_id < u32(t_1); linear_id = tile_scheduler.draw(counter, t_1)) {
        // gemm.ckd:58: grid cell in range(rows * columns), part in range(splits), f in range(F), e in range(E)
        const int cell = linear_id % u32(t);
        const int part = linear_id / u32(t) % u32(1);
        const int f = linear_id / u32(t) % u32(F);
        const int t_2 = F * t;
        const int e = linear_id / u32(t_2);
        // gemm.ckd:8: top, within = cell // (BAND * columns) * BAND, cell % (BAND * columns)
        const int t_3 = 8 * columns;
        const int top = int(quotient<u32>(cell, t_3)) * 8;
        const int within_1 = int(leftover<u32>(cell, t_3));
        // gemm.ckd:9: height = minimum(BAND, rows - top)
        const int height = smaller<int>(8, rows - top);
        // gemm.ckd:10: return top + within % height, within // height
        const int row = top + floor_mod<int>(within_1, height);
        const int column = floor_div<int>(within_1, height);
        // gemm.ckd:60: g, i, j, end = f, row * BM, column * BN, M
        const int i = row * 128;
        const int j = column * 256;
        // gemm.ckd:101: depth, halves = cdiv(cdiv(K, BK), splits) * BK, 1 if NIBBLE is None else 2
        const int depth = ((K + 63) >> 6) * 64;
        // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
        const int t_4 = part * depth;
        const int t_5 = larger<int>(((smaller<int>((part + 1) * depth, K) - t_4) + 63) >> 6, 0);
        #pragma unroll 1
        for (int k_iteration = 0; k_iteration < t_5; ++k_iteration) {
          const int k = t_4 + (k_iteration * 64);
          // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
          const int at_stage = at_full.next_stage();
          at_free.wait(at_stage);
          at_full.expect(at_stage, 16384);
          tma_load_4d(at_buffer + at_stage * 8192, a_map, at_full.of(at_stage), k, i, f, e);
          // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
          const int bt_stage = bt_full.next_stage();
          bt_free.wait(bt_stage);
          bt_full.expect(bt_stage, 32768);
          FOR(jn, 4) tma_load_4d(bt_buffer + bt_stage * 16384 + jn * 4096, b_map, bt_full.of(bt_stage), j + jn * 64, k,
              f, e);
        }
      }
    }
  } else {
    // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
    take_registers<240>();
    // gemm.ckd:31: kernel gemm[
    const int rows_1 = (M + 127) >> 7;
    const int columns_1 = (N + 255) >> 8;
    const int t_6 = rows_1 * columns_1;
    const int t_7 = (t_6 * F) * E;
    // gemm.ckd:116: c[e, f, :end][i:i + BM, j:j + BN] = OUT(result)
    #pragma unroll 1
    for (u32 linear_id_1 = blockIdx.x; linear_id_1 < u32(t_7); linear_id_1 = tile_scheduler.receive(lane)) {
      // gemm.ckd:58: grid cell in range(rows * columns), part in range(splits), f in range(F), e in range(E)
      const int cell_1 = linear_id_1 % u32(t_6);
      const int part_1 = linear_id_1 / u32(t_6) % u32(1);
      const int f_1 = linear_id_1 / u32(t_6) % u32(F);
      const int t_8 = F * t_6;
      const int e_1 = linear_id_1 / u32(t_8);
      // gemm.ckd:8: top, within = cell // (BAND * columns) * BAND, cell % (BAND * columns)
      const int t_9 = 8 * columns_1;
      const int top_1 = int(quotient<u32>(cell_1, t_9)) * 8;
      const int within_2 = int(leftover<u32>(cell_1, t_9));
      // gemm.ckd:9: height = minimum(BAND, rows - top)
      const int height_1 = smaller<int>(8, rows_1 - top_1);
      // gemm.ckd:10: return top + within % height, within // height
      const int row_1 = top_1 + floor_mod<int>(within_2, height_1);
      const int column_1 = floor_div<int>(within_2, height_1);
      // gemm.ckd:60: g, i, j, end = f, row * BM, column * BN, M
      const int i_1 = row_1 * 128;
      const int j_1 = column_1 * 256;
      // gemm.ckd:101: depth, halves = cdiv(cdiv(K, BK), splits) * BK, 1 if NIBBLE is None else 2
      const int depth_1 = ((K + 63) >> 6) * 64;
      // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
      const int t_10 = larger<int>(((smaller<int>((part_1 + 1) * depth_1, K) - (part_1 * depth_1)) + 63) >> 6, 0);
      int at_stage_1 = 0;
      int bt_stage_1 = 0;
      float acc[128];
      FOR(r, 128) acc[r] = 0.0f;
      #pragma unroll 1
      for (int k_iteration_1 = 0; k_iteration_1 < t_10; ++k_iteration_1) {
        // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
        const int at_stage_2 = at_full.next_stage();
        // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
        const int bt_stage_2 = bt_full.next_stage();
        // gemm.ckd:104: at = a[e, f, i:i + BM, k:k + BK]
        at_full.wait(at_stage_2);
        // gemm.ckd:105: bt = b[e, g, k // halves:k // halves + BK // halves, j:j + BN]
        bt_full.wait(bt_stage_2);
        // gemm.ckd:95: return dot(at, bt, total)
        const Panels<128, 16384> at_matrix(at_buffer + at_stage_2 * 8192 + (wave / 4 % 2) * 4096);
        const Panels<128, 8192> bt_matrix(bt_buffer + bt_stage_2 * 16384);
        pin(acc); wgmma_fence();
        FOR(ik, 4) wgmma_n256_f16_ss01(&acc[0], at_matrix.at(ik * 32), bt_matrix.at(ik * 2048), true);
        wgmma_commit();
        wgmma_wait<1>(); pin(acc);
        const bool t_11 = 0 < k_iteration_1;
        at_free.arrive_if(lane == 0 && t_11, at_stage_1);
        bt_free.arrive_if(lane == 0 && t_11, bt_stage_1);
        // gemm.ckd:103: for k in range(part * depth, minimum((part + 1) * depth, K), BK):
        at_stage_1 = at_stage_2;
        bt_stage_1 = bt_stage_2;
      }
      // gemm.ckd:95: return dot(at, bt, total)
      wgmma_wait<0>(); pin(acc);
      const bool t_12 = 0 < t_10;
      at_free.arrive_if(lane == 0 && t_12, at_stage_1);
      bt_free.arrive_if(lane == 0 && t_12, bt_stage_1);
      // gemm.ckd:108: result = acc if OUT == i32 else (acc if BLOCKS else scaled(acc, 0)) * scale
      float result[128];
      FOR(r, 128) result[r] = times(acc[r], scale);
      // gemm.ckd:116: c[e, f, :end][i:i + BM, j:j + BN] = OUT(result)
      f16 result_f16[128];
      FOR(r, 64) pair_to_f16(&result_f16[2 * r], result[2 * r], result[2 * r + 1]);
      const bool t_13 = bool(bool((i_1 < M) & (j_1 < N)) & bool((0 <= i_1) & (0 <= j_1)));
      if (t_13) {
        FOR(im, 4) {
          if (im == 0) wait_for_subtiles<0>(); else wait_for_subtiles<1>();
          FOR(jn, 4) if (jn / 1 == im) fill_subtile<128>(shared_address(epilogue_buffer_buffer) + wave * 2048
              + jn % 2 * 16384, &result_f16[jn * 32], lane);
          fence_async_proxy(); __syncwarp();
          FOR(jn, 4) if (jn / 1 == im) tma_store_4d(c_map, shared_address(epilogue_buffer_buffer) + wave * 2048
              + jn % 2 * 16384, j_1 + (jn * 32) % 2 + (jn * 32) / 4 * 8, i_1 + wave * 16 + (jn * 32) / 2 % 2 * 8, f_1,
              e_1);
        }
      } else {
        const int c_at2 = opaque<int>(i_1 + wave * 16 + lane / 4);
        const int c_at3 = opaque<int>(j_1 + lane % 4 * 2);
        const i64 c_offset = opaque<i64>(e_1 * c_stride0 + f_1 * c_stride1 + c_at2 * c_stride2 + c_at3);
        FOR(r, 128) if (r % 2 == 0)
          if (within(c_at2 + r / 2 % 2 * 8, 0, M) && within(c_at3 + r % 2 + r / 4 * 8, 0, N)) store_global<2,
            1>(&c[c_offset + (r / 2 % 2 * 8) * c_stride2 + r % 2 + r / 4 * 8], &result_f16[r]);
      }
    }
  }
}

