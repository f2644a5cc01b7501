// As much of the CUDA runtime as an exported header uses, compiled against CUDA's own headers. Its memory is the host's.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

// A test sets this, and is given each launch.
void (*mock_on_launch)(const void* image, unsigned grid, unsigned block, unsigned shared, void* stream, void* arguments,
                       size_t unused);

// Writes down what it is given, in words of 32 bits.
static CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* dims,
                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    uint32_t words[32] = {0, 0, uint32_t(type), uint32_t(swizzle)};
    memcpy(words, &address, sizeof address);
    std::copy_n(box, rank, std::copy_n(strides, rank - 1, std::copy_n(dims, rank, words + 4)));
    memcpy(map, words, sizeof words);
    return CUDA_SUCCESS;
}

template <typename T>
static CUresult fill(CUdeviceptr to, T value, size_t count, CUstream) {
    std::fill_n(reinterpret_cast<T*>(to), count, value);
    return CUDA_SUCCESS;
}

template <typename T, typename U>
static cudaError_t give(T* to, U value) {
    *to = (T)value;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
    if (!strcmp(name, "cuMemsetD16Async")) return give(function, &fill<unsigned short>);
    if (!strcmp(name, "cuMemsetD32Async")) return give(function, &fill<unsigned>);
    return strcmp(name, "cuTensorMapEncodeTiled") ? cudaErrorInvalidValue : give(function, &encode);
}

const char* cudaGetErrorString(cudaError_t) { return "the mock failed"; }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    return attribute == cudaDevAttrMultiProcessorCount ? give(value, 4) : cudaErrorInvalidValue;
}
cudaError_t cudaMalloc(void** memory, size_t bytes) { return give(memory, malloc(bytes)); }
cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t) { return cudaMalloc(memory, bytes); }
cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
cudaError_t cudaFreeAsync(void*, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) { return memset(to, value, bytes), cudaSuccess; }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    return memcpy(to, from, bytes), cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// The streams 0xca, 0x1ca, 0x2ca and so on are always being captured.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    *id = 77;
    return give(status, uint8_t(uintptr_t(stream)) == 0xca ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**, unsigned,
                                cudaLibraryOption*, void**, unsigned) {
    return give(library, code);
}
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char*) { return give(kernel, library); }
cudaError_t cudaLibraryUnload(cudaLibrary_t) { return cudaSuccess; }
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t, cudaFuncAttribute, int, int) { return cudaSuccess; }
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
    return mock_on_launch(kernel, grid.x, block.x, shared, stream, arguments, 0), cudaSuccess;
}
