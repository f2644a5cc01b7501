// What every header from ckdsl shares. It repeats in C the checks and the launch of ckdsl's Python runtime.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if CKDSL_CUDA
#include <cuda.h>  // for types alone: the driver's functions are found through the runtime
#include <cuda_runtime_api.h>
#if CUDART_VERSION < 12080
#error "this header needs CUDA 12.8 or later"
#endif
#define CKDSL_API(name) cuda##name
typedef cudaLibrary_t ckdsl_module;
typedef cudaKernel_t ckdsl_function;
#else
#if !defined(__HIP_PLATFORM_AMD__) && !defined(__HIP_PLATFORM_NVIDIA__)
#define __HIP_PLATFORM_AMD__
#endif
#include <hip/hip_runtime_api.h>
#define CKDSL_API(name) hip##name
typedef hipModule_t ckdsl_module;
typedef hipFunction_t ckdsl_function;
#endif

typedef CKDSL_API(Stream_t) ckdsl_stream;
// NULL for success, and otherwise a message that is never freed.
typedef const char* ckdsl_error;

enum { CKDSL_MOST_AXES = 16, CKDSL_MOST_BUILDS = 16, CKDSL_MOST_ARGUMENTS = 512, CKDSL_COUNTERS = 1024 };
// A kernel's device memory holds zeros for empty inputs, room for empty outputs, and then the work counters.
enum { CKDSL_SPACING = 128, CKDSL_FIRST_COUNTER = 2, CKDSL_VECTOR = 16 };

typedef struct {
  ckdsl_stream stream;
  uint64_t thread;
  unsigned long long capture;
} ckdsl_counter_key;

// A kernel that is loaded on one device. Any thread may launch it.
typedef struct {
  int device, processors;
  ckdsl_module modules[CKDSL_MOST_BUILDS];
  ckdsl_function functions[CKDSL_MOST_BUILDS];
  char* memory;
  bool is_locked;
  int counters;
  ckdsl_counter_key keys[CKDSL_COUNTERS];
#if CKDSL_CUDA
  __typeof__(&cuTensorMapEncodeTiled) encode;
  CUresult (*fill_16)(CUdeviceptr, unsigned short, size_t, CUstream);
  CUresult (*fill_32)(CUdeviceptr, unsigned int, size_t, CUstream);
#endif
} ckdsl_kernel;

#define CKDSL_REQUIRE(condition, message) \
  do {                                    \
    if (!(condition)) return message;     \
  } while (0)
#define CKDSL_TRY(call)                    \
  do {                                     \
    ckdsl_error ckdsl_failure = (call);    \
    if (ckdsl_failure) return ckdsl_failure; \
  } while (0)

static inline ckdsl_error ckdsl_check(CKDSL_API(Error_t) status) {
  return status == CKDSL_API(Success) ? NULL : CKDSL_API(GetErrorString)(status);
}

// Host expressions. Integers are wide enough never to wrap, and `fault` notes a division by zero.

__extension__ typedef __int128 ckdsl_int;

static inline ckdsl_int ckdsl_mul(ckdsl_int a, ckdsl_int b, bool* fault) {
  const double size = (double)a * (double)b;
  if (size > -1e36 && size < 1e36) return a * b;
  *fault = true;
  return 0;
}

static inline ckdsl_int ckdsl_floordiv(ckdsl_int a, ckdsl_int b, bool* fault) {
  if (b) return a / b - (a % b && (a < 0) != (b < 0));
  *fault = true;
  return 0;
}

static inline ckdsl_int ckdsl_mod(ckdsl_int a, ckdsl_int b, bool* fault) { return a - b * ckdsl_floordiv(a, b, fault); }

static inline double ckdsl_div(double a, double b, bool* fault) {
  if (b != 0) return a / b;
  *fault = true;
  return 0;
}

// Tensors.

typedef struct {
  uintptr_t address;
  int rank, size;  // `size` is an element's
  bool is_empty;
  int dense_axis;  // or -1
  int64_t shape[CKDSL_MOST_AXES], strides[CKDSL_MOST_AXES];
  int64_t passed[CKDSL_MOST_AXES];  // the strides that the kernel is given
  int64_t low, high;                // the bytes that it spans, from its address
} ckdsl_array;

