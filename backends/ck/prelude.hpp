// Helpers for AMD targets, over CK-tile. Blank lines part the definitions; see cxx/prelude.py.

using f16 = ck_tile::half_t;

using bf16 = ck_tile::bf16_t;

DEV float from_f16(f16 x) { return x; }

// A constant that LLVM sees only after it has chosen its instructions. There is no static LDS, so that size is 0.
template <class T> DEV T unknown(T x) { return reinterpret<T>(reinterpret<u32>(x) ^ __builtin_amdgcn_groupstaticsize()); }

DEV f16 to_f16(float x) { return f16(x); }

DEV float from_bf16(bf16 x) { return float_bits(u32(reinterpret<u16>(x)) << 16); }

// CK's own conversion truncates.
DEV bf16 to_bf16(float x) { return reinterpret<bf16>(__bf16(x)); }

using Pair = ck_tile::ext_vector_t<float, 2>;

DEV void set_pair(float* to, Pair x) { to[0] = x.x, to[1] = x.y; }

DEV Pair fma_pair(Pair a, Pair b, Pair c) { return __builtin_elementwise_fma(a, b, c); }

DEV Pair times_pair(Pair a, Pair b) {
#pragma clang fp contract(off)
  return a * b;
}

// A multiply-add can round into either half of a register. After plain conversions the halves must still be packed.
// Without `SignsZero` a zero may come out positive, which no dot can tell.
template <bool SignsZero = true> DEV void pair_to_f16(f16* to, Pair x) {
  ck_tile::ext_vector_t<f16, 2> both;
#if defined(__gfx950__)
  both = __builtin_convertvector(x, decltype(both));
#else
  FOR(i, 2) both[i] = f16(fmaf(x[i], unknown(1.0f), SignsZero ? opaque(-0.0f) : 0.0f));
#endif
  if (SignsZero) both = opaque(both);  // or a store's conversion to words packs the halves again
  FOR(i, 2) to[i] = both[i];
}

// Rounds to nearest even, in about half the instructions of LLVM's integer sequence. Rounding x * (1 - 2^-16) to f32
// drops the low 16 bits of x * 2^-16, which the difference then lacks. The clamp keeps an infinity from becoming NaN.
template <bool SignsZero = true> DEV void pair_to_bf16(bf16* to, Pair x) {
  using Halves = ck_tile::ext_vector_t<u16, 2>;
#if defined(__gfx950__)
  using Two = __bf16 __attribute__((ext_vector_type(2)));
  const auto both = reinterpret<Halves>(__builtin_convertvector(x, Two));
#else
  Pair most = times_pair(x, Pair(1.0f - 0x1p-16f));
  FOR(i, 2) most[i] = __builtin_amdgcn_fmed3f(most[i], -0x1.fffffep127f, 0x1.fffffep127f);
  Pair rounded = times_pair(x - most, Pair(0x1p16f));
  if (SignsZero) FOR(i, 2) rounded[i] = copysignf(rounded[i], x[i]);
  const u32 word = __builtin_amdgcn_perm(reinterpret<u32>(rounded.y), reinterpret<u32>(rounded.x), 0x07060302);
  const auto both = reinterpret<Halves>(word);
#endif
  FOR(i, 2) to[i] = reinterpret<bf16>(both[i]);
}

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
  [[clang::noconvergent]] asm("" : "+v"(x));
  return x;
}

// Saturates short of the least int, since `at_most` subtracts from it. Hidden, two bounds on one position become one.
DEV int room(int large, int small, int gap) {
  return opaque(larger(__builtin_elementwise_sub_sat(large, small), -2147483647 + 1024) - gap);
}

// A constant above 64 would take a scalar register through the whole loop.
DEV bool at_most(int position, int limit) {
  return position > 64 && position < 1024 ? position % 64 <= opaque(limit - position / 64 * 64) : position <= limit;
}

// LLVM 21 folds this into every matrix instruction that starts from it. A plain 0 that two of them share is
// copied into 16 registers on every iteration.
DEV float zero_in_lanes() { return float_bits(reinterpret<u32>(unknown(0.0f)) & threadIdx.x); }

