// Helpers for AMD targets, over CK-tile. Blank lines part the definitions; see cxx/prelude.py.

using ck_tile::async_load_tile, ck_tile::clear_tile, ck_tile::load_tile, ck_tile::make_static_tile_distribution,
    ck_tile::make_tile_window, ck_tile::move_tile_window, ck_tile::s_waitcnt, ck_tile::sequence, ck_tile::set_tile,
    ck_tile::static_distributed_tensor, ck_tile::static_for, ck_tile::store_tile, ck_tile::tile_distribution_encoding,
    ck_tile::tile_elementwise_in, ck_tile::tile_elementwise_inout, ck_tile::tuple, ck_tile::WarpGemmDispatcher;

// All that a distributed tensor asks of its distribution. `make_static_tile_distribution(Encoding{})` gives the rest,
// which only a window needs, and takes the compiler a fifth of a second.
template <int Registers, class Encoding> struct LazyDistribution {
  static constexpr bool is_static() { return true; }
  static constexpr LazyDistribution get_ys_to_d_descriptor() { return {}; }
  static constexpr int get_element_space_size() { return Registers; }
};

using f16 = ck_tile::half_t;

using bf16 = ck_tile::bf16_t;

DEV float from_f16(f16 x) { return x; }

// A constant that LLVM sees only after it has chosen its instructions. There is no static LDS, so that size is 0.
template <class T> DEV T unknown(T x) {
  return reinterpret<T>(reinterpret<u32>(x) ^ __builtin_amdgcn_groupstaticsize());
}

// Hidden, or LLVM may fuse the product that made it, and round that only once.
DEV f16 to_f16(float x) { return f16(opaque(x)); }

DEV float from_bf16(bf16 x) { return float_bits(u32(reinterpret<u16>(x)) << 16); }

// CK's own conversion truncates.
DEV bf16 to_bf16(float x) { return reinterpret<bf16>(__bf16(x)); }

using Pair = ck_tile::ext_vector_t<float, 2>;

template <class Tile> DEV Pair pair_at(const Tile& x, int r) { return {x.thread_buf_[r], x.thread_buf_[r + 1]}; }

template <class Tile, class Two> DEV void set_pair(Tile& tile, int r, Two both) {
  tile.thread_buf_[r] = both.x, tile.thread_buf_[r + 1] = both.y;
}

DEV Pair times_pair(Pair a, Pair b) {
#pragma clang fp contract(off)
  return a * b;
}

// A multiply-add can round into either half of a register. After plain conversions the halves must still be packed.
// Without `SignsZero` a zero may come out positive, which no dot can tell.
template <bool SignsZero = true> DEV auto pair_to_f16(Pair x) {
  ck_tile::ext_vector_t<f16, 2> both;
#if defined(__gfx950__)
  both = __builtin_convertvector(x, decltype(both));
#else
  for (int i = 0; i < 2; ++i) both[i] = f16(fmaf(x[i], unknown(1.0f), SignsZero ? opaque(-0.0f) : 0.0f));
#endif
  return SignsZero ? opaque(both) : both;  // or a store's conversion to words packs the halves again
}

// Rounds to nearest even, in about half the instructions of LLVM's integer sequence. Rounding x * (1 - 2^-16) to f32
// drops the low 16 bits of x * 2^-16, which the difference then lacks. The clamp keeps an infinity from becoming NaN.
template <bool SignsZero = true> DEV auto pair_to_bf16(Pair x) {
  using Rounded = ck_tile::ext_vector_t<bf16, 2>;
#if defined(__gfx950__)
  using Two = __bf16 __attribute__((ext_vector_type(2)));
  return reinterpret<Rounded>(__builtin_convertvector(x, Two));
#else
  Pair most = times_pair(x, Pair(1.0f - 0x1p-16f));
  for (int i = 0; i < 2; ++i) most[i] = __builtin_amdgcn_fmed3f(most[i], -0x1.fffffep127f, 0x1.fffffep127f);
  Pair rounded = times_pair(x - most, Pair(0x1p16f));
  if (SignsZero) for (int i = 0; i < 2; ++i) rounded[i] = copysignf(rounded[i], x[i]);
  const u32 word = __builtin_amdgcn_perm(reinterpret<u32>(rounded.y), reinterpret<u32>(rounded.x), 0x07060302);
  return reinterpret<Rounded>(word);
#endif
}

// An exponential may be off by its last bit, so a tie may as well go up. The minimum keeps any NaN from wrapping round.
DEV auto powers_to_bf16(Pair x) {
#if defined(__gfx950__)
  return pair_to_bf16(x);
#else
  const auto rounded = [](float y) { return smaller(reinterpret<u32>(y), 0x7fc00000u) + 0x8000; };
  return reinterpret<ck_tile::ext_vector_t<bf16, 2>>(__builtin_amdgcn_perm(rounded(x.y), rounded(x.x), 0x07060302));
#endif
}

