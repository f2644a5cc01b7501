extern "C" __global__ void __launch_bounds__(384, 1) ckd_attention(
    const __grid_constant__ TensorMap q_map,
    const __grid_constant__ TensorMap k_map,
    const __grid_constant__ TensorMap v_map,
    const __grid_constant__ TensorMap o_map,
    u32* counter,
    int Nq,
    int H,
    int Bq,
    int Bk,
    int Hk,
    int Nk,
    float scale) {
  const int lane = threadIdx.x % 32;
  const int wave = wave_number() & 15;
  char* const shared = checked_shared_memory();
  Mbarriers<2> qt_full{shared_address(shared) + 196608, 0};
  Mbarriers<2> kt_full{shared_address(shared) + 196624, 0};
  Mbarriers<2> vt_full{shared_address(shared) + 196640, 0};
  Mbarriers<2> qt_free{shared_address(shared) + 196656, ~0u};
  Mbarriers<2> kt_free{shared_address(shared) + 196672, ~0u};
  Mbarriers<2> vt_free{shared_address(shared) + 196688, ~0u};
  TileScheduler tile_scheduler(shared_address(shared) + 196704);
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
  if (wave / 4 == 1) pingpong_arrive(1);
  auto* const qt_buffer = reinterpret_cast<f16*>(shared + 131072);
  auto* const kt_buffer = reinterpret_cast<f16*>(shared + 0);
  auto* const vt_buffer = reinterpret_cast<f16*>(shared + 65536);
  auto* const epilogue_buffer_buffer = reinterpret_cast<u8*>(shared + 163840);
  // forward.ckd:26: kernel attention[
  if (wave >= 8) {
    give_up_registers<40>();
    if (wave == 8 && elected()) {
      const int ratio = (Nq + 127) >> 7;
      const int t = (ratio * H) * Bq;
      // softmax.ckd:81: o[e, :, q0:q0 + Sq][h, i] = o.dtype(out)
      #pragma unroll 1
      for (u32 linear_id = blockIdx.x; linear_id < u32(t); linear_id = tile_scheduler.draw(counter, t)) {
        // forward.ckd:78: G, units, splits = H // Hk, Hk if PACK else H, Z if SPLIT else 1
        const int G = int(quotient<u32>(H, Hk));
        // forward.ckd:81: grid tile in range(counts[0]), part in range(splits), unit in range(counts[1]), e in range...
        const int tile = linear_id % u32(ratio);
        const int unit = linear_id / u32(ratio) % u32(H);
        const int t_1 = H * ratio;
        const int e = linear_id / u32(t_1);
        // sequences.ckd:35: return entry, tile * TILE
        const int first = tile * 128;
        // forward.ckd:98: rows, g = first + arange(BM), unit if PACK else unit // G
        const int g = int(quotient<u32>(unit, G));
        // forward.ckd:205: qt = q[e, :, q0:q0 + Sq][h, i]
        const int qt_stage = qt_full.next_stage();
        qt_free.wait(qt_stage);
        qt_full.expect(qt_stage, 16384);
        tma_load_4d(qt_buffer + qt_stage * 8192, q_map, qt_full.of(qt_stage), 0, first, unit, e);
        // softmax.ckd:38: for step in range(lo, hi, BN):
        const int ratio_1 = (Nk + 255) >> 8;
        #pragma unroll 1
        for (int step_iteration = 0; step_iteration < ratio_1; ++step_iteration) {
          const int step = step_iteration * 256;
          // forward.ckd:175: return k[source, g, slots], read(v)
          const int kt_stage = kt_full.next_stage();
          kt_free.wait(kt_stage);
          kt_full.expect(kt_stage, 32768);
          tma_load_4d(kt_buffer + kt_stage * 16384, k_map, kt_full.of(kt_stage), 0, step, g, e);
          // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
          const int vt_stage = vt_full.next_stage();
          vt_free.wait(vt_stage);
          vt_full.expect(vt_stage, 32768);
          tma_load_4d(vt_buffer + vt_stage * 16384, v_map, vt_full.of(vt_stage), 0, step, g, e);
        }
      }
    }
  } else {
    // softmax.ckd:38: for step in range(lo, hi, BN):
    take_registers<232>();
    // forward.ckd:26: kernel attention[
    const int ratio_2 = (Nq + 127) >> 7;
    const int t_2 = (ratio_2 * H) * Bq;
    // softmax.ckd:81: o[e, :, q0:q0 + Sq][h, i] = o.dtype(out)
    #pragma unroll 1
    for (u32 linear_id_1 = blockIdx.x; linear_id_1 < u32(t_2); linear_id_1 = tile_scheduler.receive(lane)) {
      // forward.ckd:81: grid tile in range(counts[0]), part in range(splits), unit in range(counts[1]), e in range(c...
      const int tile_1 = linear_id_1 % u32(ratio_2);
      const int unit_1 = linear_id_1 / u32(ratio_2) % u32(H);
      const int t_3 = H * ratio_2;
      const int e_1 = linear_id_1 / u32(t_3);
      // sequences.ckd:35: return entry, tile * TILE
      const int first_1 = tile_1 * 128;
      // forward.ckd:205: qt = q[e, :, q0:q0 + Sq][h, i]
      const int qt_stage_1 = qt_full.next_stage();
      // softmax.ckd:38: for step in range(lo, hi, BN):
      const int ratio_3 = (Nk + 255) >> 8;
      // forward.ckd:205: qt = q[e, :, q0:q0 + Sq][h, i]
      qt_full.wait(qt_stage_1);
      // softmax.ckd:38: for step in range(lo, hi, BN):
      float peak[2];
      FOR(r, 2) peak[r] = -infinity();
      float total[2];
      FOR(r, 2) total[r] = 0.0f;
      float acc[32];
      FOR(r, 32) acc[r] = 0.0f;
      #pragma unroll 1
      for (int step_iteration_1 = 0; step_iteration_1 < ratio_3; ++step_iteration_1) {
        // forward.ckd:175: return k[source, g, slots], read(v)
        const int kt_stage_1 = kt_full.next_stage();
        kt_full.wait(kt_stage_1);
        // softmax.ckd:41: scores = dot(qt, qt.dtype(kt).T)
        const Panels<128, 16384> qt_matrix(qt_buffer + qt_stage_1 * 8192 + (wave / 4 % 2) * 4096);
        const Panels<128, 32768> kt_matrix(kt_buffer + kt_stage_1 * 16384);
        float scores[128];
        wgmma_fence();
        FOR(ik, 4) wgmma_n256_f16_ss00(&scores[0], qt_matrix.at(ik * 32), kt_matrix.at(ik * 32), ik > 0);
        wgmma_commit();
        // softmax.ckd:38: for step in range(lo, hi, BN):
        const int step_1 = step_iteration_1 * 256;
        // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
        const int vt_stage_1 = vt_full.next_stage();
        // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
        const bool t_4 = bool((8.6736174e-19f <= scale) & (scale <= 1.1529215e+18f));
        const float chosen = t_4 ? scale : 1.0f;
        // forward.ckd:225: return where(seen, s, -inf)
        const bool t_5 = (step_1 + 255) < Nk;
        // softmax.ckd:41: scores = dot(qt, qt.dtype(kt).T)
        wgmma_wait<0>(); pin(scores);
        kt_free.arrive_if(lane == 0, kt_stage_1);
        // scores.ckd:4: s = dots * scale if softcap is None else softcap * tanh(dots * (scale / softcap))
        float unscaled_s[128];
        if (t_4) {
          FOR(r, 128) unscaled_s[r] = scores[r];
        } else {
          float s[128];
          FOR(r, 128) s[r] = times(scores[r], scale);
          FOR(r, 128) unscaled_s[r] = s[r];
        }
        // forward.ckd:225: return where(seen, s, -inf)
        float unscaled_s_1[128];
        if (t_5) {
          FOR(r, 128) unscaled_s_1[r] = unscaled_s[r];
        } else {
          // forward.ckd:148: return j + arange(BN) if key_indices is None else load(key_indices[e, q0 + first_i, j:j...
          int slots[64];
          FOR(r, 64) slots[r] = step_1 + (lane % 4 * 2 + r % 2 + r / 2 * 8);
          // forward.ckd:219: seen = key < Sk if sink_tokens is None and key_indices is None else between(key, begin,...
          bool t_6[64];
          FOR(r, 64)
              t_6[r] = at_most(r % 2 + r / 2 * 8, saturated(i64(Nk) + i64(step_iteration_1) * -256 + (lane % 4 * 2) * -1
              + -1));
          // forward.ckd:225: return where(seen, s, -inf)
          float chosen_1[128];
          FOR(r, 128) chosen_1[r] = t_6[r % 2 + r / 4 * 2] ? unscaled_s[r] : (-infinity());
          FOR(r, 128) unscaled_s_1[r] = chosen_1[r];
        }
        // softmax.ckd:43: largest = max(s, 1)
        float maximum[2];
        FOR(r, 2) maximum[r] = not_a_number();
        float odd_maximum[2];
        FOR(r, 2) odd_maximum[r] = maximum[r];
        FOR(r, 128) (r % 2 ? odd_maximum : maximum)[r / 2 % 2] = fmaxf((r % 2 ? odd_maximum : maximum)[r / 2 % 2],
            unscaled_s_1[r]);
        FOR(r, 2) maximum[r] = fmaxf(maximum[r], odd_maximum[r]);
        FOR(r, 2) maximum[r] = fmaxf(maximum[r], other_lane<1>(maximum[r]));
        FOR(r, 2) maximum[r] = fmaxf(maximum[r], other_lane<2>(maximum[r]));
        float largest[2];
        FOR(r, 2) largest[r] = times(maximum[r], chosen);
        // softmax.ckd:17: low = top - gap
        float low[2];
        FOR(r, 2) low[r] = largest[r] - 5.5451775f;
        // softmax.ckd:18: return where(top - low < gap + 0.25, low, top)  # a huge score may round further down than...
        float top[2];
        FOR(r, 2) top[r] = ((largest[r] - low[r]) < 5.7951775f) ? low[r] : largest[r];
        // softmax.ckd:51: next_peak = maximum(peak, top)
        float next_peak[2];
        FOR(r, 2) next_peak[r] = fmaxf(peak[r], top[r]);
        // softmax.ckd:7: return where(x == -inf, 0.0, x)
        float chosen_2[2];
        FOR(r, 2) chosen_2[r] = (next_peak[r] != (-infinity())) ? next_peak[r] : 0.0f;
        // softmax.ckd:56: p = exp(s - finite(next_peak)[:, None])
        pingpong_wait(wave / 4, chosen_2[127 / 2 % 2]);
        bool large[2];
        FOR(r, 2) large[r] = is_large(chosen_2[r]);
        float slope[2];
        FOR(r, 2) slope[r] = chosen * 1.442695f;
        float start[2];
        FOR(r, 2) start[r] = -chosen_2[r] * 1.442695f;
        float p[128];
        FOR(r, 128) p[r] = unscaled_s_1[r];
        if (any_lane(any_of(large))) {
          FOR(r, 128) p[r] = large[r / 2 % 2] ? times(p[r], chosen) - chosen_2[r / 2 % 2] : p[r];
          FOR(r, 2) if (large[r]) slope[r] = 1.442695f, start[r] = 0.0f;
        }
        FOR(r, 128) p[r] = power_of_2(fmaf(p[r], slope[r / 2 % 2], start[r / 2 % 2]));
        // softmax.ckd:57: decay = exp(peak - finite(next_peak))
        float decay[2];
        FOR(r, 2) decay[r] = power_of_2((peak[r] - chosen_2[r]) * 1.442695f);
        // softmax.ckd:58: total = total * decay + sum(p, 1)
        float add[2];
        FOR(r, 2) add[r] = -0.0f;
        FOR(r, 128) add[r / 2 % 2] = add[r / 2 % 2] + p[r];
        float total_1[2];
        FOR(r, 2) total_1[r] = fmaf(total[r], decay[r], add[r]);
        // softmax.ckd:62: acc = acc * decay[:, None] + mix(p, vt, j)
        float t_7[32];
        FOR(r, 32) t_7[r] = times(acc[r], decay[r / 2 % 2]);
        // forward.ckd:233: as_weights = lambda p: interleave(WEIGHT(p)) if TURNED else WEIGHT(p)
        f16 p_f16[128];
        FOR(r, 64) pair_to_f16(&p_f16[2 * r], p[2 * r], p[2 * r + 1]);
        // forward.ckd:171: read = lambda tensor: tensor[:, g, first_slot:end_slot][source, slots - first_slot]
        vt_full.wait(vt_stage_1);
        // softmax.ckd:56: p = exp(s - finite(next_peak)[:, None])
        pingpong_arrive(wave / 4);
        // forward.ckd:250: return dot(as_weights(p), WEIGHT(vt)) * descale
        u32 p_f16_words[64]; pack(p_f16_words, p_f16);
        pin(p_f16_words);
        const Panels<128, 32768> vt_matrix(vt_buffer + vt_stage_1 * 16384);
        pin(t_7); wgmma_fence();
        FOR(ik, 16) wgmma_n64_f16_rs1(&t_7[0], &p_f16_words[ik * 4], vt_matrix.at(ik * 2048), true);
        wgmma_commit();
        wgmma_wait<0>(); pin(t_7);
        vt_free.arrive_if(lane == 0, vt_stage_1);
        // softmax.ckd:38: for step in range(lo, hi, BN):
        FOR(r, 2) peak[r] = next_peak[r];
        FOR(r, 2) total[r] = total_1[r];
        FOR(r, 32) acc[r] = t_7[r];
      }
      // forward.ckd:250: return dot(as_weights(p), WEIGHT(vt)) * descale
      qt_free.arrive_if(lane == 0, qt_stage_1);
      // softmax.ckd:38: for step in range(lo, hi, BN):
      float total_2[2];
      FOR(r, 2) total_2[r] = total[r];
      FOR(r, 2) total_2[r] = total_2[r] + other_lane<1>(total_2[r]);
      FOR(r, 2) total_2[r] = total_2[r] + other_lane<2>(total_2[r]);
      // softmax.ckd:77: return acc * (share / where(total == 0.0, 1.0, total))[:, None], peak + log(total)
      float t_8[2];
      FOR(r, 2) t_8[r] = 1.0f / ((total_2[r] != 0.0f) ? total_2[r] : 1.0f);
      float out[32];
      FOR(r, 32) out[r] = times(acc[r], t_8[r / 2 % 2]);
      // softmax.ckd:81: o[e, :, q0:q0 + Sq][h, i] = o.dtype(out)
      f16 out_f16[32];
      FOR(r, 16) pair_to_f16(&out_f16[2 * r], out[2 * r], out[2 * r + 1]);
      const bool t_9 = first_1 < Nq;
      if (t_9) {
        FOR(im, 1) {
          if (im == 0) wait_for_subtiles<0>(); else wait_for_subtiles<1>();
          FOR(jn, 1) if (jn / 1 == im) fill_subtile<128>(shared_address(epilogue_buffer_buffer) + wave * 2048
              + jn % 2 * 16384, &out_f16[jn * 32], lane);
          fence_async_proxy(); __syncwarp();
          FOR(jn, 1) if (jn / 1 == im) tma_store_4d(o_map, shared_address(epilogue_buffer_buffer) + wave * 2048
              + jn % 2 * 16384, (jn * 32) % 2 + (jn * 32) / 4 * 8, first_1 + wave * 16 + (jn * 32) / 2 % 2 * 8, unit_1,
              e_1);
        }
      }
    }
  }
}

