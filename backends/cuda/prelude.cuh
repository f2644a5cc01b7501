// Helpers for Hopper. Blank lines part the definitions; see cxx/prelude.py.

using f16 = u16;

using bf16 = u16;

DEV float from_f16(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}

DEV f16 to_f16(float x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

DEV void pair_to_f16(f16* to, float low, float high) {
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  to[0] = both, to[1] = both >> 16;
}

DEV float from_bf16(bf16 x) { return float_bits(u32(x) << 16); }

DEV bf16 to_bf16(float x) {
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

DEV void pair_to_bf16(bf16* to, float low, float high) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  to[0] = both, to[1] = both >> 16;
}

DEV float from_e4m3(fp8 x) {
  u32 both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(x)));
  return from_f16(both);
}

// Four at a time. Left to the compiler, taking a word apart costs more than converting it.
DEV void e4m3s_to_f16(f16* to, const fp8* from) {
  u32 word, pairs[2];
  memcpy(&word, from, 4);
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(word));
  memcpy(to, pairs, 8);
}

DEV void e4m3s_to_bf16(bf16* to, const fp8* from) {
  f16 halves[4];
  u32 pairs[2];
  e4m3s_to_f16(halves, from);
  memcpy(pairs, halves, 8);
  FOR(i, 2)
    asm("{.reg .b16 a, b; .reg .f32 x, y; mov.b32 {a, b}, %0; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
        "cvt.rn.bf16x2.f32 %0, y, x;}" : "+r"(pairs[i]));
  memcpy(to, pairs, 8);
}

DEV void pair_to_e4m3(fp8* to, float low, float high) {
  u16 both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  to[0] = both, to[1] = both >> 8;
}

DEV fp8 to_e4m3(float x) {
  fp8 both[2];
  pair_to_e4m3(both, x, x);
  return both[0];
}

DEV float from_e4m3fnuz(fp8 x) { return E4M3FNUZ::decode(x); }

DEV fp8 to_e4m3fnuz(float x) { return E4M3FNUZ::encode(x); }

DEV float from_e5m2(fp8 x) {
  u32 both;
  asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(both) : "h"(u16(x)));
  return from_f16(both);
}

DEV void pair_to_e5m2(fp8* to, float low, float high) {
  u16 both;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  to[0] = both, to[1] = both >> 8;
}

DEV fp8 to_e5m2(float x) {
  fp8 both[2];
  pair_to_e5m2(both, x, x);
  return both[0];
}

DEV float from_e5m2fnuz(fp8 x) { return E5M2FNUZ::decode(x); }

DEV fp8 to_e5m2fnuz(float x) { return E5M2FNUZ::encode(x); }

DEV float to_tf32(float x) {
  u32 y;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
  return float_bits(y);
}

template <class T> DEV u32 two_halves(T low, T high) { return u32(low) | u32(high) << 16; }

// threadIdx.y is a zero that ptxas cannot see. It would otherwise make the mask again for each use.
DEV u32 spread_nibbles(u8 x) { return x * 0x1001u & (0xf000f + threadIdx.y); }

DEV void set_word(u16* to, u32 word) { to[0] = word, to[1] = word >> 16; }

