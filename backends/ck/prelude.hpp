// Helpers for AMD targets, over CK-tile. Blank lines part the definitions; see cxx/prelude.py.

using f16 = ck_tile::half_t;

using bf16 = ck_tile::bf16_t;

DEV float from_f16(f16 x) { return x; }

DEV f16 to_f16(float x) { return f16(x); }

DEV float from_bf16(bf16 x) { return float_bits(u32(reinterpret<u16>(x)) << 16); }

// CK's own conversion truncates.
DEV bf16 to_bf16(float x) { return reinterpret<bf16>(__bf16(x)); }

DEV float power_of_2(float x) { return __builtin_amdgcn_exp2f(x); }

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

template <class T, class Layout> struct Tile : ck_tile::static_distributed_tensor<T, Layout> {
  DEV T& operator[](int r) { return this->get_thread_buffer()(r); }
  DEV const T& operator[](int r) const { return this->get_thread_buffer()[r]; }
};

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

// A tile window on dense rows. The buffer's bounds drop the rows that are outside; columns need a check of their own.
template <class Layout, int Width, bool ChecksColumns, class T>
DEV auto window(T* origin, bool inside, Stretch rows, i64 stride, Stretch columns) {
  using namespace ck_tile;
  const int size = inside && rows.count > 0 && columns.count > 0 ? (rows.count - 1) * int(stride) + columns.count : 0;
  // LLVM may clamp with a vector instruction, and would then loop over the lanes to use the result in a descriptor.
  T* const first = origin + rows.first * stride + columns.first;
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

// Where a wave's direct loads land. The hardware adds each lane's place, so the origin takes it away again.
template <class Layout, int RowPitch, int ColumnPitch, class T> DEV auto landing(T* stage) {
  using namespace ck_tile;
  const auto view = make_naive_tensor_view<address_space_enum::lds>(stage, Layout::get_lengths(),
                                                                    make_tuple(number<RowPitch>{}, number<ColumnPitch>{}));
  const auto own = Layout{}.calculate_index(array<index_t, 2>{0, get_lane_id()});
  return make_tile_window(view, Layout::get_lengths(), {-own[0], -own[1]});
}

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
