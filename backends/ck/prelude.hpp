// Helpers for AMD targets, over CK-tile. Blank lines part the definitions; see cxx/prelude.py.

using f16 = ck_tile::half_t;

using bf16 = ck_tile::bf16_t;

DEV float from_f16(f16 x) { return x; }

DEV f16 to_f16(float x) { return f16(x); }

DEV float from_bf16(bf16 x) { return float_bits(u32(reinterpret<u16>(x)) << 16); }

// CK's own conversion truncates.
DEV bf16 to_bf16(float x) { return reinterpret<bf16>(__bf16(x)); }

DEV float clamped(float x, float largest) { return x != x ? x : __builtin_amdgcn_fmed3f(x, largest, -largest); }

DEV float from_e4m3(fp8 x) {
#if defined(__gfx950__) || defined(__gfx12__)
  return __builtin_amdgcn_cvt_f32_fp8(x, 0);
#else
  return E4M3::decode(x);
#endif
}

DEV fp8 to_e4m3(float x) {
#if defined(__gfx950__) || defined(__gfx12__)
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamped(x, 448.0f), 0.0f, 0, false);
#else
  return E4M3::encode(x);
#endif
}

DEV float from_e5m2(fp8 x) {
#if defined(__gfx950__) || defined(__gfx12__)
  return __builtin_amdgcn_cvt_f32_bf8(x, 0);
#else
  return E5M2::decode(x);
#endif
}

DEV fp8 to_e5m2(float x) {
#if defined(__gfx950__) || defined(__gfx12__)
  return __builtin_amdgcn_cvt_pk_bf8_f32(clamped(x, 57344.0f), 0.0f, 0, false);
#else
  return E5M2::encode(x);
#endif
}

DEV float from_e4m3fnuz(fp8 x) {
#if defined(__gfx942__)
  return __builtin_amdgcn_cvt_f32_fp8(x, 0);
#else
  return E4M3FNUZ::decode(x);
#endif
}

DEV fp8 to_e4m3fnuz(float x) {
#if defined(__gfx942__)
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamped(x, 240.0f), 0.0f, 0, false);
#else
  return E4M3FNUZ::encode(x);
#endif
}

DEV float from_e5m2fnuz(fp8 x) {
#if defined(__gfx942__)
  return __builtin_amdgcn_cvt_f32_bf8(x, 0);
#else
  return E5M2FNUZ::decode(x);
#endif
}

DEV fp8 to_e5m2fnuz(float x) {
#if defined(__gfx942__)
  return __builtin_amdgcn_cvt_pk_bf8_f32(clamped(x, 57344.0f), 0.0f, 0, false);
#else
  return E5M2FNUZ::encode(x);
#endif
}