// False if an extent is out of range, the strides reach beyond any memory, or the address is null or misaligned.
static inline bool ckdsl_take(ckdsl_array* x, const void* data, int size, int rank, const int64_t* shape,
                              const int64_t* strides) {
  const ckdsl_int most = (ckdsl_int)1 << 56;
  ckdsl_int elements = 1, low = 0, high = 1;
  x->address = (uintptr_t)data, x->rank = rank, x->size = size, x->is_empty = false, x->dense_axis = -1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] < 0 || shape[axis] > INT32_MAX - (1 << 21) + 1) return false;
    x->shape[axis] = shape[axis];
    x->strides[axis] = x->passed[axis] = strides ? strides[axis] : (int64_t)elements;
    x->is_empty |= !shape[axis];
    elements = elements * shape[axis] < most ? elements * shape[axis] : most;
    const ckdsl_int reach = (ckdsl_int)x->strides[axis] * (shape[axis] - 1);
    *(reach < 0 ? &low : &high) += reach;
  }
  x->low = x->is_empty ? 0 : (int64_t)(low * size), x->high = x->is_empty ? 0 : (int64_t)(high * size);
  return x->is_empty || (data && x->address % size == 0 && high - low < most);
}

typedef struct {
  int64_t step, most, rest;  // `rest` is the greatest sum of the later terms
} ckdsl_term;

// Whether some multiples of the terms' steps add up to `target`. When `work` runs out, the answer is yes.
static inline bool ckdsl_can_sum(const ckdsl_term* terms, int count, int64_t target, int* work) {
  if (!count) return !target;
  int64_t times = target / terms->step < terms->most ? target / terms->step : terms->most;
  for (; times >= 0 && target - times * terms->step <= terms->rest; --times)
    if (--*work < 0 || ckdsl_can_sum(terms + 1, count - 1, target - times * terms->step, work)) return true;
  return false;
}

// Keeps the terms in descending order of step, with equal steps merged.
static inline int ckdsl_add_term(ckdsl_term* terms, int count, int64_t step, int64_t most) {
  int at = 0;
  if (!step || !most) return count;
  while (at < count && terms[at].step > step) ++at;
  if (at < count && terms[at].step == step) return terms[at].most += most, count;
  memmove(terms + at + 1, terms + at, (size_t)(count - at) * sizeof *terms);
  terms[at].step = step, terms[at].most = most;
  return count + 1;
}

// Whether they share a byte: whether steps up from a's first and down from b's last can meet.
static inline bool ckdsl_overlap(const ckdsl_array* a, const ckdsl_array* b) {
  const int64_t distance = (int64_t)(b->address - a->address);
  if (a->is_empty || b->is_empty || distance + b->high <= a->low || a->high <= distance + b->low) return false;
  ckdsl_term terms[2 * CKDSL_MOST_AXES + 1];
  int count = ckdsl_add_term(terms, 0, 1, a->size + b->size - 2), work = 1000000;
  for (int side = 0; side < 2; ++side) {
    const ckdsl_array* x = side ? b : a;
    for (int axis = 0; axis < x->rank; ++axis) {
      const int64_t stride = x->shape[axis] > 1 ? x->strides[axis] : 0;
      count = ckdsl_add_term(terms, count, (stride < 0 ? -stride : stride) * x->size, x->shape[axis] - 1);
    }
  }
  int64_t rest = 0;
  for (int at = count - 1; at >= 0; --at) terms[at].rest = rest, rest += terms[at].step * terms[at].most;
  return ckdsl_can_sum(terms, count, distance + b->high - 1 - a->low, &work);
}

