"""The driver's HIP side, through the real hip-python, down to a mock runtime that is built against HIP's header."""

import functools
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ckdsl.backends.emulator import CodeObject
from ckdsl.backends.rocm.install import HIP, Part, conda_install, install
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.cli.cycle_check import PROBE
from ckdsl.runtime.driver import LoadedKernel

MOCK = Path(__file__).with_name("mock_hip.cpp")
PREAMBLE = """
import ml_dtypes, numpy as np
from ckdsl.errors import DeviceError
from ckdsl.runtime.arrays import DeviceArray, describe
from ckdsl.runtime.driver import Driver, find_gpu, require_gpu
from ckdsl.runtime.gpu_api import HIP
"""


def run(script, **environment):
    """The lines that a new process prints: each loads its driver library only once."""
    command = [sys.executable, "-u", "-c", PREAMBLE + textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    toolchain, library = find_toolchain(), tmp_path_factory.mktemp("rocm") / "lib/libamdhip64.so"
    install([HIP], toolchain.home)
    library.parent.mkdir()
    options = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{HIP.folder(toolchain.home)}/include"]
    subprocess.run([toolchain.tool("clang++"), *options, MOCK, "-o", library], check=True)
    return library


@pytest.fixture(scope="module")
def on_mock(mock):
    return functools.partial(run, ROCM_PATH=str(mock.parent.parent), LD_LIBRARY_PATH=str(mock.parent))


@pytest.fixture
def second_copy(mock, tmp_path):
    """The mock again, where a ROCm build of torch keeps its runtime."""
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    return Path(shutil.copy(mock, tmp_path / "torch/lib"))


SHOW_RUNTIMES = 'print(*{line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line})'


def test_the_runtime_that_is_loaded_is_the_one_that_is_called(on_mock, second_copy):
    script = f"""
        import ctypes
        ctypes.CDLL("{second_copy}").hipSetDevice(1)
        print(Driver(HIP)._api.GetDevice())
        {SHOW_RUNTIMES}
    """
    assert on_mock(script) == ["1", str(second_copy)]


def test_torchs_runtime_is_taken_though_torch_is_not_yet_imported(on_mock, second_copy, tmp_path):
    script = f"""
        import sys
        sys.path.insert(0, "{tmp_path}")
        Driver(HIP)
        {SHOW_RUNTIMES}
    """
    assert on_mock(script) == [str(second_copy)]


@pytest.mark.parametrize("ours", ["ctypes.CDLL('libamdhip64.so')", "Driver(HIP)"], ids=["before", "after"])
def test_two_runtimes_are_refused(on_mock, mock, second_copy, ours):
    script = f"""
        import ctypes
        {ours}
        ctypes.CDLL("{second_copy}")
        try:
            Driver(HIP).load(b"saxpy", "saxpy")
        except DeviceError as error:
            print(error.message)
    """
    (message,) = on_mock(script)
    assert "two HIP runtimes" in message and str(mock) in message and str(second_copy) in message


FAKE_CUDA = """
        import sys
        from unittest.mock import MagicMock
        cuda = sys.modules["cuda.bindings.driver"] = MagicMock(HIP_PYTHON={is_interop}, CUDA_VERSION=13000)
        for call, value in [("Init", 0), ("DriverGetVersion", {version}), ("DeviceGetCount", 1), ("DeviceGet", 0),
                            ("DeviceGetAttribute", 9), ("DeviceGetName", b"Fake")]:
            getattr(cuda, "cu" + call).return_value = 0, value
"""


@pytest.mark.parametrize(("is_interop", "vendors"), [(False, "CUDA HIP HIP"), (True, "HIP HIP")])
def test_an_array_names_its_vendor(on_mock, is_interop, vendors):
    script = """
        from ckdsl.runtime.driver import all_gpus
        print(*[gpu.vendor.name for gpu in all_gpus()])
        print(require_gpu(describe(DeviceArray(Driver(HIP, 1), (2,), np.int32)).gpu))
    """
    lines = on_mock(FAKE_CUDA.format(is_interop=is_interop, version=13000) + script)
    assert [lines[0], lines[-1]] == [vendors, "<HIP device 1: Mock Instinct, gfx942>"]


@pytest.mark.parametrize(("version", "remedy"), [(12040, "12.4; ckdsl needs 12.8"), (12080, "12.8; .* `cuda12` extra")])
def test_an_old_nvidia_driver_is_named_at_once(version, remedy):
    script = """
        import logging
        logging.basicConfig(stream=sys.stdout)
        print(find_gpu())
    """
    warning, found = run(FAKE_CUDA.format(is_interop=False, version=version) + script, ROCR_VISIBLE_DEVICES="")
    assert re.search(f"the NVIDIA driver supports CUDA {remedy}", warning) and found == "None"


def test_no_parameter_past_the_last_is_asked_for():
    """compute-sanitizer would report the call that fails."""
    parameters = [(48, 128), (176, 8), (184, 4)]
    assert LoadedKernel("f", None, b"", parameters.__getitem__).start_of(140) == 48


def test_launching_and_timing_on_a_device_that_is_not_the_current_one(on_mock):
    script = """
        gpu = Driver(HIP, 1)
        print(gpu.name, gpu.arch, gpu.multiprocessors)
        function = gpu.load(b"saxpy", "saxpy", 64)
        gpu.launch(function, (2, 0), (64,), 0, b"an empty grid")
        print(gpu.time(lambda: gpu.launch(function, (2, 3), (64,), 512, b"packed", 0x70), 0x70))
        gpu.launch(function, (1, 2, 3), (4, 5, 6), 0, b"x", 0x80)
        print("left on device", gpu._api.GetDevice())
    """
    assert on_mock(script) == [
        "Mock Instinct gfx942 304",
        "event on 0x70",
        "saxpy<<<(2, 3, 1), (64, 1, 1), 512, 0x70>>>(packed) on device 1",
        "event on 0x70",
        "0.25",
        "saxpy<<<(1, 2, 3), (4, 5, 6), 0, 0x80>>>(x) on device 1",
        "left on device 0",
    ]


def test_copies_and_fills(on_mock):
    script = r"""
        gpu = Driver(HIP)
        memory, host = gpu.allocate(64), np.empty(64, np.uint8)
        for pattern in [b"\xfe", b"\x01\xff", b"\0\0\x80\xff", b"abcdabcd", b"abcdefg\xff"]:
            for count in range(8):
                gpu.upload(memory.address, b"." * 64)
                gpu.fill(memory.address, pattern, count)
                gpu.download(memory.address, host)
                assert host.tobytes() == (pattern * count).ljust(64, b"."), (pattern, count)
        strided = np.zeros((2, 3), np.int32)
        gpu.upload(memory.address, np.arange(6, dtype=np.int32)[::-1])
        gpu.download(memory.address, strided.T)
        print(strided.tolist())
    """
    assert on_mock(script) == ["[[5, 3, 1], [4, 2, 0]]"]


def test_zeros_and_captures(on_mock):
    script = """
        gpu = Driver(HIP, 1)
        memory, host = gpu.allocate_zeros(100), np.ones(100, np.uint8)
        gpu.download(memory.address, host)
        print(host.any(), gpu.capture(0), gpu.capture(0xCA))
    """
    assert on_mock(script) == ["False None 77"]


def test_a_device_array_is_ordered_for_its_consumer_and_freed_after_it(on_mock):
    script = """
        gpu = Driver(HIP, 1)
        ours = DeviceArray(gpu, (2, 3), ml_dtypes.bfloat16)
        array = describe(ours, 0x70)
        gpu.upload(array.address, np.arange(6).astype(array.dtype))
        print(ours.__dlpack_device__(), array.gpu, array.dtype, array.strides, float(ours.to_numpy()[1, 1]))
        del ours
        print("still in use")
        del array
    """
    assert on_mock(script) == [
        "event on (nil)",
        "0x70 waits",
        "(10, 1) 1 bfloat16 (3, 1) 4.0",
        "still in use",
        "device 1 synchronized",
        "freed on device 1",
    ]


def test_a_failure_names_the_call_and_the_status(on_mock):
    script = """
        gpu = Driver(HIP)
        for mistake in (lambda: gpu.allocate(1 << 42), lambda: gpu.load(b"saxpy", "absent"), lambda: Driver(HIP, 2)):
            try:
                mistake()
            except DeviceError as error:
                print(error)
    """
    out_of_memory, *others = on_mock(script)
    assert out_of_memory in [f"hipMalloc failed with hipError{alias}" for alias in ("OutOfMemory", "MemoryAllocation")]
    assert others == ["hipModuleGetFunction failed with hipErrorNotFound", "there is no device 2 among 2"]


@pytest.mark.parametrize(
    ("setting", "reasons"),
    [
        ("import sys; sys.modules.update(cuda=None, rocm=None)", ["`cuda` extra", "`rocm` extra"]),
        ("", ["cuInit failed", "hipInit failed"]),
    ],
)
def test_having_no_gpu_is_quiet_until_one_is_required(setting, reasons):
    script = f"""
        {setting}
        print(find_gpu())
        try:
            require_gpu()
        except DeviceError as error:
            print(error)
    """
    found, message, *notes = run(script, CUDA_VISIBLE_DEVICES="", ROCR_VISIBLE_DEVICES="")
    assert (found, message) == ("None", "no GPU was found")
    assert all(reason in note for reason, note in zip(reasons, notes, strict=True))


def test_amds_real_runtime_has_the_mocks_calls_and_reports_no_device(pytestconfig):
    fetch = functools.partial(conda_install, ["hip-runtime-amd"], dependencies=True)
    runtime = Part("hip-runtime", "6.3.3", "AMD's HIP runtime (conda-forge)", "deselect this test", fetch)
    install([runtime], home := pytestconfig.cache.mkdir("hip"))
    rocm = runtime.folder(home)
    calls = re.findall(r"hipError_t (hip\w+)", MOCK.read_text())
    script = f"""
        import ctypes
        library = ctypes.CDLL("libamdhip64.so")
        print([name for name in {calls} if not hasattr(library, name)])
        try:
            Driver(HIP)
        except DeviceError as error:
            print(error)
    """
    lines = run(script, ROCM_PATH=str(rocm), LD_LIBRARY_PATH=str(rocm / "lib"), ROCR_VISIBLE_DEVICES="")
    assert lines == ["[]", "hipInit failed with hipErrorNoDevice"]


def test_the_selftest_sets_measured_cycles_beside_modelled_ones(on_mock, mock):
    """Any span of the mock's events is 0.25 s. The probe is played by a clock that makes 200 cycles a tick."""
    script = f"""
        import ctypes, struct
        from ckdsl.cli import cycle_check, main, selftest

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_uint] * 3, *[ctypes.c_void_p] * 2, ctypes.c_size_t)
        def on_launch(image, grid, block, shared, stream, arguments, size):
            if block == 1:
                out, ticks = struct.unpack("<2Q", ctypes.string_at(arguments, size))
                ctypes.memmove(out, struct.pack("<2Q", 200 * ticks, ticks), 16)
            else:
                print("launched", grid)

        hook = ctypes.c_void_p.in_dll(ctypes.CDLL("{mock}"), "mock_on_launch")
        hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
        selftest.CASES = {{}}  # the mock runs nothing
        cycle_check.CASES = {{"gemm": cycle_check.Case("gemm", {{"M": 64, "N": 64, "K": 256}}, {{"split_k": 1}}, 2)}}
        main(["doctor", "--selftest", "--arch", "gfx942"], standalone_mode=False)
    """
    lines = on_mock(script)
    assert lines.count("launched 608") == 250 and any("for an MI300X with 304 processors" in line for line in lines)
    _, measured, modelled, ratio, *clock = next(line for line in lines if "gemm" in line).replace(",", "").split()
    assert clock == ["1600", "MHz"] and int(measured) == (2_000_000 - 5_000) * 200 // 50
    assert int(modelled) > 2 * 64 * 64 * 256 // 1024 and ratio == f"{int(measured) / int(modelled):.2f}"


@pytest.mark.parametrize(
    ("arch", "counters"),
    [
        ("gfx942", ["s_memtime", "s_memrealtime"]),
        *((arch, ["SHADER_CYCLES", "MSG_RTN_GET_REALTIME"]) for arch in ("gfx1100", "gfx1201")),
    ],
)
def test_the_clocks_probe_reads_both_counters(arch, counters):
    text = CodeObject(find_toolchain().compile(PROBE, arch)).disassembly()
    assert all(text.count(counter) >= 2 for counter in counters)