// The same for what a loop's accumulator starts as. LLVM would set it once for each way round the loop.
template <int N> DEV void opaque_tile(float (&tile)[N]) {
  FOR(r, N / 2) {
    Pair both{tile[2 * r], tile[2 * r + 1]};
    asm volatile("" : "+v"(both));
    set_pair(&tile[2 * r], both);
  }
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

DEV bool are_small(int a, int b) { return __builtin_expect((u32(a) | (u32(b) - 1)) < 1 << 20, true); }

// For scalars. The half keeps the exact result further from an integer than f32's errors can carry it.
DEV int small_quotient(int a, int b) { return (float(a) + 0.5f) * reciprocal(float(b)); }

DEV int remainder_of(int a, int b, int ratio) { return u32(a) - u32(ratio) * u32(b); }

template <int Mask, class T> DEV T other_lane(T x) {
  return by_words(x, [](u32 word) -> u32 {
#if !defined(__GFX9__)
    if constexpr (Mask == 16) return __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, true, false);
#endif
    return ck_tile::warp_shuffle(word, ck_tile::get_lane_id() ^ Mask);
  });
}

// A lane's own number and another's, in either order.
template <int Mask> DEV Pair with_other_lane(float x) {
#if defined(__gfx950__)
  const u32 word = reinterpret<u32>(x);
  if constexpr (Mask == 32) return reinterpret<Pair>(__builtin_amdgcn_permlane32_swap(word, word, false, false));
  if constexpr (Mask == 16) return reinterpret<Pair>(__builtin_amdgcn_permlane16_swap(word, word, false, false));
#endif
  return Pair{x, other_lane<Mask>(x)};
}

// Two 16-bit elements from each half of a wave of 32 become four in every lane: lower, upper, lower, upper.
template <class T> DEV void join_halves(T* to, const T* from) {
  using Two = ck_tile::ext_vector_t<T, 2>;
  const u32 own = reinterpret<u32>(Two{from[0], from[1]}), other = other_lane<16>(own);
  const u32 low_halves = threadIdx.x & 16 ? 0x01000504 : 0x05040100;
  FOR(i, 2) {
    const Two joined = reinterpret<Two>(__builtin_amdgcn_perm(other, own, low_halves + i * 0x02020202));
    FOR(j, 2) to[2 * i + j] = joined[j];
  }
}

// A loop carries narrow elements in words. One by one, LLVM would give each a register, and pack them on every iteration.
template <class T, int N> DEV void to_words(u32 (&words)[N], const T* tile) {
  constexpr int each = 4 / sizeof(T);
  FOR(r, N) {
    ck_tile::ext_vector_t<T, each> vector;
    FOR(i, each) vector[i] = tile[r * each + i];
    words[r] = reinterpret<u32>(vector);
  }
}

template <class T, int N> DEV void from_words(T* tile, const u32 (&words)[N]) {
  constexpr int each = 4 / sizeof(T);
  FOR(r, N * each) tile[r] = reinterpret<ck_tile::ext_vector_t<T, each>>(words[r / each])[r % each];
}

// RDNA issues two additions as one if their registers are in different banks, as neighbours are.
DEV void add_pair(Pair& sum, Pair x) {
#if !defined(__GFX9__)
  if (!__builtin_constant_p(sum.x)) [[clang::noconvergent]] asm("" : "+v"(sum) : "v"(x));
#endif
  sum += x;
}

DEV float add_of(Pair x) { return x.x + x.y; }

// A NaN changes nothing. LLVM quietens each operand of a two-way maximum first, but not those of a three-way one.
DEV float neutral() { return unknown(float_bits(0x7fc00000)); }

DEV float maximum_of(Pair x) { return fmaxf(fmaxf(neutral(), x.x), x.y); }

DEV float minimum_of(Pair x) { return fminf(fminf(neutral(), x.x), x.y); }

template <class Replicas, class Axes, class LaneAxes, class LaneDigits, class RegisterAxes, class RegisterDigits>
using Distribution = decltype(ck_tile::make_static_tile_distribution(
    ck_tile::tile_distribution_encoding<Replicas, Axes, ck_tile::tuple<LaneAxes>, ck_tile::tuple<LaneDigits>,
                                        RegisterAxes, RegisterDigits>{}));

// For swizzled offsets whose plain ones share no bit. Steps that flip alike share a register, and differ by an immediate.
template <int Flipped, class T> DEV T* swizzled_sum(T* buffer, int own, int step) {
  return buffer + (own ^ (step & Flipped)) + (step & ~Flipped);
}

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

template <class T> DEV bool all_bits_clear(T x) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof(T));
  return bits == 0;
}

DEV const void* zeros() {
  alignas(16) static const __device__ u32 bytes[4] = {};
  return bytes;
}