// If two elements coincide, so do two whose indices are 0 up to the axis where they first differ.
static inline bool ckdsl_overlaps_itself(const ckdsl_array* x) {
  for (int axis = 0; axis < x->rank && !x->is_empty; ++axis) {
    if (x->shape[axis] == 1) continue;
    ckdsl_array first, others;
    int64_t shape[CKDSL_MOST_AXES];
    memcpy(shape, x->shape, (size_t)x->rank * sizeof *shape);
    shape[axis] = 1;
    ckdsl_take(&first, (const void*)x->address, x->size, x->rank - axis, shape + axis, x->strides + axis);
    shape[axis] = x->shape[axis] - 1;
    const void* second = (const void*)(x->address + (uintptr_t)(x->strides[axis] * x->size));
    ckdsl_take(&others, second, x->size, x->rank - axis, shape + axis, x->strides + axis);
    if (ckdsl_overlap(&first, &others)) return true;
  }
  return false;
}

// Finds a tensor's dense axis. One tile reaches `reach` along each axis, and `constant` has a bit for each fixed extent.
static inline void ckdsl_classify(ckdsl_array* x, const int64_t* reach, unsigned constant) {
  const int64_t vector = CKDSL_VECTOR / x->size;
  if (x->address % CKDSL_VECTOR && !x->is_empty) return;
  for (int axis = x->rank - 1; axis >= 0 && axis >= x->rank - 2; --axis) {
    const int64_t extent = x->shape[axis], pitch = ((extent ? extent : 1) + vector - 1) / vector * vector;
    int64_t chosen[CKDSL_MOST_AXES];
    ckdsl_int span = 0;
    bool is_dense = (constant >> axis & 1) || extent % vector == 0;
    for (int other = 0; other < x->rank; ++other) {
      const int64_t stride = x->shape[other] > 1 && !x->is_empty ? x->strides[other] : other == axis ? 1 : pitch;
      is_dense &= other == axis ? stride == 1 : stride % vector == 0 && stride >= (reach[other] ? extent : 0);
      chosen[other] = stride, span += (ckdsl_int)stride * reach[other];
    }
    if (is_dense && span * x->size <= INT32_MAX) {
      x->dense_axis = axis;
      memcpy(x->passed, chosen, (size_t)x->rank * sizeof *chosen);
      return;
    }
  }
}

// For a tensor that does not overlap itself.
static inline bool ckdsl_is_gapless(const ckdsl_array* x) {
  int64_t bytes = x->size;
  for (int axis = 0; axis < x->rank && !x->is_empty; ++axis) bytes *= x->shape[axis];
  return x->is_empty || bytes == x->high - x->low;
}

// Loading.

typedef struct {
  const uint64_t* binary;
  const char* symbol;
  int shared_bytes;
} ckdsl_build;

static inline void ckdsl_unload(ckdsl_kernel* kernel) {
  if (kernel->memory) (void)CKDSL_API(Free)(kernel->memory);
  for (int build = 0; build < CKDSL_MOST_BUILDS && kernel->modules[build]; ++build)
#if CKDSL_CUDA
    (void)cudaLibraryUnload(kernel->modules[build]);
#else
    (void)hipModuleUnload(kernel->modules[build]);
#endif
  memset(kernel, 0, sizeof *kernel);
}

#if CKDSL_CUDA
static inline ckdsl_error ckdsl_find(const char* name, void* function) {
  void* found = NULL;
  CKDSL_TRY(ckdsl_check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, NULL)));
  memcpy(function, &found, sizeof found);
  return found ? NULL : "the CUDA driver is too old";
}
#endif

