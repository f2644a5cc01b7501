// A HIP runtime with two devices whose memory is the host's. It is compiled against HIP's own header, so a signature
// that differs from the real one does not build, and it prints the calls whose effect cannot otherwise be seen.
#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

static thread_local int device;
// If a test sets this, it is given each launch.
void (*mock_on_launch)(const void* image, unsigned grid, unsigned block, unsigned shared, void* stream, void* bytes,
                       size_t size);

template <typename... Values>
static hipError_t say(const char* format, Values... values) {
    dprintf(1, format, values...);
    return hipSuccess;
}

template <typename T>
static hipError_t fill(void* to, T value, size_t count) {
    std::fill_n(static_cast<T*>(to), count, value);
    return hipSuccess;
}

static hipError_t copy(void* to, const void* from, size_t bytes) {
    memcpy(to, from, bytes);
    return hipSuccess;
}

// HIP 6 gave this call a new name and layout, which our header predates.
extern "C" hipError_t hipGetDevicePropertiesR0600(char* properties, int) {
    strcpy(properties, "Mock Instinct");
    *reinterpret_cast<int*>(properties + 388) = 304;
    strcpy(properties + 1160, "gfx942:sramecc+:xnack-");
    return hipSuccess;
}

hipError_t hipInit(unsigned flags) { return flags ? hipErrorInvalidValue : hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return fill(count, 2, 1); }
hipError_t hipGetDevice(int* ordinal) { return fill(ordinal, device, 1); }
hipError_t hipSetDevice(int ordinal) { return fill(&device, ordinal, 1); }
hipError_t hipDeviceSynchronize() { return say("device %d synchronized\n", device); }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

hipError_t hipMalloc(void** memory, size_t bytes) {
    return bytes >> 40 ? hipErrorOutOfMemory : fill(memory, malloc(bytes), 1);
}
hipError_t hipFree(void* memory) {
    free(memory);
    return say("freed on device %d\n", device);
}
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void* from, size_t bytes, hipStream_t) { return copy(to, from, bytes); }
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t) { return copy(to, from, bytes); }
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes, hipStream_t) {
    return copy(to, from, bytes);
}
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t n, hipStream_t) { return fill(to, value, n); }
hipError_t hipMemsetD16Async(hipDeviceptr_t to, unsigned short value, size_t n, hipStream_t) { return fill(to, value, n); }
hipError_t hipMemsetD32Async(hipDeviceptr_t to, int value, size_t n, hipStream_t) { return fill(to, value, n); }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) { return fill(module, hipModule_t(image), 1); }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    const bool is_found = mock_on_launch || strstr(reinterpret_cast<char*>(module), name);
    return is_found ? fill(function, hipFunction_t(module), 1) : hipErrorNotFound;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void** params, void** extra) {
    if (params || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
        extra[4] != HIP_LAUNCH_PARAM_END)
        return hipErrorInvalidValue;
    if (mock_on_launch)
        return mock_on_launch(function, gx, bx, shared, stream, extra[1], *static_cast<size_t*>(extra[3])), hipSuccess;
    return say("%s<<<(%u, %u, %u), (%u, %u, %u), %u, %p>>>(%.*s) on device %d\n", function, gx, gy, gz, bx, by, bz,
               shared, stream, int(*static_cast<size_t*>(extra[3])), extra[1], device);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    static char events[8], *next = events;
    return flags & ~hipEventDisableTiming ? hipErrorInvalidValue : fill(event, hipEvent_t(next++), 1);
}
hipError_t hipEventRecord(hipEvent_t, hipStream_t stream) { return say("event on %p\n", stream); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t, unsigned) { return say("%p waits\n", stream); }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) {
    return fill(ms, start < stop ? 250.0f : -250.0f, 1);
}
hipError_t hipEventDestroy(hipEvent_t) { return hipSuccess; }

// The streams 0xca, 0x1ca, 0x2ca and so on are always being captured.
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
    return fill(status, uint8_t(uintptr_t(stream)) == 0xca ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone, 1);
}
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id) {
    *id = 77;
    return hipStreamIsCapturing(stream, status);
}
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
    return flags == hipStreamNonBlocking ? fill(stream, hipStream_t(0x50), 1) : hipErrorInvalidValue;
}
hipError_t hipStreamDestroy(hipStream_t) { return hipSuccess; }

// These are for exported headers alone.
const char* hipGetErrorString(hipError_t) { return "the mock failed"; }
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
    return attribute == hipDeviceAttributeMultiprocessorCount ? fill(value, 4, 1) : hipErrorInvalidValue;
}
hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }
hipError_t hipMemsetAsync(void* to, int value, size_t n, hipStream_t) { return fill(to, char(value), n); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) {
    return copy(to, from, bytes);
}
size_t mock_borrowed[2];  // the address and the size of the latest stream-ordered allocation
hipError_t hipMallocAsync(void** memory, size_t bytes, hipStream_t) {
    const hipError_t status = hipMalloc(memory, bytes);
    mock_borrowed[0] = size_t(memset(*memory, 0xff, bytes)), mock_borrowed[1] = bytes;
    return status;
}
hipError_t hipFreeAsync(void*, hipStream_t stream) { return say("freed after %p\n", stream); }