DEV u32 add_f16s(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEV u32 sub_f16s(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEV u32 mul_f16s(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEV u32 add_bf16s(u32 a, u32 b) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEV u32 sub_bf16s(u32 a, u32 b) {
  asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEV u32 mul_bf16s(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <int N> DEV void pack(u32 (&words)[N], const u16* from) {
  FOR(i, N) words[i] = u32(from[2 * i]) | u32(from[2 * i + 1]) << 16;
}
template <int N> DEV void pack(u32 (&words)[N], const float* from) { FOR(i, N) words[i] = reinterpret<u32>(from[i]); }
template <int N> DEV void pack(u32 (&words)[N], const u8* from) {
  u16 halves[2 * N];
  FOR(i, 2 * N) halves[i] = from[2 * i] | from[2 * i + 1] << 8;
  pack(words, halves);
}
template <int N> DEV void pack(u32 (&words)[N], const i8* from) { pack(words, reinterpret_cast<const u8*>(from)); }

template <int N> DEV void unpack(u16* to, const u32 (&words)[N]) { FOR(i, 2 * N) to[i] = words[i / 2] >> i % 2 * 16; }
template <int N> DEV void unpack(u8* to, const u32 (&words)[N]) {
  u16 halves[2 * N];
  unpack(halves, words);
  FOR(i, 4 * N) to[i] = halves[i / 2] >> i % 2 * 8;
}

// A product that is always rounded. Were it fused into a subtraction, x * k - max(x * k) could be far from zero.
DEV float times(float a, float b) { return __fmul_rn(a, b); }

// Hides how a lane's number was made. The compiler would regroup the sums, and hold one for each register through a loop.
template <class T> DEV T opaque(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else asm("" : "+r"(x));
  return x;
}

DEV bool any_lane(bool x) { return __any_sync(~0u, x); }

DEV u32 ballot(bool x) { return __ballot_sync(~0u, x); }

DEV int set_bits(u32 x) { return __popc(x); }

DEV float power_of_2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEV float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEV float inverse_root(float x) { return rsqrtf(x); }

// The shuffle tells ptxas that this is uniform, which keeps wgmma's descriptors in uniform registers.
DEV int wave_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <class T> DEV T uniform(T x) { return x; }

template <int Mask, class T> DEV T other_lane(T x) {
  return by_words(x, [](u32 word) { return __shfl_xor_sync(~0u, word, Mask); });
}

template <class T> DEV T from_lane(T x, int lane) {
  return by_words(x, [=](u32 word) { return __shfl_sync(~0u, word, lane); });
}

template <class T, int Width> struct alignas(sizeof(T) * Width) Vector {
  T elements[Width];
  DEV T& operator[](int i) { return elements[i]; }
};

// As whole words, or the compiler splits the access by element.
template <class V> DEV void copy_vector(V* to, const V* from) {
  if constexpr (sizeof(V) == 16) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  else if constexpr (sizeof(V) == 8) *reinterpret_cast<uint2*>(to) = *reinterpret_cast<const uint2*>(from);
  else if constexpr (sizeof(V) == 4) *reinterpret_cast<u32*>(to) = *reinterpret_cast<const u32*>(from);
  else *to = *from;
}

template <int Width, int Step, class T> DEV void load_vector(T* to, const T* from) {
  Vector<T, Width> vector;
  copy_vector(&vector, reinterpret_cast<const Vector<T, Width>*>(from));
  FOR(i, Width) to[i * Step] = vector[i];
}

// Predicated: at the end of a branch, the compiler would wait for it.
template <int Width, int Step, class T> DEV void load_global(T* to, const T* tensor, i64 offset, bool inside, T fill) {
  Vector<T, Width> vector;
  FOR(i, Width) vector[i] = fill;
  if constexpr (sizeof(vector) == 16) {
    uint4& x = reinterpret_cast<uint4&>(vector);
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w) : "l"(tensor + offset), "r"(u32(inside)));
  } else if constexpr (sizeof(vector) == 8) {
    uint2& x = reinterpret_cast<uint2&>(vector);
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2];}"
                 : "+r"(x.x), "+r"(x.y) : "l"(tensor + offset), "r"(u32(inside)));
  } else if (inside) {
    copy_vector(&vector, reinterpret_cast<const Vector<T, Width>*>(tensor + offset));
  }
  FOR(i, Width) to[i * Step] = vector[i];
}

template <int Width, int Step, class T> DEV void store_vector(T* to, const T* from) {
  Vector<T, Width> vector;
  FOR(i, Width) vector[i] = from[i * Step];
  copy_vector(reinterpret_cast<Vector<T, Width>*>(to), &vector);
}

// In a loop, the compiler may otherwise split it into words.
template <int Width, int Step, class T> DEV void store_global(T* to, const T* from) {
  if constexpr (sizeof(T) * Width == 16) {
    uint4 x;
    store_vector<Width, Step>(reinterpret_cast<T*>(&x), from);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
  } else {
    store_vector<Width, Step>(to, from);
  }
}