static inline ckdsl_error ckdsl_load_parts(ckdsl_kernel* kernel, const ckdsl_build* builds, int count) {
  const size_t bytes = (CKDSL_FIRST_COUNTER + CKDSL_COUNTERS) * CKDSL_SPACING;
  CKDSL_TRY(ckdsl_check(CKDSL_API(GetDevice)(&kernel->device)));
  for (int at = 0; at < count; ++at) {
    ckdsl_module* module = &kernel->modules[at];
    ckdsl_function* function = &kernel->functions[at];
#if CKDSL_CUDA
    CKDSL_TRY(ckdsl_check(cudaLibraryLoadData(module, builds[at].binary, NULL, NULL, 0, NULL, NULL, 0)));
    CKDSL_TRY(ckdsl_check(cudaLibraryGetKernel(function, *module, builds[at].symbol)));
    CKDSL_TRY(ckdsl_check(cudaKernelSetAttributeForDevice(*function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                          builds[at].shared_bytes, kernel->device)));
#else
    CKDSL_TRY(ckdsl_check(hipModuleLoadData(module, builds[at].binary)));
    CKDSL_TRY(ckdsl_check(hipModuleGetFunction(function, *module, builds[at].symbol)));
#endif
  }
#if CKDSL_CUDA
  CKDSL_TRY(ckdsl_check(cudaDeviceGetAttribute(&kernel->processors, cudaDevAttrMultiProcessorCount, kernel->device)));
  CKDSL_TRY(ckdsl_find("cuTensorMapEncodeTiled", &kernel->encode));
  CKDSL_TRY(ckdsl_find("cuMemsetD16Async", &kernel->fill_16));
  CKDSL_TRY(ckdsl_find("cuMemsetD32Async", &kernel->fill_32));
#else
  CKDSL_TRY(
      ckdsl_check(hipDeviceGetAttribute(&kernel->processors, hipDeviceAttributeMultiprocessorCount, kernel->device)));
#endif
  void* memory = NULL;
  CKDSL_TRY(ckdsl_check(CKDSL_API(Malloc)(&memory, bytes)));
  kernel->memory = (char*)memory;
  CKDSL_TRY(ckdsl_check(CKDSL_API(MemsetAsync)(memory, 0, bytes, NULL)));
  return ckdsl_check(CKDSL_API(StreamSynchronize)(NULL));
}

static inline ckdsl_error ckdsl_load(ckdsl_kernel* kernel, const ckdsl_build* builds, int count) {
  memset(kernel, 0, sizeof *kernel);
  const ckdsl_error error = ckdsl_load_parts(kernel, builds, count);
  if (error) ckdsl_unload(kernel);
  return error;
}

// Launching.

static inline ckdsl_error ckdsl_enter(const ckdsl_kernel* kernel) {
  int device = -1;
  CKDSL_REQUIRE(kernel->memory, "the kernel is not loaded");
  CKDSL_TRY(ckdsl_check(CKDSL_API(GetDevice)(&device)));
  CKDSL_REQUIRE(device == kernel->device, "the kernel was loaded on another device than the current one");
  return ckdsl_check(CKDSL_API(SetDevice)(device));  // a new thread has no context until then
}

static inline ckdsl_error ckdsl_fill_words(const ckdsl_kernel* kernel, char* to, int size, uint32_t word, size_t count,
                                           ckdsl_stream stream) {
  if (size == 1) return ckdsl_check(CKDSL_API(MemsetAsync)(to, (int)word, count, stream));
#if CKDSL_CUDA
  const CUdeviceptr address = (CUdeviceptr)(uintptr_t)to;
  const CUresult status = size == 2 ? kernel->fill_16(address, (unsigned short)word, count, stream)
                                    : kernel->fill_32(address, word, count, stream);
  return status == CUDA_SUCCESS ? NULL : "the driver could not fill an output";
#else
  (void)kernel;
  return ckdsl_check(size == 2 ? hipMemsetD16Async(to, (unsigned short)word, count, stream)
                               : hipMemsetD32Async(to, (int)word, count, stream));
#endif
}

static inline ckdsl_error ckdsl_fill_bytes(const ckdsl_kernel* kernel, uintptr_t address, size_t bytes, int element,
                                           uint64_t pattern, ckdsl_stream stream) {
  char* to = (char*)address;
  const uint32_t first = (uint32_t)pattern, second = (uint32_t)(pattern >> 32);
  const int size = element < 4 ? element : 4;
  if (!bytes) return NULL;
  if (element < 8 || first == second) return ckdsl_fill_words(kernel, to, size, first, bytes / (size_t)size, stream);
  // No memset is this wide: write one copy, then keep doubling what is there.
  CKDSL_TRY(ckdsl_fill_words(kernel, to, 4, first, 1, stream));
  CKDSL_TRY(ckdsl_fill_words(kernel, to + 4, 4, second, 1, stream));
  for (size_t done = 8; done < bytes; done *= 2) {
    const size_t more = done < bytes - done ? done : bytes - done;
    CKDSL_TRY(ckdsl_check(CKDSL_API(MemcpyAsync)(to + done, to, more, CKDSL_API(MemcpyDeviceToDevice), stream)));
  }
  return NULL;
}

