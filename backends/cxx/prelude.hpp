// Helpers for both GPU backends. Blank lines part the definitions; see prelude.py.

#define DEV __device__ __forceinline__

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using i8 = signed char;

using i16 = short;

using i64 = long long;

using u8 = unsigned char;

using u16 = unsigned short;

using u32 = unsigned;

using u64 = unsigned long long;

using fp8 = u8;  // any float of 8 bits or fewer

template <class To, class From> DEV To reinterpret(From from) {
  union { From from; To to; } both{from};
  return both.to;
}

DEV float float_bits(u32 bits) { return reinterpret<float>(bits); }

DEV float infinity() { return float_bits(0x7f800000); }

DEV float not_a_number() { return float_bits(0x7fc00000); }

DEV bool within(int x, int lo, int hi) { return lo <= x && x < hi; }

template <class T> DEV T larger(T a, T b) { return a > b ? a : b; }

template <class T> DEV T smaller(T a, T b) { return a < b ? a : b; }

// A divisor of 0 counts as 1, so that it cannot carry an index past a bounds check. With no branch, a division can
// leave its loop.
template <class T> DEV T nonzero(T b) { return T(-1) < T(0) ? b + (b == 0) : larger(b, T(1)); }

template <class T> DEV T quotient(T a, T b) { return a / nonzero(b); }

template <class T> DEV T leftover(T a, T b) { return a % nonzero(b); }

// For a divisor that is not negative. U is T without its sign.
template <class T, class U> DEV T floor_div_by_size(T a, T b) {
  const T sign = a >> (8 * sizeof(T) - 1);
  return T(quotient<U>(a ^ sign, b)) ^ sign;
}

template <class T, class U> DEV T floor_mod_by_size(T a, T b) {
  const T sign = a >> (8 * sizeof(T) - 1);
  return (T(leftover<U>(a ^ sign, b)) ^ sign) + (b & sign);
}

template <class T> DEV T floor_div(T a, T b) {
  const T rest = leftover(a, b);
  return quotient(a, b) - (rest != 0 && (rest ^ b) < 0);
}

