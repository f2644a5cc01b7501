"""How a run is timed on an AMD GPU, down to a mock runtime whose every pair of events is 250 ms apart."""

from runtime.test_gpu_api import mock, on_mock  # noqa: F401

from ckdsl.fmha import setup_fmha_dispatcher

from .trials import config


def test_only_launches_lie_between_the_events(on_mock):  # noqa: F811
    library = setup_fmha_dispatcher(config("gfx942", mask="bottom_right")).library_path
    script = f"""
        import ctypes
        from ckdsl.fmha import FmhaProblem, FmhaRunner, detect_gpu_arch

        hook = ctypes.CFUNCTYPE(None)(lambda: print("launch"))
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libamdhip64.so"), "mock_on_launch")
        slot.value = ctypes.cast(hook, ctypes.c_void_p).value
        q = np.zeros((1, 1, 8, 32))
        result = FmhaRunner.from_library({library!r}).run(q, q, q, FmhaProblem(1, 1, 1, 8, 8, 32, 32))
        print("result", detect_gpu_arch("none"), result.device, round(result.time_ms, 1), result.error)
    """
    lines = on_mock(script)
    assert "result gfx942 Mock Instinct (gfx942) 83.3 " in lines
    start, end = [number for number, line in enumerate(lines) if line.startswith("event")][-2:]
    assert lines[start + 1 : end] == ["launch"] * 3  # the fewest, as a call seems slow