static inline ckdsl_error ckdsl_fill(const ckdsl_kernel* kernel, const ckdsl_array* x, uint64_t pattern,
                                     ckdsl_stream stream) {
  return ckdsl_fill_bytes(kernel, x->address + (uintptr_t)x->low, (size_t)(x->high - x->low), x->size, pattern, stream);
}

// The scratch memory of a call of several kernels. Such a call runs twice: first it only checks, and counts the bytes.
typedef struct {
  bool only_checks;
  void* memory;
  size_t bytes;
} ckdsl_scratch;

static inline uintptr_t ckdsl_carve(ckdsl_scratch* scratch, ckdsl_int bytes, bool* fault) {
  const uintptr_t nowhere = (uintptr_t)1 << 62, start = scratch->bytes;
  *fault |= bytes < 0 || bytes > (ckdsl_int)1 << 56;
  scratch->bytes += ((size_t)bytes + 255) / 256 * 256;
  return (scratch->memory ? (uintptr_t)scratch->memory : nowhere) + start;
}

static inline ckdsl_error ckdsl_allocate(ckdsl_scratch* scratch, ckdsl_stream stream) {
  const size_t bytes = scratch->bytes;
  scratch->only_checks = false, scratch->bytes = 0;
  return bytes ? ckdsl_check(CKDSL_API(MallocAsync)(&scratch->memory, bytes, stream)) : NULL;
}

static inline ckdsl_error ckdsl_release(const ckdsl_scratch* scratch, ckdsl_stream stream, ckdsl_error error) {
  if (scratch->memory) (void)CKDSL_API(FreeAsync)(scratch->memory, stream);
  return error;
}

// The kernel's arguments, as a C struct would hold them, and the address of each.
typedef struct {
  __attribute__((aligned(64))) char bytes[8 * CKDSL_MOST_ARGUMENTS];
  void* each[CKDSL_MOST_ARGUMENTS];
  size_t size;
  int count;
  void* borrowed;  // a counter to free after the launch
} ckdsl_arguments;

static inline void* ckdsl_room(ckdsl_arguments* to, size_t size) {
  const size_t alignment = size < 64 ? size : 64, start = (to->size + alignment - 1) / alignment * alignment;
  memset(to->bytes + to->size, 0, start - to->size);
  to->size = start + size;
  return to->each[to->count++] = to->bytes + start;
}

static inline void ckdsl_put(ckdsl_arguments* to, const void* value, size_t size) {
  memcpy(ckdsl_room(to, size), value, size);
}
static inline void ckdsl_put_32(ckdsl_arguments* to, int32_t value) { ckdsl_put(to, &value, 4); }
static inline void ckdsl_put_64(ckdsl_arguments* to, uint64_t value) { ckdsl_put(to, &value, 8); }

static inline uintptr_t ckdsl_address(const ckdsl_kernel* kernel, const ckdsl_array* x, bool is_written) {
  return x->is_empty ? (uintptr_t)kernel->memory + is_written * CKDSL_SPACING : x->address;
}

#if CKDSL_CUDA
// `axes` and `box` run from the dense axis outwards. A map cannot be empty, so an empty tensor's has one zero.
static inline ckdsl_error ckdsl_put_map(ckdsl_arguments* to, const ckdsl_kernel* kernel, const ckdsl_array* x,
                                        bool is_written, const int* axes, const cuuint32_t* box, int swizzle_bytes) {
  const cuuint32_t ones[] = {1, 1, 1, 1, 1};
  cuuint64_t dims[5], steps[6] = {0};
  for (int at = 0; at < x->rank; ++at) {
    dims[at] = x->is_empty ? 1 : (cuuint64_t)x->shape[axes[at]];
    steps[at] = (cuuint64_t)(x->passed[axes[at]] * x->size);
  }
  // Only additions care for the type, and those are of f32.
  const CUtensorMapDataType type = x->size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : x->size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : x->size == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                  : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 32    ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : swizzle_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                            : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status = kernel->encode(&map, type, (cuuint32_t)x->rank, (void*)ckdsl_address(kernel, x, is_written),
                                         dims, steps + 1, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  ckdsl_put(to, &map, sizeof map);
  return status == CUDA_SUCCESS ? NULL : "the driver refused a tensor map";
}
#endif

// Different in each thread, and in each file that includes this one.
static inline uint64_t ckdsl_thread(void) {
  static uint64_t threads;
  static __thread uint64_t own;
  if (!own) own = (uintptr_t)&threads + (__atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED) << 32);
  return own;
}

