"""The driver on a real GPU. test_gpu_api.py covers what can be checked without one."""

import gc
import struct
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from ckdsl.backends.cuda.nvrtc import compile_cuda
from ckdsl.errors import CompilerBug, DeviceError
from ckdsl.runtime.arrays import DeviceArray, allocator, current_stream, describe
from ckdsl.runtime.driver import find_gpu

SOURCE = r"""
extern "C" __global__ void reverse(float* x, int n, float scale, int staging_offset) {
    extern __shared__ float staging[];
    staging[staging_offset + threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = scale * staging[staging_offset + n - 1 - threadIdx.x];
}

extern "C" __global__ void write_late(float* x, long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
    *x = 7;
}

struct alignas(64) TensorMap { char bytes[128]; };

extern "C" __global__ void fetch_box(const __grid_constant__ TensorMap map, float* out, int column, int row) {
    __shared__ alignas(1024) float box[8 * 32];
    __shared__ unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(box), full = __cvta_generic_to_shared(&barrier), done = 0;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(full) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;" :: "r"(full) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(full) : "memory");
    for (int tries = 0; !done && tries < 1000; ++tries)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(full) : "memory");
    for (int i = 0; i < 8 * 32; ++i) out[i] = box[i];
}
"""
TWENTY_MS = 40_000_000  # cycles, or more time at a clock below 2 GHz


@pytest.fixture(scope="module")
def gpu():
    return find_gpu() or pytest.skip("needs a GPU")


@pytest.fixture(scope="module")
def cubin(gpu):
    if gpu.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return compile_cuda(SOURCE).binary


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    return torch if torch.cuda.is_available() else pytest.skip("needs a torch that can use the GPU")


def on_device(gpu, host):
    memory = gpu.allocate(host.nbytes)
    gpu.upload(memory.address, host)
    return memory


def on_host(gpu, memory, dtype=np.float32):
    host = np.empty(memory.nbytes // np.dtype(dtype).itemsize, dtype)
    gpu.download(memory.address, host)
    return host


def test_the_device_describes_itself(gpu):
    assert gpu.arch.startswith(("sm_", "gfx"))
    assert gpu.name.isprintable()
    assert gpu.multiprocessors > 0
    assert find_gpu(0) is gpu
    assert find_gpu(1000) is None


@pytest.mark.parametrize("pattern", [b"\xfe", b"\x01\xff", b"\0\0\x80\xff", b"abcdabcd", b"abcdefg\xff"])
@pytest.mark.parametrize("count", [0, 1, 1001])
def test_fill_writes_its_elements_and_no_more(gpu, pattern, count):
    memory = on_device(gpu, np.full(len(pattern) * count + 16, 9, np.uint8))
    gpu.fill(memory.address + 8, pattern, count)
    assert on_host(gpu, memory, np.uint8).tobytes() == b"\x09" * 8 + pattern * count + b"\x09" * 8


@pytest.mark.parametrize("shared_bytes", [1024, 200 * 1024])
def test_a_launch_from_any_thread_gets_its_arguments_and_shared_memory(gpu, cubin, shared_bytes):
    def work():
        memory = on_device(gpu, np.arange(64, dtype=np.float32))
        params = struct.pack("Pifi", memory.address, 64, 0.5, shared_bytes // 4 - 64)
        gpu.launch(gpu.load(cubin, "reverse", shared_bytes), (1,), (64,), shared_bytes, params)
        return on_host(gpu, memory)

    with ThreadPoolExecutor(1) as pool:
        for result in (work(), pool.submit(work).result()):
            np.testing.assert_array_equal(result, np.arange(64)[::-1] / 2)


@pytest.mark.parametrize("swizzle", [0, 128])
def test_a_tensor_map_fetches_a_box_with_zeros_past_the_edge(gpu, cubin, swizzle):
    matrix = np.arange(1, 10 * 40 + 1, dtype=np.float32).reshape(10, 40)
    source, out = on_device(gpu, matrix), gpu.allocate(1024)
    tensor_map = gpu.tensor_map(source.address, 4, (40, 10), (160,), (32, 8), swizzle)
    gpu.launch(gpu.load(cubin, "fetch_box"), (1,), (1,), 0, tensor_map + struct.pack("Pii", out.address, 16, 4))
    chunks = on_host(gpu, out).reshape(8, 8, 4)
    row, chunk = np.ogrid[:8, :8]
    box = chunks[row, chunk ^ row if swizzle else chunk].reshape(8, 32)
    np.testing.assert_array_equal(box, np.pad(matrix, (0, 32))[4:12, 16:48])


def test_time_is_the_devices(gpu, cubin):
    function, memory = gpu.load(cubin, "write_late"), gpu.allocate(4)
    seconds = gpu.time(lambda: gpu.launch(function, (1,), (1,), 0, struct.pack("Pq", memory.address, TWENTY_MS)))
    assert 0.015 < seconds < 0.5


def test_memory_may_be_dropped_while_a_kernel_uses_it(gpu, cubin):
    memory = gpu.allocate(1 << 26)
    gpu.launch(gpu.load(cubin, "write_late"), (1,), (1,), 0, struct.pack("Pq", memory.address, TWENTY_MS))
    address = memory.address
    del memory
    gc.collect()
    gpu.synchronize()
    with pytest.raises(DeviceError):
        gpu.fill(address, b"\0", 1)


def test_a_failure_names_the_call_and_the_status(gpu, cubin):
    with pytest.raises(DeviceError, match="cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND"):
        gpu.load(cubin, "absent")
    with pytest.raises(DeviceError, match="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"):
        gpu.allocate(1 << 42)
    with pytest.raises(CompilerBug, match="takes 16 bytes of arguments, not 12"):
        gpu.launch(gpu.load(cubin, "write_late"), (1,), (1,), 0, bytes(12))


def test_a_torch_tensor_is_used_in_place_on_the_callers_stream(gpu, cubin, torch):
    function = gpu.load(cubin, "write_late")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        tensor = torch.zeros(4, device="cuda")[2:]
        stream = current_stream(tensor)
        array = describe(tensor, stream)
        gpu.launch(function, (1,), (1,), 0, struct.pack("Pq", array.address, TWENTY_MS), stream)
        assert not side.query()
        assert tensor.tolist() == [7, 0]
        assert (stream, array.gpu) == (side.cuda_stream, 0)
        assert describe(tensor, 0) == array  # for another stream, and so through DLPack
        assert allocator(tensor, np.dtype(ml_dtypes.bfloat16))((3,), 0)[0].device == tensor.device


def test_a_device_array_passes_to_torch_in_stream_order_and_outlives_us(gpu, cubin, torch):
    ours = allocator(DeviceArray(gpu, (1,), np.int32), np.dtype(np.float32))((2, 3), 0)[0]
    address = describe(ours).address
    gpu.fill(address, bytes(4), 6)
    gpu.launch(gpu.load(cubin, "write_late"), (1,), (1,), 0, struct.pack("Pq", address, 10 * TWENTY_MS))
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.from_dlpack(ours)
        del ours
        gc.collect()
        assert theirs.tolist() == [[7, 0, 0], [0, 0, 0]]
    assert theirs.data_ptr() == address
    assert torch.from_dlpack(DeviceArray(gpu, (2,), ml_dtypes.bfloat16)).dtype == torch.bfloat16