template <class T> DEV T floor_mod(T a, T b) {
  const T rest = leftover(a, b);
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

// Rounds to nearest even and saturates; NaN gives zero.
template <class T, T Lowest, T Highest> DEV T to_integer(float x) {
  x = rintf(x);
  return x != x ? T(0) : x <= float(Lowest) ? Lowest : x >= float(Highest) ? Highest : T(x);
}

// In its low bits, the code of the small float that is nearest to `size`. Adding a number whose last place is that
// format's step there rounds it, and leaves the count of steps.
template <int Fraction, int Bias> DEV u32 nearest_code(float size) {
  const u32 least = (128 - Bias) << 23, binade = larger(reinterpret<u32>(size) & 0x7f800000, least);
  return reinterpret<u32>(size + float_bits(binade + ((23 - Fraction) << 23))) + ((binade - least) >> (23 - Fraction));
}

// Fraction: bits after the point. Largest: the code of the largest finite number.
// Fnuz: 0x80 is the only NaN, and there is no negative zero.
template <int Fraction, int Bias, int Largest, bool Fnuz> struct Fp8 {
  static constexpr int shift = 23 - Fraction;
  // Its exponent takes the place of f32's lowest, denormals and all. It does not know e5m2's infinities.
  static DEV float decode(fp8 x) {
    const float small = float_bits(u32(i8(x)) << shift & (0x80000000 | 0x7f << shift));
    const bool is_nan = Fnuz ? reinterpret<u32>(small) == 0x80000000 : fabsf(small) > float_bits(Largest << shift);
    return is_nan ? not_a_number() : times(small, float_bits((254 - Bias) << 23));
  }
  static DEV fp8 encode(float x) {
    const u32 code = nearest_code<Fraction, Bias>(fminf(fabsf(x), decode(Largest))) & 0x7f;
    const u32 sign = reinterpret<u32>(x) >> 24 & 0x80, number = Fnuz && code == 0 ? 0 : sign | code;
    return x == x ? number : Fnuz ? 0x80 : 0x7f;
  }
};

using E4M3 = Fp8<3, 7, 0x7e, false>;

using E5M2 = Fp8<2, 15, 0x7b, false>;

using E4M3FNUZ = Fp8<3, 8, 0x7f, true>;

using E5M2FNUZ = Fp8<2, 16, 0x7f, true>;

DEV float from_tf32(float x) { return x; }

DEV float from_e8m0(fp8 x) { return float_bits(x == 255 ? 0x7fc00000 : larger(u32(x) << 23, 0x400000u)); }

DEV fp8 to_e8m0(float x) {
  const u32 bits = reinterpret<u32>(x) & 0x7fffffff;
  return x != x ? 255 : bits < 0x600000 ? 0 : smaller((bits + 0x400000) >> 23, 254u);
}

// Its exponent takes the place of f32's lowest, denormals and all.
DEV float from_e2m1(fp8 x) { return times(float_bits((u32(x) << 22 | u32(x) << 28) & 0x81c00000), 0x1p126f); }

DEV u32 spread_nibbles(u8 x) { return x * 0x1001u & 0xf000f; }

// Two e2m1, in the halves of a word.
template <int Shift> DEV u32 spread_e2m1(u32 x) { return (x << Shift | x << 12) & (0x80008000 | 0x70007 << Shift); }

DEV fp8 to_e2m1(float x) {
  const u32 code = nearest_code<1, 1>(fminf(fmaxf(fabsf(x), 0.0f), 6.0f));
  return (code & 7) | (x == x ? reinterpret<u32>(x) >> 28 & 8 : 0);
}

// Replaces an element by compare-and-swap on its word, and gives the old one. The first guess may be stale.
template <class T, class Update> DEV T atomic_update(T* to, Update update) {
  const int skew = sizeof(T) == 4 ? 0 : u64(to) & 3, shift = 8 * skew;
  u32* const word = reinterpret_cast<u32*>(reinterpret_cast<char*>(to) - skew);
  for (u32 seen = sizeof(T) == 4 ? *word : u32(*reinterpret_cast<u16*>(to)) << shift;;) {
    T old;
    u32 bits = seen >> shift;
    memcpy(&old, &bits, sizeof(T));
    const T updated = update(old);
    memcpy(&bits, &updated, sizeof(T));
    const u32 found = atomic_cas(word, seen ^ (bits ^ seen >> shift) << shift, seen);
    if (found == seen) return old;
    seen = found;
  }
}

// Adds one element of each lane to a wave's histogram, in which this lane's register r counts the bin lane + r * Lanes.
// A ballot of each bit tells every lane who has its bins.
template <int Lanes, int Bins> DEV void tally(int* counts, int x, bool is_counted, int lane) {
  constexpr int registers = (Bins + Lanes - 1) / Lanes;
  auto mine = ballot(is_counted && u32(x) < Bins);
  FOR(bit, 6) if (1 << bit < Lanes) mine &= ballot(x >> bit & 1) ^ (decltype(mine)(lane >> bit & 1) - 1);
  decltype(mine) high[5];
  FOR(bit, 5) if (1 << bit < registers) high[bit] = ballot(x & Lanes << bit);
  FOR(r, registers) {
    auto own = mine;
    FOR(bit, 5) if (1 << bit < registers) own &= r >> bit & 1 ? high[bit] : ~high[bit];
    counts[r] += set_bits(own);
  }
}

// Applies an exchange of 32-bit words between lanes to a value of any size.
template <class T, class Exchange> DEV T by_words(T x, Exchange exchange) {
  if constexpr (sizeof(T) == 8) {
    const u64 bits = reinterpret<u64>(x);
    return reinterpret<T>(u64(exchange(u32(bits >> 32))) << 32 | exchange(u32(bits)));
  } else if constexpr (sizeof(T) == 4) {
    return reinterpret<T>(exchange(reinterpret<u32>(x)));
  } else if constexpr (sizeof(T) == 2) {
    return reinterpret<T>(u16(exchange(reinterpret<u16>(x))));
  } else {
    return T(exchange(u32(x)));
  }
}

template <int Mask, int Shift> DEV int swizzled(int offset) { return offset ^ (offset >> Shift & Mask); }
// Of a sum without carries. Most of the register's part becomes an immediate, so few addresses are held.
template <int Mask, int Shift> DEV int swizzled(int thread, int reg) {
  const int own = swizzled<Mask, Shift>(reg);
  return (swizzled<Mask, Shift>(thread) ^ (own & Mask)) + (own & ~Mask);
}

template <class T> DEV T load_scalar(const T* tensor, i64 offset, bool inside, T fill) {
  load_global<1, 1>(&fill, tensor, offset, inside, fill);
  return uniform(fill);
}

DEV void multiply_add(float* c, const float* a, const float* b) { *c = fmaf(*a, *b, *c); }

DEV bool at_most(int position, int limit) { return position <= limit; }

DEV int saturated(i64 x) { return int(smaller<i64>(larger<i64>(x, -2147483647), 2147483647)); }

// Up to here, folding a shift into a multiply-add costs about as much accuracy as rounding the exponent does.
DEV bool is_large(float shift) { return !(fabsf(shift) <= 64.0f); }

template <class Registers> DEV bool any_of(const Registers& flags) {
  bool found = false;
  _Pragma("unroll") for (int i = 0; i < int(sizeof flags); ++i) found |= flags[i];
  return found;
}

// The largest magnitude, by two chains that do not wait for each other.
template <class Registers> DEV float farthest(const Registers& x) {
  float largest[2] = {};
  _Pragma("unroll") for (int i = 0; i < int(sizeof x / 4); ++i) largest[i % 2] = fmaxf(largest[i % 2], fabsf(x[i]));
  return fmaxf(largest[0], largest[1]);
}

// Markstein's correction. With the correctly rounded 1 / b it rounds a / b correctly, if no step overflows or
// underflows. A zero keeps its sign if b is positive.
DEV float corrected_quotient(float a, float b, float inverse) {
  const float estimate = times(a, inverse);
  return fmaf(-fmaf(b, estimate, -a), inverse, estimate);
}

// Divides x[r] by divisors[which(r)]. A wave with a number of extreme size, or a negative divisor, divides in full.
template <class Registers, class Divisors, class Which>
DEV void divide_all(Registers& x, const Divisors& divisors, Which which) {
  constexpr int count = sizeof x / 4;
  const auto rank = [](float a) { return 2 * reinterpret<u32>(a) - 1; };  // by magnitude, but zero is last
  u32 least = ~0u;
  _Pragma("unroll") for (int r = 0; r < count; ++r) least = smaller(least, rank(x[r]));
  bool is_ordinary = (least >= rank(0x1p-76f)) & (farthest(x) <= 0x1p76f);
  _Pragma("unroll") for (int r = 0; r < int(sizeof divisors / 4); ++r)
    is_ordinary &= (divisors[r] >= 0x1p-40f) & (divisors[r] <= 0x1p40f);
  if (__builtin_expect(any_lane(!is_ordinary), false)) {
    _Pragma("unroll") for (int r = 0; r < count; ++r) x[r] /= divisors[which(r)];
  } else {
    _Pragma("unroll") for (int r = 0; r < count; ++r)
      x[r] = corrected_quotient(x[r], divisors[which(r)], 1.0f / divisors[which(r)]);
  }
}

// A minimax polynomial, good to 1e-6 of the result up to 0.5.
DEV float small_tangent(float x) {
  const float square = x * x;
  return x * fmaf(square, fmaf(square, fmaf(square, -0.0447506297f, 0.132053593f), -0.333281593f), 1.0f);
}

DEV float logistic(float x) { return reciprocal(1.0f + power_of_2(x * -1.44269504f)); }

// Without the library's branches. Near zero the exponential would cancel, so the polynomial takes over.
DEV float hyperbolic_tangent(float x) {
  const float rest = fmaf(-2.0f, reciprocal(power_of_2(x * 2.88539008f) + 1.0f), 1.0f);
  return fabsf(x) <= 0.5f ? small_tangent(x) : rest;
}

// A wave whose arguments are all small needs only the polynomial.
template <class Registers> DEV void hyperbolic_tangents(Registers& x) {
  constexpr int count = sizeof x / 4;
  if (any_lane(farthest(x) > 0.5f)) _Pragma("unroll") for (int i = 0; i < count; ++i) x[i] = hyperbolic_tangent(x[i]);
  else _Pragma("unroll") for (int i = 0; i < count; ++i) x[i] = small_tangent(x[i]);
}

// Without the library's branches, around which LLVM would spill an epilogue's tile. Minimax polynomials give
// erf(x) / x - 1 near zero and log2(erfc(x)) / x beyond, and the result is within 2 ulps. From 4 on it rounds to 1.
DEV float error_function(float x) {
  const float square = x * x, size = fminf(fabsf(x), 4.0f);
  const float near = fmaf(fmaf(fmaf(fmaf(fmaf(-0.000603366f, square, 0.005001376f), square, -0.026772043f),
      square, 0.112819605f), square, -0.37612507f), square, 0.12837915f);
  const float far = fmaf(fmaf(fmaf(fmaf(fmaf(0.0003099005f, size, -0.004648075f), size, 0.03305528f),
      size, -0.15191136f), size, -0.9171087f), size, -1.6281137f);
  const float small = fmaf(near, x, x), large = copysignf(1.0f - power_of_2(far * size), x);
  return fabsf(x) >= 0.875f ? large : small;
}