template <class T> DEV auto bits_of(T x) {
  if constexpr (sizeof(T) == 8) return reinterpret<u64>(x);
  else return reinterpret<u32>(x);
}

template <class T> DEV T atomic_add(T* to, T x) { return atomicAdd(to, x); }
DEV i64 atomic_add(i64* to, i64 x) { return atomicAdd(reinterpret_cast<u64*>(to), u64(x)); }

template <class T> DEV T atomic_exchange(T* to, T x) {
  return reinterpret<T>(atomicExch(reinterpret_cast<decltype(bits_of(x))*>(to), bits_of(x)));
}

template <class T> DEV T atomic_cas(T* to, T x, T expected) {
  return reinterpret<T>(atomicCAS(reinterpret_cast<decltype(bits_of(x))*>(to), bits_of(expected), bits_of(x)));
}

template <class T> DEV T atomic_maximum(T* to, T x) { return atomicMax(to, x); }
DEV float atomic_maximum(float* to, float x) { return atomic_update(to, [=](float old) { return fmaxf(old, x); }); }

template <class T> DEV T atomic_minimum(T* to, T x) { return atomicMin(to, x); }
DEV float atomic_minimum(float* to, float x) { return atomic_update(to, [=](float old) { return fminf(old, x); }); }

DEV void release_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

DEV void acquire_fence() { release_fence(); }

DEV f16 atomic_add_f16(f16* to, f16 x) {
  asm volatile("atom.relaxed.gpu.global.add.noftz.f16 %0, [%1], %0;" : "+h"(x) : "l"(to) : "memory");
  return x;
}

template <int Width, int Step> DEV void add_vector_f16(f16* to, const f16* from) {
  u32 x[4] = {};
  FOR(i, Width / 2) x[i] = two_halves(from[2 * i * Step], from[(2 * i + 1) * Step]);
  if constexpr (Width == 8)
    asm volatile("red.relaxed.gpu.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
  else FOR(i, Width / 2)
    asm volatile("red.relaxed.gpu.global.add.noftz.f16x2 [%0], %1;" ::"l"(to + 2 * i), "r"(x[i]) : "memory");
}

DEV bf16 atomic_add_bf16(bf16* to, bf16 x) {
  asm volatile("atom.relaxed.gpu.global.add.noftz.bf16 %0, [%1], %0;" : "+h"(x) : "l"(to) : "memory");
  return x;
}

template <int Width, int Step> DEV void add_vector_bf16(bf16* to, const bf16* from) {
  u32 x[4] = {};
  FOR(i, Width / 2) x[i] = two_halves(from[2 * i * Step], from[(2 * i + 1) * Step]);
  if constexpr (Width == 8)
    asm volatile("red.relaxed.gpu.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
  else FOR(i, Width / 2)
    asm volatile("red.relaxed.gpu.global.add.noftz.bf16x2 [%0], %1;" ::"l"(to + 2 * i), "r"(x[i]) : "memory");
}

template <int Width, int Step> DEV void add_vector(float* to, const float* x) {
  if constexpr (Width == 2) {
    asm volatile("red.relaxed.gpu.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[Step]) : "memory");
  } else {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "f"(x[0]), "f"(x[Step]), "f"(x[2 * Step]), "f"(x[3 * Step]) : "memory");
  }
}

DEV char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

// A constant for a fixed place. ptxas would hold a base in a uniform register, and when it runs short of those it moves
// every wgmma descriptor into the lanes' own registers.
DEV u32 shared_address(const void* pointer) { return u32(static_cast<const char*>(pointer) - shared_memory()) + 1024; }

// Only the driver's reserved KiB lies before it.
DEV char* checked_shared_memory() {
  if (u32(__cvta_generic_to_shared(shared_memory())) != shared_address(shared_memory())) __trap();
  return shared_memory();
}

// 16 bytes straight into shared memory. A lane that is outside reads nothing, and writes zeros.
template <class T> DEV void copy_direct(u32 to, const T* start, i64 offset, bool inside) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(to), "l"(start + offset), "r"(u32(inside & (start != nullptr))) : "memory");
}