// A lane that is outside reads elsewhere, which costs less than a branch. If it can read its zeros, nothing has to wait.
template <int Width, int Step, class T> DEV void load_global(T* to, const T* tensor, i64 offset, bool inside, T fill) {
  const bool is_zero = Width > 1 && all_bits_clear(fill);
  if (__builtin_constant_p(is_zero) && is_zero) {
    return load_vector<Width, Step>(to, inside ? tensor + offset : static_cast<const T*>(zeros()));
  }
  T loaded[Width];
  load_vector<Width, 1>(loaded, tensor + (inside ? offset : 0));
  FOR(i, Width) to[i * Step] = inside ? loaded[i] : fill;
}

// Hidden, so that a loop's products need no shift of their own.
DEV u64 in_bytes(i64 stride, int size) { return stride * size ^ unknown(0u); }

template <class T> DEV T load_scalar(const T* tensor, u64 bytes, bool inside, T fill) {
  const T loaded = *static_cast<const T*>(inside ? (const char*)tensor + bytes : zeros());
  return uniform(inside ? loaded : fill);
}

template <class T> DEV void atomic_add(T* to, T x) {
  if constexpr (std::is_same_v<T, float>) unsafeAtomicAdd(to, x);
  else __hip_atomic_fetch_add(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// The part of a tile's axis that is inside: `count` coordinates from `first`, which is `skipped` into the tile.
struct Interval {
  int first, skipped, count;
  DEV Interval(int offset, int extent) : first(offset), skipped(0), count(extent) {}
  DEV Interval from(int lo) const {
    Interval rest(larger(first, lo), first + count > lo ? first + count - larger(first, lo) : 0);
    rest.skipped = count - rest.count;
    return rest;
  }
  DEV Interval when(bool exists) const {
    Interval rest = *this;
    rest.count = exists ? count : 0;
    return rest;
  }
  DEV Interval below(int hi) const {  // `first` is not negative by now
    Interval rest = *this;
    rest.count = smaller(larger(larger(hi, unknown(0)) - first, unknown(0)), count);  // or LLVM clamps in a vector register
    return rest;
  }
  DEV bool holds(int position) const { return u32(position - skipped) < u32(count); }
};

// CK's buffers move signed bytes on every target, but not unsigned ones.
template <class T> DEV T* known_to_ck(T* pointer) { return pointer; }
DEV int8_t* known_to_ck(u8* pointer) { return reinterpret_cast<int8_t*>(pointer); }
DEV const int8_t* known_to_ck(const u8* pointer) { return reinterpret_cast<const int8_t*>(pointer); }

// A tile window on the dense rows from the byte `origin`, in which this wave starts at (row, column). The buffer's bounds
// drop the rows that are outside; for columns see `moved`. A single row gives its length as its stride.
template <class Layout, int Width, class T>
DEV auto window(T* tensor, u64 origin, bool inside, Interval rows, i64 stride, Interval columns, int row, int column) {
  using namespace ck_tile;
  // LLVM may clamp with a vector instruction, and would then loop over the lanes to use the result in a descriptor.
  const u32 bytes = uniform(rows.count * unknown(inside ? int(stride * sizeof(T)) : 0));
  __builtin_assume(bytes % sizeof(T) == 0);
  auto* const first = known_to_ck((T*)(u64(tensor) + origin + i64(columns.first) * sizeof(T)));
  const auto buffer = make_buffer_view<address_space_enum::global>(uniform(first), int(bytes / sizeof(T)));
  const auto descriptor = make_naive_tensor_descriptor(
      make_tuple(rows.count, columns.count), make_tuple(int(stride), number<1>{}), number<Width>{}, number<1>{});
  const tensor_view<remove_cvref_t<decltype(buffer)>, remove_cvref_t<decltype(descriptor)>> view{buffer, descriptor};
  return make_tile_window(view, Layout::get_lengths(), {row - rows.skipped, column - columns.skipped}, Layout{});
}

// A lane whose columns are outside moves 2 GiB away, where the buffer's bounds drop it. CK's own check would mask what
// is loaded, and so wait for it at once.
template <class Window> DEV Window moved(Window window, int rows, int columns) {
  ck_tile::move_tile_window(window, {rows, columns});
  return window;
}
template <class Window> DEV Window moved(Window window, int rows, int columns, bool inside) {
  constexpr int away = (-2147483647 - 1) / int(sizeof(typename Window::DataType));
  return moved(window, rows, unknown(inside ? columns : away));
}

// Of this lane's vector, in elements from the start of the buffer.
template <class Window> DEV int offset_in(const Window& window) {
  const auto index = window.get_window_origin() + window.get_tile_distribution().calculate_index();
  return window.get_bottom_tensor_view().get_tensor_descriptor().calculate_offset(index);
}

template <int Step, class Window> DEV void atomic_add_window(const float* from, const Window& window) {
  const auto& buffer = window.get_bottom_tensor_view().get_buffer_view();
  ck_tile::thread_buffer<float, 1> one;
  one(0) = *from;
  ck_tile::amd_buffer_atomic_add<float, 1>(one, buffer.p_data_, offset_in(window), true, buffer.buffer_size_);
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
  const auto destination = make_naive_tensor_view<address_space_enum::lds>(known_to_ck(first), one, none);
  async_load_tile(make_tile_window(destination, one, {0, 0}), window);
}

template <class T> DEV u32 lds_address(T* pointer) { return uniform(u32(u64((__attribute__((address_space(3))) T*)pointer))); }

// A transposing read cannot have an alias scope, so in a kernel with such reads the direct loads are kept out of LLVM's
// sight. The nop covers the hazards that LLVM then cannot: a write of M0, and a vector instruction's of the descriptor.
template <class T, class Window> DEV void copy_window_unseen(T* first, const Window& window) {
  const auto& buffer = window.get_bottom_tensor_view().get_buffer_view();
  const auto resource = ck_tile::make_wave_buffer_resource(buffer.p_data_, buffer.buffer_size_ * sizeof(T));
  asm volatile("s_nop 4\nbuffer_load_dwordx4 %0, %1, 0 offen lds"
               :
               : "v"(u32(offset_in(window) * sizeof(T))), "s"(resource), "{m0}"(lds_address(first))
               : "memory");
}

// The same from any address, which CK's buffers cannot reach. A lane that is outside loads zeros from elsewhere.
template <class T> DEV void copy_direct(T* first, const T* tensor, i64 offset, bool inside) {
  auto* from = (__attribute__((address_space(1))) u32*)(inside ? (const void*)(tensor + offset) : zeros());
#if defined(__gfx950__)
  asm volatile("s_nop 0\nglobal_load_lds_dwordx4 %0, off" : : "v"(from), "{m0}"(lds_address(first)) : "memory");
#else
  __builtin_amdgcn_global_load_lds(from, (__attribute__((address_space(3))) u32*)first, 4, 0, 0);
#endif
}

template <int Width, int Step, class T> DEV void load_transposed(T* to, const T* __restrict__ from) {
  static_assert(Width == 4 && Step == 1);
  using Four = ck_tile::ext_vector_t<short, 4>;
  const Four four = __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Four*)from);
  FOR(i, 4) to[i] = reinterpret<T>(four[i]);
}

