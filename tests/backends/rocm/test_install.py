import dataclasses
import multiprocessing
import os
import signal
import time
import zipfile
from pathlib import Path

import pytest

from ckdsl.backends.rocm.install import CK, HIP, install
from ckdsl.errors import ToolchainError

processes = multiprocessing.get_context("fork")


def slow_fetch(part, scratch):
    with (scratch.parent / "fetches").open("a") as tally:
        tally.write("x")
    (scratch / "kept").mkdir()
    (scratch / "kept/first").touch()
    time.sleep(0.2)
    (scratch / "kept/last").touch()
    return scratch / "kept"


def dying_fetch(part, scratch):
    (scratch / "half").touch()
    os.kill(os.getpid(), signal.SIGKILL)


SLOW = dataclasses.replace(CK, fetch=slow_fetch)


def install_and_check(part, home):
    install([part], home)
    assert (part.folder(home) / "last").exists()


def test_of_racing_processes_one_fetches_and_all_see_the_whole(tmp_path):
    racers = [processes.Process(target=install_and_check, args=(SLOW, tmp_path)) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 4
    assert (tmp_path / "fetches").read_text() == "x"


def test_a_kill_in_mid_download_needs_no_cleaning_up(tmp_path, capsys):
    victim = processes.Process(target=install, args=([dataclasses.replace(CK, fetch=dying_fetch)], tmp_path))
    victim.start()
    victim.join()
    assert list(tmp_path.rglob("half"))
    assert not CK.folder(tmp_path).exists()
    install_and_check(SLOW, tmp_path)
    assert not list(tmp_path.rglob("half"))
    assert "fetching the Composable Kernel headers" in capsys.readouterr().err


def test_a_full_disk_says_how_to_use_another(tmp_path):
    with pytest.raises(ToolchainError, match=r"(?s)No space left.*CKDSL_TOOLCHAIN"):
        install([dataclasses.replace(CK, fetch=lambda *_: Path("/dev/full").write_text("x"))], tmp_path)
    assert not list(tmp_path.glob("partial-*"))


def test_without_apt_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"(?s)apt-get is not installed.*install ROCm"):
        install([HIP], tmp_path)


@pytest.fixture
def local_index(monkeypatch, tmp_path):
    """Keeps pip to an empty folder."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return tmp_path


def test_without_an_index_the_error_says_how_to_supply_ck(local_index):
    with pytest.raises(ToolchainError, match=r"(?s)No matching distribution.*CKDSL_CK"):
        install([CK], local_index / "home")
    assert not CK.folder(local_index / "home").exists()


def test_a_wheel_with_other_contents_is_refused(local_index):
    release = "amd_aiter-0.1.7.post2.dev18"
    with zipfile.ZipFile(local_index / f"{release}-py3-none-any.whl", "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: amd-aiter\nVersion: 0.1.7.post2.dev18\n"
        wheel.writestr(f"{release}.dist-info/METADATA", metadata)
        wheel.writestr(f"{release}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    with pytest.raises(ToolchainError, match="SHA-256"):
        install([CK], local_index / "home")