// Launches on one stream never overlap, and each leaves its work counter at zero, so they share one. A graph can be
// replayed on any stream, so each stream of each capture keeps one of its own. When none is left, one is borrowed.
static inline ckdsl_error ckdsl_put_counter(ckdsl_arguments* to, ckdsl_kernel* kernel, ckdsl_stream stream) {
  enum CKDSL_API(StreamCaptureStatus) status;
  ckdsl_counter_key key = {stream, !stream || stream == CKDSL_API(StreamPerThread) ? ckdsl_thread() : 0, 0};
#if !CKDSL_CUDA
  CKDSL_TRY(ckdsl_check(hipStreamGetCaptureInfo(stream, &status, &key.capture)));
#elif CUDART_VERSION < 13000
  CKDSL_TRY(ckdsl_check(cudaStreamGetCaptureInfo(stream, &status, &key.capture, NULL, NULL, NULL)));
#else
  CKDSL_TRY(ckdsl_check(cudaStreamGetCaptureInfo(stream, &status, &key.capture, NULL, NULL, NULL, NULL)));
#endif
  key.capture = status == CKDSL_API(StreamCaptureStatusNone) ? 0 : key.capture + 1;
  int at = 0;
  while (__atomic_test_and_set(&kernel->is_locked, __ATOMIC_ACQUIRE)) continue;
  while (at < kernel->counters && memcmp(&kernel->keys[at], &key, sizeof key)) ++at;
  if (at == kernel->counters && at < CKDSL_COUNTERS) kernel->keys[kernel->counters++] = key;
  __atomic_clear(&kernel->is_locked, __ATOMIC_RELEASE);
  void* counter = kernel->memory + (CKDSL_FIRST_COUNTER + at) * CKDSL_SPACING;
  if (at == CKDSL_COUNTERS) {
    CKDSL_TRY(ckdsl_check(CKDSL_API(MallocAsync)(&counter, 4, stream)));
    CKDSL_TRY(ckdsl_check(CKDSL_API(MemsetAsync)(to->borrowed = counter, 0, 4, stream)));
  }
  ckdsl_put_64(to, (uintptr_t)counter);
  return NULL;
}

// A persistent kernel has `resident` workgroups on each multiprocessor. Any other has one for each program.
static inline ckdsl_error ckdsl_launch(const ckdsl_kernel* kernel, int build, int64_t programs, int resident,
                                       unsigned threads, unsigned shared_bytes, ckdsl_arguments* arguments,
                                       ckdsl_stream stream) {
  const int most = resident * kernel->processors;
  const unsigned workgroups = (unsigned)(resident && most < programs ? most : programs);
#if CKDSL_CUDA
  const dim3 grid = {workgroups, 1, 1}, block = {threads, 1, 1};
  const ckdsl_error error =
      ckdsl_check(cudaLaunchKernel(kernel->functions[build], grid, block, arguments->each, shared_bytes, stream));
#else
  void* options[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, arguments->bytes, HIP_LAUNCH_PARAM_BUFFER_SIZE, &arguments->size,
                     HIP_LAUNCH_PARAM_END};
  const ckdsl_error error = ckdsl_check(hipModuleLaunchKernel(kernel->functions[build], workgroups, 1, 1, threads, 1, 1,
                                                              shared_bytes, stream, NULL, options));
#endif
  if (arguments->borrowed) (void)CKDSL_API(FreeAsync)(arguments->borrowed, stream);
  return error;
}