template <class T> DEV const T* row_or_null(const T* row, bool inside) { return opaque(inside ? row : nullptr); }

DEV void end_copy() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> DEV void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// Lets wgmma and TMA see this thread's stores to shared memory.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int Threads> DEV void synchronize() { asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory"); }

// Each of two warpgroups has one of the last two barriers, at which the other only arrives. A zero that ptxas cannot
// foresee keeps it from reaching the ping-pong barrier before `ready` is made.
DEV u32 zero_after(float ready) { return reinterpret<u32>(ready) & (gridDim.y - 1); }

DEV void pingpong_wait(int warpgroup, float ready = 0) {
  asm volatile("bar.sync %0, 256;" ::"r"(14 + warpgroup + zero_after(ready)) : "memory");
}

DEV void pingpong_arrive(int warpgroup, float ready = 0) {
  asm volatile("bar.arrive %0, 256;" ::"r"(15 - warpgroup + zero_after(ready)) : "memory");
}

// Waits until the launch before has ended, and lets the next one make ready.
DEV void wait_for_prior_launch() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// True in one lane. With `lane == 0` instead, ptxas wraps every TMA instruction in a loop.
DEV bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

template <int Count> DEV void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

template <int Count> DEV void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

struct alignas(64) TensorMap { u64 opaque[16]; };

template <class... Maps> DEV void prefetch_tensor_maps(const Maps&... maps) {
  const auto prefetch = [](const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); };
  if (threadIdx.x == blockDim.x - 1) (prefetch(maps), ...);
}

// An mbarrier for each stage of a buffer. Bit s of `phases` is the parity that stage s is next waited for with.
template <int Stages> struct Mbarriers {
  u32 address, phases;
  int latest = Stages - 1;
  DEV u32 of(int stage) const { return address + 8 * stage; }
  DEV int next_stage() { return latest = Stages <= 2 ? latest ^ (Stages - 1) : latest == Stages - 1 ? 0 : latest + 1; }
  DEV void create(int arrivals) const {
    FOR(stage, Stages) asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(of(stage)), "r"(arrivals) : "memory");
  }
  DEV void expect(int stage, u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(of(stage)), "r"(bytes) : "memory");
  }
  // Predicated, as a branch here can cost the loop its uniform registers.
  DEV void arrive_if(bool chosen, int stage) const {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 ::"r"(of(stage)), "r"(u32(chosen)) : "memory");
  }
  DEV void arrive_after_copies(int stage) const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(of(stage)) : "memory");
  }
  DEV void wait(int stage) {
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
                 ::"r"(of(stage)), "r"(phases >> stage & 1) : "memory");
    phases ^= 1 << stage;
  }
};

// Carries the number of a persistent workgroup's next program from its producer to the other waves.
struct TileScheduler {
  Mbarriers<2> full, free;
  u32 linear_ids;
  DEV explicit TileScheduler(u32 address) : full{address, 0}, free{address + 16, ~0u}, linear_ids(address + 32) {}
  DEV void create(int waves) const { full.create(1), free.create(waves); }
  // Each program draws once, so the counter ends where it began.
  DEV u32 draw(u32* counter, u32 programs) {
    const u32 linear_id = gridDim.x < programs ? gridDim.x + atomicInc(counter, programs - 1) : programs;
    const int stage = full.next_stage();
    free.wait(stage);
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(linear_ids + 4 * stage), "r"(linear_id) : "memory");
    full.arrive_if(true, stage);
    return linear_id;
  }
  DEV u32 receive(int lane) {
    u32 linear_id;
    const int stage = full.next_stage();
    full.wait(stage);
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(linear_id) : "r"(linear_ids + 4 * stage) : "memory");
    linear_id = __shfl_sync(~0u, linear_id, 0);
    free.arrive_if(lane == 0, stage);
    return linear_id;
  }
  // For a producer of several waves.
  DEV u32 draw_together(u32* counter, u32 programs, int wave, int lane) {
    return wave ? receive(lane) : __shfl_sync(~0u, lane ? 0 : draw(counter, programs), 0);
  }
};