// On gfx11 LLVM would wait for every load in flight before a barrier that it can see.
DEV void sync_shared() {
#if defined(__gfx11__)
  asm volatile("s_waitcnt lgkmcnt(0)\ns_barrier" ::: "memory");
#else
  ck_tile::block_sync_lds();
#endif
}

// LLVM's scheduler moves nothing across this.
DEV void in_order() { __builtin_amdgcn_sched_barrier(0); }

DEV void end_phase() {
  in_order();
  sync_shared();
  in_order();
}

// Emits nothing, but needs its operand now. LLVM 21 does not know that WMMA needs every lane, and would
// sink it into a branch that stores its result.
DEV void keep_here(float x) { asm volatile("" ::"v"(x)); }

template <class Operand, int M, int N, int K, class T> DEV void warp_gemm(float* c, const T* a, const T* b) {
  using Gemm = ck_tile::WarpGemmDispatcher<Operand, Operand, float, M, N, K, false>;
  typename Gemm::AWarpTensor left;
  typename Gemm::BWarpTensor right;
  typename Gemm::CWarpTensor sum;
  FOR(i, left.get_thread_buffer_size()) left.get_thread_buffer()(i) = reinterpret<Operand>(a[i]);
  FOR(i, right.get_thread_buffer_size()) right.get_thread_buffer()(i) = reinterpret<Operand>(b[i]);
#if defined(__gfx950__)
  if constexpr (std::is_same_v<T, bf16>) {  // element by element, LLVM would pack each register's halves again
    u32 words[2][sizeof(left) / 4];
    to_words(words[0], a), to_words(words[1], b);
    __builtin_memcpy(&left.get_thread_buffer(), words[0], sizeof(left));
    __builtin_memcpy(&right.get_thread_buffer(), words[1], sizeof(right));
  }
#endif
  FOR(i, sum.get_thread_buffer_size()) sum.get_thread_buffer()(i) = c[i];
  Gemm{}(sum, left, right);
  FOR(i, sum.get_thread_buffer_size()) c[i] = sum.get_thread_buffer()[i];
}
