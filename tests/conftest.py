import gc
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

# `python -m pytest` puts the checkout on the path, where Transformers would take `kernels` for one of its extras.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parents[1]]

# Tests run in several processes, and the emulator's matrices are too small to gain from threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' kernels out of the user's cache. Set CKDSL_CACHE to keep them from run to run."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        if "CKDSL_CACHE" not in os.environ:
            patch.setenv("CKDSL_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"))
        yield


@pytest.fixture(scope="module", autouse=True)
def private_tuning(tmp_path_factory):
    """Any stored result changes how every call is planned, so one module's must not reach the next."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CKDSL_TUNING", str(tmp_path_factory.mktemp("tuning") / "tuning.json"))
        yield


@pytest.fixture(scope="session", autouse=True)
def small_gpu():
    """So that small inputs reach the tiles of large ones. `whole_card` undoes it."""
    from ckdsl.library.planner import scaled_down

    with scaled_down():
        yield


@pytest.fixture
def whole_card():
    from ckdsl.library.planner import scaled_down

    with scaled_down(None):
        yield


def pytest_addoption(parser):
    parser.addoption("--refresh-cycles", action="store_true", help="store the AMD kernels' cycles as they now are")
    parser.addoption("--refresh-golden", action="store_true", help="store the IR and C++ dumps as they now are")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Or each full collection walks torch and every cached kernel again, which takes seconds."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report its objects as leaks


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where `-rs` would print one for each test."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])
    )
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason}")