// Zeros the rows outside [first, end) in every panel. Each warpgroup of waves does it all, so no warpgroup waits for
// another.
template <int RowBytes, int Used, int Rows, int Count, int Warpgroup>
DEV void keep_rows(void* tile, int first, int end, int wave) {
  if (first <= 0 && end >= Used) return;
  constexpr int chunks = RowBytes / 16, threads = 32 * Warpgroup;
  #pragma unroll 1
  for (int base = 0; base < Rows * chunks; base += threads) {
    const int chunk = base + threadIdx.x % threads, row = chunk / chunks;
    const bool outside = row < Rows && !within(row, first, end);
    FOR(panel, Count)
      asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.v4.u32 [%0], {0, 0, 0, 0};}"
                   ::"r"(shared_address(tile) + 16 * chunk + panel * Rows * RowBytes), "r"(u32(outside)) : "memory");
  }
  fence_async_proxy();
  asm volatile("bar.sync %0, %1;" ::"r"(2 + wave / Warpgroup), "n"(threads) : "memory");
}

// Until TMA has read all but this wave's youngest subtiles.
template <int Pending> DEV void wait_for_subtiles() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
  __syncwarp();
}

// Shared memory must outlive what is sent from it.
struct SubtileGuard {
  DEV ~SubtileGuard() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
};

// A thread must outlive its copies.
struct CopyGuard {
  DEV ~CopyGuard() { asm volatile("cp.async.wait_all;" ::: "memory"); }
};

// Four 8 by 8 matrices. Each lane holds two elements of each, and gives the address of one row.
DEV void store_matrices(u32 row, const u16* from) {
  u32 x[4];
  pack(x, from);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}

// Writes 16 rows of a wgmma's result, swizzled as TMA reads them.
template <int RowBytes, class T> DEV void fill_subtile(u32 subtile, const T* from, int lane) {
  const auto at = [&](int row, int bytes) { return subtile + swizzled<RowBytes - 16, 3>(row * RowBytes + bytes); };
  if constexpr (sizeof(T) == 2) {
    FOR(i, RowBytes / 32) store_matrices(at(lane % 16, lane / 16 * 16) ^ 32 * i, &from[8 * i]);
  } else {
    FOR(i, RowBytes / 16)
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};"
                   ::"r"((at(lane / 4, lane % 4 * 8) ^ i / 2 * 32) + i % 2 * 8 * RowBytes),
                   "r"(reinterpret<u32>(from[2 * i])), "r"(reinterpret<u32>(from[2 * i + 1])) : "memory");
  }
}

// A matrix in swizzled panels whose rows are RowBytes long, for wgmma.
template <int RowBytes, int PanelBytes> struct Panels {
  u32 low;
  DEV explicit Panels(const void* start) : low((shared_address(start) >> 4) + (PanelBytes >> 4 << 16)) {
    asm volatile("" : "+r"(low));  // or each piece's descriptor would be made before the loop, and held through it
  }
  DEV u64 at(int bytes) const {
    constexpr u32 mode = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
    return u64(mode << 30 | 8 * RowBytes >> 4) << 32 | (low + (bytes >> 4));
  }
};

// Emits nothing, but stops the compiler from moving work on these registers across a fence or a wait.
template <int N> DEV void pin(float (&x)[N]) { FOR(i, N) asm volatile("" : "+f"(x[i])::"memory"); }
template <int N> DEV void pin(int (&x)[N]) { FOR(i, N) asm volatile("" : "+r"(x[i])::"memory"); }
template <int N> DEV void pin(u32 (&x)[N]) { FOR(i, N) asm volatile("" : "+r"(x[i])::"memory"); }

// Before CUDA 13.3, ptxas may lift the copy of a wgmma's operand out of a loop, and then let another wgmma's operand
// overwrite it. The clock's top bit is a zero that it can neither fold nor lift.
template <int N> DEV void keep_in_loop(u32 (&x)[N]) {
  if constexpr (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1303) {
    u64 clock;
    asm volatile("mov.u64 %0, %%clock64;" : "=l"(clock));
    FOR(i, N) x[i] ^= u32(clock >> 63);
  }
}

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }
