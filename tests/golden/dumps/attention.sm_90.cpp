extern "C" __global__ void __launch_bounds__(384, 1) ckd_attention(
    const __grid_constant__ TensorMap q_map,
    const __grid_constant__ TensorMap k_map,
    const __grid_constant__ TensorMap v_map,
    const __grid_constant__ TensorMap o_map,
    u32* counter,
    int Sq,
    int H,
    int B,
    int Hk,
    int Sk,
    float scale) {
  const int lane = threadIdx.x % 32;
  const int wave = wave_number() & 15;
  char* const shared = checked_shared_memory();
  Mbarriers<2> qt_full{shared_address(shared) + 229376, 0};
  Mbarriers<4> kt_full{shared_address(shared) + 229392, 0};
  Mbarriers<4> vt_full{shared_address(shared) + 229424, 0};
  Mbarriers<2> qt_free{shared_address(shared) + 229456, ~0u};
  Mbarriers<4> kt_free{shared_address(shared) + 229472, ~0u};
  Mbarriers<4> vt_free{shared_address(shared) + 229504, ~0u};
  TileScheduler tile_scheduler(shared_address(shared) + 229536);
  const SubtileGuard subtile_guard;
  prefetch_tensor_maps(q_map, k_map, v_map, o_map);
  if (threadIdx.x == 0) {
    qt_full.create(1);
    kt_full.create(1);
    vt_full.create(1);
    qt_free.create(8);
    kt_free.create(8);
    vt_free.create(8);
    tile_scheduler.create(8);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_prior_launch();
  auto* const qt_buffer = reinterpret_cast<f16*>(shared + 0);
  auto* const kt_buffer = reinterpret_cast<f16*>(shared + 65536);
  auto* const vt_buffer = reinterpret_cast<f16*>(shared + 131072);
  auto* const epilogue_buffer_buffer = reinterpret_cast<u8*>(shared + 196608);
  // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
  if (wave >= 8) {
    give_up_registers<40>();
    if (wave == 8 && elected()) {
      const int ratio = (Sq + 127) >> 7;
      const int t = (ratio * H) * B;
      // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
      #pragma unroll 1
      for (u32 linear_id = blockIdx.x; linear_id < u32(t); linear_id = tile_scheduler.draw(counter, t)) {
        // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
        const int t_1 = H * B;
        const int linear_id_1 = linear_id;
        const int t_2 = smaller<int>(t_1, int(quotient<u32>(383, ratio)) + 1);
        const int t_3 = t_1 - t_2;
        const int t_4 = linear_id_1 - (t_3 * ratio);
        const int t_5 = larger<int>(t_4, 0);
        const int chosen = (t_4 < 0) ? linear_id_1
            : (((t_3 + int(leftover<u32>(t_5, t_2))) * ratio) + ((ratio - 1) - int(quotient<u32>(t_5, t_2))));
        // attention.ckd:11: grid i in range(0, Sq, BM), h in range(H), b in range(B)
        const int program_id = u32(chosen) % u32(ratio);
        const int i = program_id * 128;
        const int h = u32(chosen) / u32(ratio) % u32(H);
        const int t_6 = H * ratio;
        const int b = u32(chosen) / u32(t_6);
        // attention.ckd:13: g = h // (H // Hk)
        const int g = int(quotient<u32>(h, int(quotient<u32>(H, Hk))));
        // attention.ckd:15: qt = q[b, h, i:i + BM, :]
        const int qt_stage = qt_full.next_stage();
        qt_free.wait(qt_stage);
        qt_full.expect(qt_stage, 32768);
        FOR(jn, 2) tma_load_4d(qt_buffer + qt_stage * 16384 + jn * 8192, q_map, qt_full.of(qt_stage), jn * 64, i, h, b);
        // attention.ckd:19: end = minimum(Sk, i + BM) if CAUSAL else Sk
        const int end = smaller<int>(Sk, i + 128);
        // attention.ckd:20: for j in range(0, end, BN):
        const int ratio_1 = (end + 63) >> 6;
        #pragma unroll 1
        for (int j_iteration = 0; j_iteration < ratio_1; ++j_iteration) {
          const int j = j_iteration * 64;
          // attention.ckd:21: kt = k[b, g, j:j + BN, :]
          const int kt_stage = kt_full.next_stage();
          kt_free.wait(kt_stage);
          kt_full.expect(kt_stage, 16384);
          FOR(jn, 2) tma_load_4d(kt_buffer + kt_stage * 8192 + jn * 4096, k_map, kt_full.of(kt_stage), jn * 64, j, g,
              b);
          // attention.ckd:22: vt = v[b, g, j:j + BN, :]
          const int vt_stage = vt_full.next_stage();
          vt_free.wait(vt_stage);
          vt_full.expect(vt_stage, 16384);
          FOR(jn, 2) tma_load_4d(vt_buffer + vt_stage * 8192 + jn * 4096, v_map, vt_full.of(vt_stage), jn * 64, j, g,
              b);
        }
      }
    }
  } else {
    // attention.ckd:20: for j in range(0, end, BN):
    take_registers<232>();
    // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
    const int ratio_2 = (Sq + 127) >> 7;
    const int t_7 = (ratio_2 * H) * B;
    // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
    #pragma unroll 1
    for (u32 linear_id_2 = blockIdx.x; linear_id_2 < u32(t_7); linear_id_2 = tile_scheduler.receive(lane)) {
      // attention.ckd:4: kernel attention[T = f16, D = 128, CAUSAL = false, tune BM = 128, tune BN = 64](
      const int t_8 = H * B;
      const int linear_id_3 = linear_id_2;
      const int t_9 = smaller<int>(t_8, int(quotient<u32>(383, ratio_2)) + 1);
      const int t_10 = t_8 - t_9;
      const int t_11 = linear_id_3 - (t_10 * ratio_2);
      const int t_12 = larger<int>(t_11, 0);
      const int chosen_1 = (t_11 < 0) ? linear_id_3 : (((t_10 + int(leftover<u32>(t_12, t_9))) * ratio_2)
          + ((ratio_2 - 1) - int(quotient<u32>(t_12, t_9))));
      // attention.ckd:11: grid i in range(0, Sq, BM), h in range(H), b in range(B)
      const int program_id_1 = u32(chosen_1) % u32(ratio_2);
      const int i_1 = program_id_1 * 128;
      const int h_1 = u32(chosen_1) / u32(ratio_2) % u32(H);
      const int t_13 = H * ratio_2;
      const int b_1 = u32(chosen_1) / u32(t_13);
      // attention.ckd:15: qt = q[b, h, i:i + BM, :]
      const int qt_stage_1 = qt_full.next_stage();
      // attention.ckd:19: end = minimum(Sk, i + BM) if CAUSAL else Sk
      const int end_1 = smaller<int>(Sk, i_1 + 128);
      // attention.ckd:20: for j in range(0, end, BN):
      const int ratio_3 = (end_1 + 63) >> 6;
      // attention.ckd:14: rows = i + arange(BM)
      int rows[2];
      FOR(r, 2) rows[r] = i_1 + (wave * 16 + lane / 4 + r * 8);
      // attention.ckd:15: qt = q[b, h, i:i + BM, :]
      qt_full.wait(qt_stage_1);
      // attention.ckd:20: for j in range(0, end, BN):
      const bool t_14 = 0 < ratio_3;
      float total[2];
      float acc[64];
      if (t_14) {
        // attention.ckd:21: kt = k[b, g, j:j + BN, :]
        const int kt_stage_1 = kt_full.next_stage();
        kt_full.wait(kt_stage_1);
        // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
        const Panels<128, 16384> qt_matrix(qt_buffer + qt_stage_1 * 16384 + (wave / 4 % 2) * 4096);
        const Panels<128, 8192> kt_matrix(kt_buffer + kt_stage_1 * 8192);
        float product[32];
        wgmma_fence();
        FOR(ik, 8) wgmma_n64_f16_ss00(&product[0], qt_matrix.at(ik % 4 * 32 + ik / 4 * 16384),
            kt_matrix.at(ik % 4 * 32 + ik / 4 * 8192), ik > 0);
        wgmma_commit();
        // attention.ckd:22: vt = v[b, g, j:j + BN, :]
        const int vt_stage_1 = vt_full.next_stage();
        // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
        const bool t_15 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
        const float chosen_2 = t_15 ? scale : 1.0f;
        const bool t_16 = 63 < Sk;
        const bool t_17 = 63 <= i_1;
        const bool t_18 = bool(t_16 & t_17);
        wgmma_wait<0>(); pin(product);
        kt_free.arrive_if(lane == 0, kt_stage_1);
        float t_19[32];
        if (t_15) {
          FOR(r, 32) t_19[r] = product[r];
        } else {
          float t_20[32];
          FOR(r, 32) t_20[r] = times(product[r], scale);
          FOR(r, 32) t_19[r] = t_20[r];
        }
        float unscaled_s[32];
        if (t_18) {
          FOR(r, 32) unscaled_s[r] = t_19[r];
        } else {
          // attention.ckd:23: cols = j + arange(BN)
          int cols[16];
          FOR(r, 16) cols[r] = 0 + (lane % 4 * 2 + r % 2 + r / 2 * 8);
          // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
          float t_21[32];
          if (t_16) {
            FOR(r, 32) t_21[r] = t_19[r];
          } else {
            // attention.ckd:24: seen = cols[None, :] < Sk
            bool t_22[16];
            FOR(r, 16) t_22[r] = at_most(r % 2 + r / 2 * 8, saturated(i64(Sk) + (lane % 4 * 2) * -1 + -1));
            // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
            float chosen_3[32];
            FOR(r, 32) chosen_3[r] = t_22[r % 2 + r / 4 * 2] ? t_19[r] : (-infinity());
            FOR(r, 32) t_21[r] = chosen_3[r];
          }
          float t_23[32];
          if (t_17) {
            FOR(r, 32) t_23[r] = t_21[r];
          } else {
            float chosen_4[32];
            FOR(r, 32) chosen_4[r] = at_most(r % 2 + r / 4 * 8 + (r / 2 % 2 * 8) * -1,
                saturated(i64(program_id_1) * 128 + wave * 16 + lane / 4 + (lane % 4 * 2) * -1)) ? t_21[r]
                : (-infinity());
            FOR(r, 32) t_23[r] = chosen_4[r];
          }
          FOR(r, 32) unscaled_s[r] = t_23[r];
        }
        // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
        float maximum[2];
        FOR(r, 2) maximum[r] = not_a_number();
        float odd_maximum[2];
        FOR(r, 2) odd_maximum[r] = maximum[r];
        FOR(r, 32) (r % 2 ? odd_maximum : maximum)[r / 2 % 2] = fmaxf((r % 2 ? odd_maximum : maximum)[r / 2 % 2],
            unscaled_s[r]);
        FOR(r, 2) maximum[r] = fmaxf(maximum[r], odd_maximum[r]);
        FOR(r, 2) maximum[r] = fmaxf(maximum[r], other_lane<1>(maximum[r]));
        FOR(r, 2) maximum[r] = fmaxf(maximum[r], other_lane<2>(maximum[r]));
        float next_peak[2];
        FOR(r, 2) next_peak[r] = fmaxf(-infinity(), times(maximum[r], chosen_2));
        // attention.ckd:2: return where(x == -inf, 0.0, x)
        float chosen_5[2];
        FOR(r, 2) chosen_5[r] = (next_peak[r] != (-infinity())) ? next_peak[r] : 0.0f;
        // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
        bool large[2];
        FOR(r, 2) large[r] = is_large(chosen_5[r]);
        float slope[2];
        FOR(r, 2) slope[r] = chosen_2 * 1.442695f;
        float start[2];
        FOR(r, 2) start[r] = -chosen_5[r] * 1.442695f;
        float p[32];
        FOR(r, 32) p[r] = unscaled_s[r];
        if (any_lane(any_of(large))) {
          FOR(r, 32) p[r] = large[r / 2 % 2] ? times(p[r], chosen_2) - chosen_5[r / 2 % 2] : p[r];
          FOR(r, 2) if (large[r]) slope[r] = 1.442695f, start[r] = 0.0f;
        }
        FOR(r, 32) p[r] = power_of_2(fmaf(p[r], slope[r / 2 % 2], start[r / 2 % 2]));
        // attention.ckd:30: decay = exp(peak - finite(next_peak))
        float decay[2];
        FOR(r, 2) decay[r] = power_of_2(((-infinity()) - chosen_5[r]) * 1.442695f);
        // attention.ckd:31: total = total * decay + sum(p, 1)
        float add[2];
        FOR(r, 2) add[r] = -0.0f;
        FOR(r, 32) add[r / 2 % 2] = add[r / 2 % 2] + p[r];
        float total_1[2];
        FOR(r, 2) total_1[r] = fmaf(0.0f, decay[r], add[r]);
        // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
        float t_24[64];
        FOR(r, 64) t_24[r] = times(0.0f, decay[r / 2 % 2]);
        f16 p_f16[32];
        FOR(r, 16) pair_to_f16(&p_f16[2 * r], p[2 * r], p[2 * r + 1]);
        // attention.ckd:20: for j in range(0, end, BN):
        int vt_stage_2 = vt_stage_1;
        f16 t_25[32];
        FOR(r, 32) t_25[r] = p_f16[r];
        float t_26[64];
        FOR(r, 64) t_26[r] = t_24[r];
        float peak[2];
        FOR(r, 2) peak[r] = next_peak[r];
        float total_2[2];
        FOR(r, 2) total_2[r] = total_1[r];
        u32 t_25_carried[16];
        pack(t_25_carried, t_25); pin(t_25_carried);
        #pragma unroll 1
        for (int j_iteration_1 = 1; j_iteration_1 < ratio_3; ++j_iteration_1) {
          unpack(t_25, t_25_carried);
          // attention.ckd:21: kt = k[b, g, j:j + BN, :]
          const int kt_stage_2 = kt_full.next_stage();
          kt_full.wait(kt_stage_2);
          // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
          const Panels<128, 16384> qt_matrix_1(qt_buffer + qt_stage_1 * 16384 + (wave / 4 % 2) * 4096);
          const Panels<128, 8192> kt_matrix_1(kt_buffer + kt_stage_2 * 8192);
          float product_1[32];
          wgmma_fence();
          FOR(ik, 8) wgmma_n64_f16_ss00(&product_1[0], qt_matrix_1.at(ik % 4 * 32 + ik / 4 * 16384),
              kt_matrix_1.at(ik % 4 * 32 + ik / 4 * 8192), ik > 0);
          wgmma_commit();
          // attention.ckd:22: vt = v[b, g, j:j + BN, :]
          vt_full.wait(vt_stage_2);
          // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
          u32 t_words[16]; pack(t_words, t_25);
          pin(t_words);
          const Panels<128, 8192> vt_matrix(vt_buffer + vt_stage_2 * 8192);
          float acc_1[64];
          FOR(r, 64) acc_1[r] = t_26[r];
          pin(acc_1); wgmma_fence();
          FOR(ik, 4) wgmma_n128_f16_rs1(&acc_1[0], &t_words[ik * 4], vt_matrix.at(ik * 2048), true);
          wgmma_commit();
          // attention.ckd:20: for j in range(0, end, BN):
          const int j_1 = j_iteration_1 * 64;
          // attention.ckd:22: vt = v[b, g, j:j + BN, :]
          const int vt_stage_3 = vt_full.next_stage();
          // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
          const int t_27 = j_1 + 63;
          const bool t_28 = t_27 < Sk;
          const bool t_29 = t_27 <= i_1;
          const bool t_30 = bool(t_28 & t_29);
          wgmma_wait<1>(); pin(product_1);
          kt_free.arrive_if(lane == 0, kt_stage_2);
          float t_31[32];
          if (t_15) {
            FOR(r, 32) t_31[r] = product_1[r];
          } else {
            float t_32[32];
            FOR(r, 32) t_32[r] = times(product_1[r], scale);
            FOR(r, 32) t_31[r] = t_32[r];
          }
          float unscaled_s_1[32];
          if (t_30) {
            FOR(r, 32) unscaled_s_1[r] = t_31[r];
          } else {
            // attention.ckd:23: cols = j + arange(BN)
            int cols_1[16];
            FOR(r, 16) cols_1[r] = j_1 + (lane % 4 * 2 + r % 2 + r / 2 * 8);
            // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
            float t_33[32];
            if (t_28) {
              FOR(r, 32) t_33[r] = t_31[r];
            } else {
              // attention.ckd:24: seen = cols[None, :] < Sk
              bool t_34[16];
              FOR(r, 16)
                  t_34[r] = at_most(r % 2 + r / 2 * 8,
                  saturated(i64(Sk) + i64(j_iteration_1) * -64 + (lane % 4 * 2) * -1 + -1));
              // attention.ckd:27: s = where(seen, dot(qt, kt.T) * scale, -inf)
              float chosen_6[32];
              FOR(r, 32) chosen_6[r] = t_34[r % 2 + r / 4 * 2] ? t_31[r] : (-infinity());
              FOR(r, 32) t_33[r] = chosen_6[r];
            }
            float t_35[32];
            if (t_29) {
              FOR(r, 32) t_35[r] = t_33[r];
            } else {
              float chosen_7[32];
              FOR(r, 32) chosen_7[r] = at_most(r % 2 + r / 4 * 8 + (r / 2 % 2 * 8) * -1,
                  saturated(i64(program_id_1) * 128 + i64(j_iteration_1) * -64 + wave * 16 + lane / 4
                  + (lane % 4 * 2) * -1)) ? t_33[r] : (-infinity());
              FOR(r, 32) t_35[r] = chosen_7[r];
            }
            FOR(r, 32) unscaled_s_1[r] = t_35[r];
          }
          // attention.ckd:28: next_peak = maximum(peak, max(s, 1))
          float maximum_1[2];
          FOR(r, 2) maximum_1[r] = not_a_number();
          float odd_maximum_1[2];
          FOR(r, 2) odd_maximum_1[r] = maximum_1[r];
          FOR(r, 32) (r % 2 ? odd_maximum_1 : maximum_1)[r / 2 % 2] = fmaxf((r % 2 ? odd_maximum_1
              : maximum_1)[r / 2 % 2], unscaled_s_1[r]);
          FOR(r, 2) maximum_1[r] = fmaxf(maximum_1[r], odd_maximum_1[r]);
          FOR(r, 2) maximum_1[r] = fmaxf(maximum_1[r], other_lane<1>(maximum_1[r]));
          FOR(r, 2) maximum_1[r] = fmaxf(maximum_1[r], other_lane<2>(maximum_1[r]));
          float next_peak_1[2];
          FOR(r, 2) next_peak_1[r] = fmaxf(peak[r], times(maximum_1[r], chosen_2));
          // attention.ckd:2: return where(x == -inf, 0.0, x)
          float chosen_8[2];
          FOR(r, 2) chosen_8[r] = (next_peak_1[r] != (-infinity())) ? next_peak_1[r] : 0.0f;
          // attention.ckd:29: p = exp(s - finite(next_peak)[:, None])
          bool large_1[2];
          FOR(r, 2) large_1[r] = is_large(chosen_8[r]);
          float slope_1[2];
          FOR(r, 2) slope_1[r] = chosen_2 * 1.442695f;
          float start_1[2];
          FOR(r, 2) start_1[r] = -chosen_8[r] * 1.442695f;
          float p_1[32];
          FOR(r, 32) p_1[r] = unscaled_s_1[r];
          if (any_lane(any_of(large_1))) {
            FOR(r, 32) p_1[r] = large_1[r / 2 % 2] ? times(p_1[r], chosen_2) - chosen_8[r / 2 % 2] : p_1[r];
            FOR(r, 2) if (large_1[r]) slope_1[r] = 1.442695f, start_1[r] = 0.0f;
          }
          FOR(r, 32) p_1[r] = power_of_2(fmaf(p_1[r], slope_1[r / 2 % 2], start_1[r / 2 % 2]));
          // attention.ckd:30: decay = exp(peak - finite(next_peak))
          float decay_1[2];
          FOR(r, 2) decay_1[r] = power_of_2((peak[r] - chosen_8[r]) * 1.442695f);
          // attention.ckd:31: total = total * decay + sum(p, 1)
          float add_1[2];
          FOR(r, 2) add_1[r] = -0.0f;
          FOR(r, 32) add_1[r / 2 % 2] = add_1[r / 2 % 2] + p_1[r];
          float total_3[2];
          FOR(r, 2) total_3[r] = fmaf(total_2[r], decay_1[r], add_1[r]);
          // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
          wgmma_wait<0>(); pin(acc_1);
          vt_free.arrive_if(lane == 0, vt_stage_2);
          float t_36[64];
          FOR(r, 64) t_36[r] = times(acc_1[r], decay_1[r / 2 % 2]);
          f16 p_f16_1[32];
          FOR(r, 16) pair_to_f16(&p_f16_1[2 * r], p_1[2 * r], p_1[2 * r + 1]);
          // attention.ckd:20: for j in range(0, end, BN):
          vt_stage_2 = vt_stage_3;
          FOR(r, 32) t_25[r] = p_f16_1[r];
          FOR(r, 64) t_26[r] = t_36[r];
          FOR(r, 2) peak[r] = next_peak_1[r];
          FOR(r, 2) total_2[r] = total_3[r];
          pack(t_25_carried, t_25); pin(t_25_carried);
        }
        unpack(t_25, t_25_carried);
        // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
        qt_free.arrive_if(lane == 0, qt_stage_1);
        // attention.ckd:22: vt = v[b, g, j:j + BN, :]
        vt_full.wait(vt_stage_2);
        // attention.ckd:32: acc = acc * decay[:, None] + dot(T(p), vt)
        u32 t_words_1[16]; pack(t_words_1, t_25);
        pin(t_words_1);
        const Panels<128, 8192> vt_matrix_1(vt_buffer + vt_stage_2 * 8192);
        float acc_2[64];
        FOR(r, 64) acc_2[r] = t_26[r];
        pin(acc_2); wgmma_fence();
        FOR(ik, 4) wgmma_n128_f16_rs1(&acc_2[0], &t_words_1[ik * 4], vt_matrix_1.at(ik * 2048), true);
        wgmma_commit();
        wgmma_wait<0>(); pin(acc_2);
        vt_free.arrive_if(lane == 0, vt_stage_2);
        FOR(r, 2) total[r] = total_2[r];
        FOR(r, 64) acc[r] = acc_2[r];
      } else {
        qt_free.arrive_if(lane == 0, qt_stage_1);
        FOR(r, 2) total[r] = 0.0f;
        FOR(r, 64) acc[r] = 0.0f;
      }
      // attention.ckd:20: for j in range(0, end, BN):
      float total_4[2];
      FOR(r, 2) total_4[r] = total[r];
      FOR(r, 2) total_4[r] = total_4[r] + other_lane<1>(total_4[r]);
      FOR(r, 2) total_4[r] = total_4[r] + other_lane<2>(total_4[r]);
      // attention.ckd:34: o[b, h, i:i + BM, :] = T(acc / where(total == 0.0, 1.0, total)[:, None])
      float chosen_9[2];
      FOR(r, 2) chosen_9[r] = (total_4[r] != 0.0f) ? total_4[r] : 1.0f;
      float quotients[64];
      FOR(r, 64) quotients[r] = acc[r];
      divide_all(quotients, chosen_9, [](int r) { return r / 2 % 2; });
      f16 quotients_f16[64];
      FOR(r, 32) pair_to_f16(&quotients_f16[2 * r], quotients[2 * r], quotients[2 * r + 1]);
      const bool t_37 = i_1 < Sq;
      if (t_37) {
        FOR(im, 1) {
          if (im == 0) wait_for_subtiles<0>(); else wait_for_subtiles<1>();
          FOR(jn, 2) if (jn / 2 == im) fill_subtile<128>(shared_address(epilogue_buffer_buffer) + wave * 2048
              + jn % 2 * 16384, &quotients_f16[jn * 32], lane);
          fence_async_proxy(); __syncwarp();
          FOR(jn, 2) if (jn / 2 == im) tma_store_4d(o_map, shared_address(epilogue_buffer_buffer) + wave * 2048
              + jn % 2 * 16384, (jn * 32) % 2 + (jn * 32) / 4 * 8, i_1 + wave * 16 + (jn * 32) / 2 % 2 * 8, h_1, b_1);
        }
      }
    }
  }
}