// A product that is always rounded. Were it fused into a subtraction, x * k - max(x * k) could be far from zero.
DEV float times(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

// Hides how a lane's number was made. The compiler would regroup the sums, and hold one for each register through a loop.
template <class T> DEV T opaque(T x) {
  asm("" : "+v"(x));
  return x;
}

DEV bool any_lane(bool x) { return __builtin_amdgcn_ballot_w64(x) != 0; }

DEV float power_of_2(float x) { return __builtin_amdgcn_exp2f(x); }

DEV float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

DEV float inverse_root(float x) { return __ocml_rsqrt_f32(x); }

DEV int wave_number() { return ck_tile::get_warp_id(); }

// Tells the compiler that every lane holds the same value.
template <class T> DEV T uniform(T x) {
  return by_words(x, [](u32 word) { return u32(__builtin_amdgcn_readfirstlane(word)); });
}

template <int Mask, class T> DEV T other_lane(T x) {
  return by_words(x, [](u32 word) { return ck_tile::warp_shuffle(word, ck_tile::get_lane_id() ^ Mask); });
}

template <class Replicas, class Axes, class WaveAxes, class WaveDigits, class LaneAxes, class LaneDigits,
          class RegisterAxes, class RegisterDigits>
using Distribution = decltype(ck_tile::make_static_tile_distribution(
    ck_tile::tile_distribution_encoding<Replicas, Axes, ck_tile::tuple<WaveAxes, LaneAxes>,
                                        ck_tile::tuple<WaveDigits, LaneDigits>, RegisterAxes, RegisterDigits>{}));

template <int... N> using Seq = ck_tile::sequence<N...>;

// Neighbouring elements to the registers to[0], to[Step], ...
// `__restrict__` gives the access an alias scope. Without one, LLVM makes it wait for every direct load in flight.
template <int Width, int Step, class T> DEV void load_vector(T* to, const T* __restrict__ from) {
  if constexpr (Width == 1) {
    *to = *from;
  } else {
    const auto vector = *reinterpret_cast<const ck_tile::ext_vector_t<T, Width>*>(from);
    FOR(i, Width) to[i * Step] = vector[i];
  }
}

template <int Width, int Step, class T> DEV void store_vector(T* __restrict__ to, const T* from) {
  if constexpr (Width == 1) {
    *to = *from;
  } else {
    ck_tile::ext_vector_t<T, Width> vector;
    FOR(i, Width) vector[i] = from[i * Step];
    *reinterpret_cast<decltype(vector)*>(to) = vector;
  }
}

// A lane that is outside reads the tensor's first bytes, which costs less than a branch.
template <int Width, int Step, class T> DEV void load_global(T* to, const T* tensor, i64 offset, bool inside, T fill) {
  T loaded[Width];
  load_vector<Width, 1>(loaded, tensor + (inside ? offset : 0));
  FOR(i, Width) to[i * Step] = inside ? loaded[i] : fill;
}

template <class T> DEV void atomic_add(T* to, T x) {
  if constexpr (std::is_same_v<T, float>) unsafeAtomicAdd(to, x);
  else __hip_atomic_fetch_add(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// The part of a tile's axis that is inside: `count` coordinates from `first`, which is `skipped` into the tile.
struct Stretch {
  int first, skipped, count;
  DEV Stretch(int offset, int extent) : first(offset), skipped(0), count(extent) {}
  DEV Stretch from(int lo) const {
    Stretch rest(larger(first, lo), first + count > lo ? first + count - larger(first, lo) : 0);
    rest.skipped = count - rest.count;
    return rest;
  }
  DEV Stretch below(int hi) const {
    Stretch rest = *this;
    rest.count = hi > first ? smaller(hi - first, count) : 0;
    return rest;
  }
};

// CK's buffers move signed bytes on every target, but not unsigned ones.
template <class T> DEV T* known_to_ck(T* pointer) { return pointer; }
DEV int8_t* known_to_ck(u8* pointer) { return reinterpret_cast<int8_t*>(pointer); }
DEV const int8_t* known_to_ck(const u8* pointer) { return reinterpret_cast<const int8_t*>(pointer); }

// A tile window on dense rows. The buffer's bounds drop the rows that are outside; columns need a check of their own.
template <class Layout, int Width, bool ChecksColumns, class T>
DEV auto window(T* origin, bool inside, Stretch rows, i64 stride, Stretch columns) {
  using namespace ck_tile;
  const int size = inside && rows.count > 0 && columns.count > 0 ? (rows.count - 1) * int(stride) + columns.count : 0;
  // LLVM may clamp with a vector instruction, and would then loop over the lanes to use the result in a descriptor.
  auto* const first = known_to_ck(origin + rows.first * stride + columns.first);
  const auto buffer = make_buffer_view<address_space_enum::global>(uniform(first), uniform(size));
  const auto dense = make_naive_tensor_descriptor(make_tuple(rows.count, columns.count),
                                                  make_tuple(int(stride), number<1>{}), number<Width>{}, number<1>{});
  const auto descriptor = [&] {
    if constexpr (ChecksColumns) {
      return transform_tensor_descriptor(
          dense, make_tuple(make_pass_through_transform(rows.count), make_right_pad_transform(columns.count, 0)),
          make_tuple(Seq<0>{}, Seq<1>{}), make_tuple(Seq<0>{}, Seq<1>{}));
    } else {
      return dense;
    }
  }();
  const tensor_view<remove_cvref_t<decltype(buffer)>, remove_cvref_t<decltype(descriptor)>> view{buffer, descriptor};
  return make_tile_window(view, Layout::get_lengths(), {-rows.skipped, 0}, Layout{});
}

template <class Window> DEV Window moved(Window window, int rows, int columns) {
  ck_tile::move_tile_window(window, {rows, columns});
  return window;
}

template <int Step, class T, class Window> DEV void load_window(T* to, const Window& window) {
  const auto piece = ck_tile::load_tile(window);
  FOR(i, piece.get_thread_buffer_size()) to[i * Step] = piece.get_thread_buffer()[i];
}

template <int Step, class T, class Window> DEV void store_window(const T* from, Window window) {
  auto piece = ck_tile::make_static_distributed_tensor<typename Window::DataType>(window.get_tile_distribution());
  FOR(i, piece.get_thread_buffer_size()) piece.get_thread_buffer()(i) = from[i * Step];
  ck_tile::store_tile(window, piece);
}

// A direct load to `first`, which is the same in every lane: the hardware adds each lane's place.
template <class T, class Window> DEV void copy_window(T* first, const Window& window) {
  using namespace ck_tile;
  const auto one = make_tuple(number<1>{}, number<1>{});
  const auto none = make_tuple(number<0>{}, number<0>{});
  const auto landing = make_naive_tensor_view<address_space_enum::lds>(known_to_ck(first), one, none);
  async_load_tile(make_tile_window(landing, one, {0, 0}), window);
}

// The same from any address, which CK's buffers cannot reach. A lane that is outside loads zeros from elsewhere.
template <class T> DEV void copy_direct(T* first, const T* tensor, i64 offset, bool inside) {
  alignas(16) static const __device__ u32 zeros[4] = {};
  auto* from = (__attribute__((address_space(1))) u32*)(inside ? (const void*)(tensor + offset) : (const void*)zeros);
  auto* to = (__attribute__((address_space(3))) u32*)first;
#if defined(__gfx950__)
  __builtin_amdgcn_global_load_lds(from, to, 16, 0, 0);
#else
  __builtin_amdgcn_global_load_lds(from, to, 4, 0, 0);
#endif
}

template <int Width, int Step, class T> DEV void load_transposed(T* to, const T* __restrict__ from) {
  static_assert(Width == 4 && Step == 1);
  using Four = ck_tile::ext_vector_t<short, 4>;
  const Four four = __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Four*)from);
  FOR(i, 4) to[i] = reinterpret<T>(four[i]);
}

// A barrier that LLVM's scheduler moves nothing across.
DEV void end_phase() {
  __builtin_amdgcn_sched_barrier(0);
  ck_tile::block_sync_lds();
  __builtin_amdgcn_sched_barrier(0);
}

// Emits nothing. LLVM 21 does not know that WMMA needs every lane, and would sink it into a branch that stores its result.
DEV void keep_here(float x) { asm volatile("" ::"v"(x)); }

template <class Operand, int M, int N, int K, class T> DEV void warp_gemm(float* c, const T* a, const T* b) {
  using Gemm = ck_tile::WarpGemmDispatcher<Operand, Operand, float, M, N, K, false>;
  typename Gemm::AWarpTensor left;
  typename Gemm::BWarpTensor right;
  typename Gemm::CWarpTensor sum;
  FOR(i, left.get_thread_buffer_size()) left.get_thread_buffer()(i) = reinterpret<Operand>(a[i]);
  FOR(i, right.get_thread_buffer_size()) right.get_thread_buffer()(i) = reinterpret<Operand>(b[i]);
  FOR(i, sum.get_thread_buffer_size()) sum.get_thread_buffer()(i) = c[i];
  Gemm{}(sum, left, right);
  FOR(i, sum.get_thread_buffer_size()) c[i] = sum.get_thread_buffer()[i];
}