DEV float to_tf32(float x) {
  const u32 bits = reinterpret<u32>(x);
  return x != x ? not_a_number() : float_bits((bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000);
}

using Halves = ck_tile::ext_vector_t<f16, 2>;

template <class T> DEV u32 two_halves(T low, T high) {
  return reinterpret<u32>(ck_tile::ext_vector_t<T, 2>{low, high});
}

DEV u32 add_f16s(u32 a, u32 b) {
#pragma clang fp contract(off)
  return reinterpret<u32>(reinterpret<Halves>(a) + reinterpret<Halves>(b));
}

DEV u32 sub_f16s(u32 a, u32 b) {
#pragma clang fp contract(off)
  asm("" : "+v"(a));  // or LLVM subtracts each half where it was made, and then packs them
  return reinterpret<u32>(reinterpret<Halves>(a) - reinterpret<Halves>(b));
}

DEV u32 mul_f16s(u32 a, u32 b) {
#pragma clang fp contract(off)
  return reinterpret<u32>(reinterpret<Halves>(a) * reinterpret<Halves>(b));
}

// For numbers that need no rounding.
DEV u32 exactly_f16s(float low, float high) { return reinterpret<u32>(__builtin_amdgcn_cvt_pkrtz(low, high)); }

DEV u32 exactly_bf16s(float low, float high) {
  return __builtin_amdgcn_perm(reinterpret<u32>(high), reinterpret<u32>(low), 0x07060302);
}

DEV float clamped(float x, float largest) { return x != x ? x : __builtin_amdgcn_fmed3f(x, largest, -largest); }

// Whether the chip converts OCP's fp8, or AMD's older fnuz.
DEV constexpr bool converts(bool fnuz) {
#if defined(__gfx950__) || defined(__gfx12__)
  return !fnuz;
#elif defined(__gfx942__)
  return fnuz;
#endif
  return false;
}

template <class Format, int Largest, bool Fnuz> DEV fp8 to_fp8(float x) {
  if constexpr (!converts(Fnuz)) return Format::encode(x);
  else if constexpr (Format::shift == 20) return __builtin_amdgcn_cvt_pk_fp8_f32(clamped(x, Largest), 0.0f, 0, false);
  else return __builtin_amdgcn_cvt_pk_bf8_f32(clamped(x, Largest), 0.0f, 0, false);
}

template <class Format, bool Fnuz> DEV float from_fp8(fp8 x) {
  if constexpr (!converts(Fnuz)) return Format::decode(x);
  else return Format::shift == 20 ? __builtin_amdgcn_cvt_f32_fp8(x, 0) : __builtin_amdgcn_cvt_f32_bf8(x, 0);
}

DEV float from_e4m3(fp8 x) { return from_fp8<E4M3, false>(x); }

DEV fp8 to_e4m3(float x) { return to_fp8<E4M3, 448, false>(x); }

// An e5m2 is the high byte of an f16.
DEV float from_e5m2(fp8 x) { return converts(false) ? from_fp8<E5M2, false>(x) : reinterpret<f16>(u16(x << 8)); }

DEV fp8 to_e5m2(float x) { return to_fp8<E5M2, 57344, false>(x); }

DEV float from_e4m3fnuz(fp8 x) { return from_fp8<E4M3FNUZ, true>(x); }

DEV fp8 to_e4m3fnuz(float x) { return to_fp8<E4M3FNUZ, 240, true>(x); }

DEV float from_e5m2fnuz(fp8 x) { return from_fp8<E5M2FNUZ, true>(x); }

DEV fp8 to_e5m2fnuz(float x) { return to_fp8<E5M2FNUZ, 57344, true>(x); }

// A product that is always rounded. Were it fused into a subtraction, x * k - max(x * k) could be far from zero.
DEV float times(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

// Hides how a lane's number was made. LLVM would regroup the sums, and hold one for each register through a loop.
template <class T> DEV T opaque(T x) {
  asm("" : "+v"(x));
  return x;
}

// LLVM would accumulate into a temporary `c` by v_fmac, and then copy the result. That has no form with `c` negated.
DEV float fma_anywhere(float a, float b, float c) { return fmaf(a, b, -opaque(-c)); }

// Saturates short of the least int, since `at_most` subtracts from it. Hidden, two bounds on one position become one.
DEV int room(int large, int small, int gap) {
  return opaque(larger(__builtin_elementwise_sub_sat(large, small), -2147483647 + 1024) - gap);
}

// A constant above 64, or below -16, would take a scalar register through the whole loop.
DEV bool at_most(int position, int limit) {
  if (position < -16 && position > -1024) {
    return -position % 64 >= opaque(__builtin_elementwise_sub_sat(-limit, -position / 64 * 64));
  }
  return position > 64 && position < 1024 ? position % 64 <= opaque(limit - position / 64 * 64) : position <= limit;
}

// LLVM 21 folds this into every matrix instruction that starts from it. A plain 0 that two of them share is
// copied into 16 registers on every iteration.
DEV float zero_in_lanes() { return float_bits(reinterpret<u32>(unknown(0.0f)) & threadIdx.x); }

// The same for what a loop's accumulator starts as. LLVM would set it once for each way round the loop.
template <class Tile> DEV void opaque_tile(Tile& tile) {
  static_for<0, Tile::get_thread_buffer_size(), 2>{}([&](int r) {
    Pair both = pair_at(tile, r);
    asm volatile("" : "+v"(both));
    set_pair(tile, r, both);
  });
}

DEV bool any_lane(bool x) { return __builtin_amdgcn_ballot_w64(x) != 0; }

DEV auto ballot(bool x) {
#if defined(__GFX9__)
  return u64(__builtin_amdgcn_ballot_w64(x));
#else
  return u32(__builtin_amdgcn_ballot_w32(x));
#endif
}

template <class T> DEV int set_bits(T x) { return __builtin_popcountll(x); }

DEV float power_of_2(float x) { return __builtin_amdgcn_exp2f(x); }

DEV float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

DEV float inverse_root(float x) { return __ocml_rsqrt_f32(x); }

// Brings all 64-byte lines of the kernel's arguments into the scalar cache at once. LLVM loads an argument only in the
// block that needs it, so the misses would follow each other.
template <int Bytes> DEV void prefetch_arguments() {
  constexpr int lines = (Bytes + 63) / 64;
  if constexpr (lines > 1) {
    const auto* const words = (const __attribute__((address_space(4))) u32*)__builtin_amdgcn_kernarg_segment_ptr();
    u32 firsts[lines];
    _Pragma("unroll") for (int line = 0; line < lines; ++line) firsts[line] = words[16 * line];
    __builtin_amdgcn_sched_barrier(0);
    _Pragma("unroll") for (int line = 0; line < lines; ++line) asm volatile("" ::"s"(firsts[line]));
  }
}

DEV int wave_number() { return ck_tile::get_warp_id(); }

// Tells the compiler that every lane holds the same value.
template <class T> DEV T uniform(T x) {
  return by_words(x, [](u32 word) { return u32(__builtin_amdgcn_readfirstlane(word)); });
}

// Unlike `?:`, it evaluates both.
template <class T> DEV T either(bool is_first, T first, T second) { return is_first ? first : second; }

DEV bool are_small(int a, int b) { return (u32(a) | (u32(b) - 1)) < 1 << 20; }

// For scalars. The half keeps the exact result further from an integer than f32's errors can carry it.
DEV int small_quotient(int a, int b) { return (float(a) + 0.5f) * reciprocal(float(b)); }

DEV int remainder_of(int a, int b, int ratio) { return u32(a) - u32(ratio) * u32(b); }

template <class T> DEV T from_lane(T x, int lane) {
  return by_words(x, [=](u32 word) -> u32 { return ck_tile::warp_shuffle(word, lane); });
}

template <int Control> DEV u32 by_dpp(u32 word) { return __builtin_amdgcn_update_dpp(0u, word, Control, 15, 15, true); }

// Within a row of 16 lanes, DPP does not go through the LDS's crossbar.
template <int Mask, class T> DEV T other_lane(T x) {
  return by_words(x, [](u32 word) -> u32 {
    if constexpr (Mask < 4) return by_dpp<0xe4 ^ 0x55 * Mask>(word);
    if constexpr (Mask == 4) return by_dpp<0x1b>(by_dpp<0x141>(word));  // mirrors 8 lanes, and then each 4
    if constexpr (Mask == 8) return by_dpp<0x128>(word);  // rotates the row by half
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

// Two 16-bit elements from each half of a wave of 32 become four in every lane: lower, upper, lower, upper. The LDS's
// crossbar sends each half's word to all the lanes, since a vector instruction would hold up the WMMAs.
template <class T, class Tile> DEV void join_halves(T* to, const Tile& tile, int r) {
  using Two = ck_tile::ext_vector_t<T, 2>;
  const int own = reinterpret<int>(Two{tile.thread_buf_[r], tile.thread_buf_[r + 1]});
  const int words[] = {__builtin_amdgcn_ds_swizzle(own, 0x00f), __builtin_amdgcn_ds_swizzle(own, 0x20f)};
  for (int i = 0; i < 4; ++i) to[i] = reinterpret<Two>(words[i % 2])[i / 2];
}

// Narrow elements as a word. Once LLVM has taken a word apart into bytes, it does not see that they make it up again.
template <class T> DEV u32 word_of(const T* elements, int step = 1) {
  if constexpr (sizeof(T) == 2) {
    return reinterpret<u32>(ck_tile::ext_vector_t<T, 2>{elements[0], elements[step]});
  } else {
    u32 word = 0;
    if (step == 1) __builtin_memcpy(&word, elements, 4);
    else for (int i = 0; i < 4; ++i) word |= u32(reinterpret<u8>(elements[i * step])) << 8 * i;
    return word;
  }
}

template <class T> DEV void set_word(T* elements, u32 word, int step = 1) {
  if constexpr (sizeof(T) == 2) {
    for (int i = 0; i < 2; ++i) elements[i * step] = reinterpret<ck_tile::ext_vector_t<T, 2>>(word)[i];
  } else {
    if (step == 1) __builtin_memcpy(elements, &word, 4);
    else for (int i = 0; i < 4; ++i) elements[i * step] = reinterpret<T>(u8(word >> 8 * i));
  }
}

DEV void e5m2s_to_f16(f16* to, const fp8* from) {
  for (int i = 0; i < 2; ++i)
    set_word(to + 2 * i, __builtin_amdgcn_perm(0, word_of(from), 0x010c000c + i * 0x02000200));
}

// An e4m3's exponent takes the place of f16's lowest. Only a NaN's code carries into the top bit of that exponent.
DEV void e4m3s_to_f16(f16* to, const fp8* from) {
  e5m2s_to_f16(to, from);
  for (int i = 0; i < 4; i += 2) {
    const u32 both = word_of(to + i), codes = both >> 1 & 0x3f803f80;
    const u32 small = (both & 0x80008000) | codes | ((codes + 0x800080) & 0x40004000);
    set_word(to + i, opaque(mul_f16s(small, two_halves<f16>(256, 256))));  // hidden, or LLVM multiplies each half
  }
}

// A loop carries narrow elements in words. One by one, LLVM would give each a register, and pack them every time.
template <class T, int N> DEV void to_words(u32 (&words)[N], const T* tile) {
  static_for<0, N, 1>{}([&](int r) { words[r] = word_of(tile + r * 4 / sizeof(T)); });
}

template <class T, int N> DEV void from_words(T* tile, const u32 (&words)[N], int step = 1) {
  _Pragma("unroll") for (int r = 0; r < N; ++r) set_word(tile + r * 4 / sizeof(T) * step, words[r], step);
}

// RDNA issues two additions as one if their registers are in different banks, as neighbours are.
DEV void add_pair(Pair& sum, Pair x) {
#if defined(__GFX9__)
  sum += x;
#else
  if (__builtin_constant_p(sum.x)) return void(sum += x);
  asm("" ::"v"(sum), "v"(x));
  sum = opaque(sum + x);
#endif
}

DEV float add_of(Pair x) { return x.x + x.y; }

// A NaN changes nothing. LLVM quietens each operand of a two-way maximum first, but not those of a three-way one.
DEV float neutral() { return unknown(not_a_number()); }

// The conversion does not saturate. A clamp that keeps NaNs takes three instructions, so a wave clamps only if it must.
template <class Format, int Largest, class To, class From> DEV void convert_to_fp8(To& to, const From& from) {
  constexpr int size = To::get_thread_buffer_size();
  u32 words[size / 4];
  const auto convert = [&](auto limit) __attribute__((always_inline, flatten)) {
    const auto two = [&](int r, u32 word, auto is_high) {
      const float x = limit(from.thread_buf_[r]), y = limit(from.thread_buf_[r + 1]);
      if constexpr (Format::shift == 20) return __builtin_amdgcn_cvt_pk_fp8_f32(x, y, word, is_high());
      else return __builtin_amdgcn_cvt_pk_bf8_f32(x, y, word, is_high());
    };
    // Each word overwrites its first value. A new register would be cleared first.
    _Pragma("unroll") for (int r = 0; r < size; r += 4)
      words[r / 4] = two(r + 2, two(r, reinterpret<u32>(from.thread_buf_[r]), std::false_type{}), std::true_type{});
  };
  float farthest = neutral();
  static_for<0, size, 1>{}([&](int r) { farthest = fmaxf(farthest, fabsf(from.thread_buf_[r])); });
  if (__builtin_expect(any_lane(farthest > Largest), false)) convert([](float x) { return clamped(x, Largest); });
  else convert([](float x) { return x; });
  from_words(to.thread_buf_.data, words);
}

DEV float maximum_of(Pair x) { return fmaxf(fmaxf(neutral(), x.x), x.y); }

DEV float minimum_of(Pair x) { return fminf(fminf(neutral(), x.x), x.y); }

// For offsets that shared no bit before the swizzle. Steps that flip alike differ only by an immediate.
template <int Flipped, class T> DEV T* swizzled_sum(T* buffer, int own, int step) {
  return buffer + (own ^ (step & Flipped)) + (step & ~Flipped);
}

// Neighbouring elements to the registers to[0], to[Step], ...
// `__restrict__` gives the access an alias scope. Without one, LLVM makes it wait for every direct load in flight.
template <int Width, int Step, class T> DEV void load_vector(T* to, const T* __restrict__ from) {
  if constexpr (Width == 1) {
    *to = *from;
  } else if constexpr (sizeof(T) == 1 && Width >= 4) {
    const auto vector = *reinterpret_cast<const ck_tile::ext_vector_t<u32, Width / 4>*>(from);
    for (int i = 0; i < Width; i += 4) set_word(to + i * Step, vector[i / 4], Step);
  } else {
    const auto vector = *reinterpret_cast<const ck_tile::ext_vector_t<T, Width>*>(from);
    for (int i = 0; i < Width; ++i) to[i * Step] = vector[i];
  }
}

template <int Width, int Step, class T> DEV void store_global(T* to, const T* from) {
  store_vector<Width, Step>(to, from);
}

template <int Width, int Step, class T> DEV void store_vector(T* __restrict__ to, const T* from) {
  if constexpr (Width == 1) {
    *to = *from;
  } else if constexpr (sizeof(T) == 1 && Width >= 4) {
    ck_tile::ext_vector_t<u32, Width / 4> vector;
    for (int i = 0; i < Width; i += 4) vector[i / 4] = word_of(from + i * Step, Step);
    *reinterpret_cast<decltype(vector)*>(to) = vector;
  } else {
    ck_tile::ext_vector_t<T, Width> vector;
    for (int i = 0; i < Width; ++i) vector[i] = from[i * Step];
    *reinterpret_cast<decltype(vector)*>(to) = vector;
  }
}

// The same for bytes that are `Step` registers apart. Four such stores share half of their transpose.
template <int Width, int Step, class T, class Tile> DEV void store_bytes(T* __restrict__ to, const Tile& tile, int r) {
  ck_tile::ext_vector_t<u32, Width / 4> vector;
  const auto word = [&](int i) { return word_of(&tile.thread_buf_[r - r % 4 + i * Step]); };
  const auto two = [&](int i) { return __builtin_amdgcn_perm(word(i + 1), word(i), r & 2 ? 0x07030602 : 0x05010400); };
  for (int i = 0; i < Width; i += 4)
    vector[i / 4] = __builtin_amdgcn_perm(two(i + 2), two(i), r & 1 ? 0x07060302 : 0x05040100);
  *reinterpret_cast<decltype(vector)*>(to) = vector;
}

template <u32 Word> DEV const void* repeated() {
  alignas(16) static const __device__ u32 words[4] = {Word, Word, Word, Word};
  return words;
}

DEV const void* zeros() { return repeated<0>(); }

template <class... Bools> DEV bool all_of(Bools... each) { return (each & ...); }

// A load that reads its fill from memory needs no select, so nothing waits for it. LLVM would not fold a test for null.
struct Fills {
  bool are_stored;
  const void* memory;
};

template <class T> DEV Fills fills_of(T fill) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &fill, sizeof(T));
  if (__builtin_constant_p(bits)) {
    if (bits == 0) return {true, zeros()};
    if (bits == ~u64(0) >> (64 - 8 * sizeof(T))) return {true, repeated<0xffffffff>()};
    // Minus infinity, in f32, bf16 and f16.
    if (sizeof(T) == 4 && bits == 0xff800000) return {true, repeated<0xff800000>()};
    if (sizeof(T) == 2 && bits == 0xff80) return {true, repeated<0xff80ff80>()};
    if (sizeof(T) == 2 && bits == 0xfc00) return {true, repeated<0xfc00fc00>()};
  }
  return {false, zeros()};
}

// A lane that is outside reads elsewhere, which costs less than a branch.
template <int Width, int Step, class T> DEV void load_global(T* to, const T* tensor, i64 offset, bool inside, T fill) {
  if (const Fills fills = fills_of(fill); fills.are_stored)
    return load_vector<Width, Step>(to, inside ? tensor + offset : static_cast<const T*>(fills.memory));
  T loaded[Width];
  load_vector<Width, 1>(loaded, tensor + (inside ? offset : 0));
  for (int i = 0; i < Width; ++i) to[i * Step] = inside ? loaded[i] : fill;
}

// LLVM would make the upper word by a second `v_mad_u64_u32`, for whose undefined half it may wait on any load.
DEV i64 times_stride(u32 position, i64 stride) {
  auto words = reinterpret<ck_tile::ext_vector_t<u32, 2>>(u64(position) * u32(stride));
  words[1] += unknown(position * u32(stride >> 32));
  return reinterpret<i64>(words);
}

DEV i64 scalar_step(i64 step) { return __builtin_constant_p(step) ? step : step ^ unknown(0u); }

// Hidden, so that a loop's products need no shift of their own.
DEV u64 in_bytes(i64 stride, int size) { return stride * size ^ unknown(0u); }

template <class T> DEV T load_scalar(const T* tensor, u64 bytes, bool inside, T fill) {
  const Fills fills = fills_of(fill);
  const T loaded = *static_cast<const T*>(inside ? (const char*)tensor + bytes : fills.memory);
  return uniform(inside || fills.are_stored ? loaded : fill);
}

template <class T> DEV T atomic_add(T* to, T x) {
  if constexpr (std::is_same_v<T, float>) return unsafeAtomicAdd(to, x);
  else return __hip_atomic_fetch_add(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T> DEV T atomic_exchange(T* to, T x) {
  return __hip_atomic_exchange(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T> DEV T atomic_cas(T* to, T x, T expected) {
  using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;
  Word old = reinterpret<Word>(expected);
  __hip_atomic_compare_exchange_strong(reinterpret_cast<Word*>(to), &old, reinterpret<Word>(x), __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return reinterpret<T>(old);
}

template <class T> DEV T atomic_maximum(T* to, T x) {
  if constexpr (std::is_same_v<T, float>) return atomic_update(to, [=](float old) { return fmaxf(old, x); });
  else return __hip_atomic_fetch_max(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T> DEV T atomic_minimum(T* to, T x) {
  if constexpr (std::is_same_v<T, float>) return atomic_update(to, [=](float old) { return fminf(old, x); });
  else return __hip_atomic_fetch_min(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEV f16 atomic_add_f16(f16* to, f16 x) { return atomic_update(to, [=](f16 old) { return f16(old + x); }); }

DEV bf16 atomic_add_bf16(bf16* to, bf16 x) {
  return atomic_update(to, [=](bf16 old) { return to_bf16(from_bf16(old) + from_bf16(x)); });
}

template <int Width, int Step> DEV void add_vector_f16(f16* to, const f16* x) {
#if defined(__gfx11__)
  atomic_update(reinterpret_cast<u32*>(to), [=](u32 old) { return add_f16s(old, two_halves(x[0], x[Step])); });
#else
  __builtin_amdgcn_global_atomic_fadd_v2f16((__attribute__((address_space(1))) Halves*)to, Halves{x[0], x[Step]});
#endif
}

template <int Width, int Step> DEV void add_vector_bf16(bf16* to, const bf16* x) {
#if defined(__gfx11__) || defined(__gfx90a__)
  atomic_update(reinterpret_cast<u32*>(to), [=](u32 old) {
    return two_halves(to_bf16(float_bits(old << 16) + from_bf16(x[0])),
                      to_bf16(float_bits(old & ~0xffff) + from_bf16(x[Step])));
  });
#else
  using Two = ck_tile::ext_vector_t<short, 2>;
  const Two both = reinterpret<Two>(two_halves(x[0], x[Step]));
  __builtin_amdgcn_global_atomic_fadd_v2bf16((__attribute__((address_space(1))) Two*)to, both);
#endif
}

DEV void release_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }

DEV void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }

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
  DEV Interval below(int hi) const {  // `first` is not negative by now. A plain 0 would clamp in a vector register
    Interval rest = *this;
    rest.count = smaller(larger(larger(hi, unknown(0)) - first, unknown(0)), count);
    return rest;
  }
  DEV bool holds(int position) const { return u32(position - skipped) < u32(count); }
};

// CK's buffers move signed bytes on every target, but not unsigned ones.
template <class T> DEV T* known_to_ck(T* pointer) { return pointer; }
DEV int8_t* known_to_ck(u8* pointer) { return reinterpret_cast<int8_t*>(pointer); }
DEV const int8_t* known_to_ck(const u8* pointer) { return reinterpret_cast<const int8_t*>(pointer); }

// The rows of a tile that are inside its tensor, and the bytes that they span. A single row's stride is its length.
template <class T> struct Rows : Interval {
  int stride;
  u32 bytes;
  // LLVM may clamp with a vector instruction, and would then loop over the lanes to use the result in a descriptor.
  DEV Rows(bool inside, Interval rows, i64 stride)
      : Interval(rows), stride(stride), bytes(uniform(count * unknown(inside ? int(stride * sizeof(T)) : 0))) {}
};

// A tensor view of the dense rows from the byte `origin`. The buffer's bounds drop the rows that are outside; for
// columns see `step_or_leave`.
template <int Width, class T>
DEV auto dense_rows(T* tensor, u64 origin, Rows<std::remove_const_t<T>> rows, Interval columns) {
  using namespace ck_tile;
  const u32 bytes = rows.bytes;
  __builtin_assume(bytes % sizeof(T) == 0);
  auto* const first = known_to_ck((T*)(u64(tensor) + origin + i64(columns.first) * sizeof(T)));
  const auto buffer = make_buffer_view<address_space_enum::global>(uniform(first), int(bytes / sizeof(T)));
  const auto descriptor = make_naive_tensor_descriptor(
      make_tuple(rows.count, columns.count), make_tuple(rows.stride, number<1>{}), number<Width>{}, number<1>{});
  return tensor_view<remove_cvref_t<decltype(buffer)>, remove_cvref_t<decltype(descriptor)>>{buffer, descriptor};
}

// A lane whose columns are outside moves 2 GiB away, where the buffer's bounds drop it. CK's own check would mask what
// is loaded, and so wait for it at once.
template <int Size> DEV int step_or_leave(int step, bool inside) { return unknown(inside ? step : INT_MIN / Size); }

// Of this lane's vector, in elements from the start of the buffer.
template <class Window> DEV int offset_in(const Window& window) {
  const auto index = window.get_window_origin() + window.get_tile_distribution().calculate_index();
  return window.get_bottom_tensor_view().get_tensor_descriptor().calculate_offset(index);
}

template <class Window> DEV void atomic_add_window(const Window& window, float x) {
  const auto& buffer = window.get_bottom_tensor_view().get_buffer_view();
  ck_tile::thread_buffer<float, 1> one;
  one(0) = x;
  ck_tile::amd_buffer_atomic_add<float, 1>(one, buffer.p_data_, offset_in(window), true, buffer.buffer_size_);
}

// A tile's registers r, r + step, ... as a smaller tile: one vector of an access, or one instruction's share of a dot.
// Returned by value, a short one would be taken apart and packed into integers.
template <class Part, class Tile> DEV const Part& part_of(const Tile& tile, int r, int step = 1, Part&& part = {}) {
  using T = typename Part::DataType;
#if defined(__gfx950__)
  constexpr bool by_words = sizeof(T) == 1 || std::is_same_v<T, bf16>;  // or LLVM packs each register's halves again
#else
  constexpr bool by_words = sizeof(T) == 1;
#endif
  if constexpr (by_words && sizeof(part) >= 4) {
    ck_tile::ext_vector_t<u32, sizeof(part) / 4> words;
    for (int i = 0; i < sizeof(part) / 4; ++i)
      words[i] = word_of(&tile.thread_buf_[r + i * 4 / sizeof(T) * step], step);
    __builtin_memcpy(&part.thread_buf_, &words, sizeof(part));
  } else {
    for (int i = 0; i < part.thread_buf_.N; ++i) part.thread_buf_[i] = reinterpret<T>(tile.thread_buf_[r + i * step]);
  }
  return part;
}

// The registers from r of a tile that is an expression, and has no variable.
template <int Count, class Element> DEV auto registers_of(Element element, int r) {
  struct { ck_tile::thread_buffer<decltype(element(0)), Count> thread_buf_; } tile;
  for (int i = 0; i < Count; ++i) tile.thread_buf_[i] = element(r + i);
  return tile;
}

template <class Tile, class Part> DEV void set_part(Tile& tile, const Part& part, int r, int step = 1) {
  if constexpr (sizeof(typename Part::DataType) == 1 && sizeof(part) >= 4) {
    u32 words[sizeof(part) / 4];
    to_words(words, part.thread_buf_.data);
    from_words(&tile.thread_buf_[r], words, step);
  } else {
    for (int i = 0; i < part.thread_buf_.N; ++i) tile.thread_buf_[r + i * step] = part.thread_buf_[i];
  }
}

template <class T, int Count> struct Fragment {
  using DataType = T;
  ck_tile::thread_buffer<T, Count> thread_buf_;
  // As one operand of a builtin. Those for e2m1 are twice as long as their data.
  template <class Word, int Words = Count * sizeof(T) / sizeof(Word)> DEV auto as() const {
    ck_tile::ext_vector_t<Word, Words> words = __builtin_nondeterministic_value(words);
    __builtin_memcpy(&words, &thread_buf_, sizeof thread_buf_);
    if constexpr (Words == 1) return words[0];
    else return words;
  }
  template <class Vector> DEV void set(Vector all) { __builtin_memcpy(&thread_buf_, &all, sizeof all); }
};

// What a WarpGemm has, for the matrix instructions that CK lacks.
template <class T, int A, int B, class Sum, int C> struct Fragments {
  using AWarpTensor = Fragment<T, A>;
  using BWarpTensor = Fragment<T, B>;
  using CWarpTensor = Fragment<Sum, C>;
};

// Where a direct load goes. It is one address for all lanes: the hardware adds each lane's place.
template <class T> DEV auto lds_window(T* first) {
  using namespace ck_tile;
  const auto one = make_tuple(number<1>{}, number<1>{});
  const auto none = make_tuple(number<0>{}, number<0>{});
  return make_tile_window(make_naive_tensor_view<address_space_enum::lds>(known_to_ck(first), one, none), one, {0, 0});
}

DEV u32 lds_address(void* pointer) { return u32(u64((__attribute__((address_space(3))) void*)pointer)); }

// A transposing read cannot have an alias scope, so in a kernel with such reads the direct loads are kept out of LLVM's
// sight. The nop covers the hazards that LLVM then cannot: a write of M0, and a vector instruction's of the descriptor.
template <class T, class Window> DEV void async_load_unseen(T* first, const Window& window) {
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
  for (int i = 0; i < 4; ++i) to[i] = reinterpret<T>(four[i]);
}

// On gfx11 LLVM would wait for every load in flight before a barrier that it can see.
DEV void sync_shared() {
#if defined(__gfx11__)
  asm volatile("s_waitcnt lgkmcnt(0)\ns_barrier" ::: "memory");
#else
  asm volatile("" ::: "memory");  // or LLVM may sink a read past the barrier, into the block that uses it
  ck_tile::block_sync_lds();
#endif
}

// LLVM's scheduler moves nothing across this.
DEV void in_order() { __builtin_amdgcn_sched_barrier(0); }

// Scalar instructions may still cross it, and so run while the wave would wait.
DEV void vectors_in_order() { __builtin_amdgcn_sched_barrier(4); }

// RDNA issues two multiply-adds as one if their operands are in different banks, as neighbours along k are. So every
// other sum lags by a step. Left free, LLVM would undo that, and would put the steps off until their operands spill.
template <int M, int N, int K> DEV void multiply_add_skewed(const float* a, const float* b, float* c) {
  _Pragma("unroll") for (int step = 0; step <= K; ++step) {
    _Pragma("unroll") for (int r = 0; r < M * N; ++r)
      if (const int k = step - r % 2; k >= 0 && k < K) c[r] = fmaf(a[r % M * K + k], b[r / M * K + k], c[r]);
    in_order();
  }
  _Pragma("unroll") for (int r = 0; r < M * N; ++r) asm volatile("" ::"v"(c[r]) : "memory");
}

template <int Level> DEV void set_priority() {
  in_order();
  __builtin_amdgcn_s_setprio(Level);
  in_order();
}

// `run(0)` to `run(Count - 1)`, spread evenly over `Slots` slots from `First`.
template <int First, int Slots, int Count, class Run> struct Spread {
  static constexpr int first = First, slots = Slots, count = Count;
  Run run;
};

template <int First, int Slots = 1, int Count = 1, class Run> DEV Spread<First, Slots, Count, Run> spread(Run run) {
  return {run};
}

// The spreads' items in the order of their slots. Each is its spread's number, its own, and whether it ends its slot.
template <class... Spreads> struct Merged {
  struct { int spread, item; bool is_last; } at[(Spreads::count + ...)] = {};
  constexpr Merged() {
    constexpr int first[] = {Spreads::first...}, slots[] = {Spreads::slots...}, count[] = {Spreads::count...};
    int done[sizeof...(Spreads)] = {};
    for (int slot = 0, n = 0; n < (Spreads::count + ...); ++slot) {
      for (int s = 0; s < int(sizeof...(Spreads)); ++s)
        while (done[s] < count[s] && first[s] + done[s] * slots[s] / count[s] == slot) at[n++] = {s, done[s]++, false};
      if (n) at[n - 1].is_last = true;
    }
  }
};

template <class... Spreads, int... N> DEV void run_merged(tuple<Spreads...> spreads, sequence<N...>) {
  constexpr Merged<Spreads...> order;
  in_order();
  (void)(const int[]){(spreads.template at<order.at[N].spread>().run(order.at[N].item),
                       order.at[N].is_last ? in_order() : void(), 0)...};
}

// Runs them all, slot by slot. Within a slot the order is LLVM's.
template <class... Spreads> DEV void interleave(Spreads... spreads) {
  run_merged(tuple<Spreads...>(spreads...), ck_tile::make_index_sequence<(Spreads::count + ...)>{});
  asm volatile("" ::: "memory");  // or LLVM may sink the last loads out of the block
}

DEV void end_phase() {
  in_order();
  sync_shared();
  in_order();
}

// The result of gfx950's longest MFMA needs 20 wait states. LLVM 21 looks back over 19, and so adds none to a gap of
// exactly that. It does not count inline assembly.
template <bool InAgprs, class Sums> DEV void add_wait_state(Sums& sums) {
  auto all = reinterpret<ck_tile::ext_vector_t<float, 16>>(sums.thread_buf_);
  if constexpr (InAgprs) asm("s_nop 0" : "+a"(all));
  else asm("s_nop 0" : "+v"(all));
  __builtin_memcpy(&sums.thread_buf_, &all, sizeof all);
}

// Emits nothing, but needs its operand now. LLVM 21 does not know that WMMA needs every lane, and would
// sink it into a branch that stores its result.
template <class T> DEV void keep_here(T x) { asm volatile("" ::"v"(x)); }
