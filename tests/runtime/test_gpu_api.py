"""The driver's HIP side, through the real hip-python, down to a mock runtime that is built against HIP's header."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ckdsl.backends.rocm.install import HIP, Part, conda_install, install
from ckdsl.backends.rocm.toolchain import find_toolchain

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
def on_mock(tmp_path_factory):
    toolchain, library = find_toolchain(), tmp_path_factory.mktemp("rocm") / "lib/libamdhip64.so"
    install([HIP], toolchain.home)
    library.parent.mkdir()
    options = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{HIP.folder(toolchain.home)}/include"]
    subprocess.run([toolchain.tool("clang++"), *options, MOCK, "-o", library], check=True)
    return lambda script: run(script, ROCM_PATH=str(library.parent.parent), LD_LIBRARY_PATH=str(library.parent))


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
