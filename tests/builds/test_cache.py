import multiprocessing
import os
import resource
import signal
import stat
import time

import pytest

from ckdsl.builds import cache

processes = multiprocessing.get_context("fork")
BLOBS = {"binary": bytes(range(256)) * 40, "source": "é".encode(), "empty": b""}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    folder = tmp_path / "a cache [*]; $x"
    monkeypatch.setenv("CKDSL_CACHE", str(folder))
    return folder


def never():
    raise AssertionError("this should have been a hit")


def in_processes(count, target, *args):
    children = [processes.Process(target=target, args=args) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def test_an_entry_is_built_once_and_is_private(folder):
    assert cache.get_or_build("../any key", lambda: BLOBS) == BLOBS
    assert cache.get_or_build("../any key", never) == BLOBS
    assert cache.get_or_build("another", lambda: {"a": b"b"}) == {"a": b"b"}
    assert len(cache.entries()) == 2
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.iterdir()]} == {0}


def test_a_digest_tells_its_parts_apart():
    cases = [(), ("",), ("ab",), ("a", "b"), ("b", "a"), ("ab", ""), ("a', 'b",), ("\udc80",)]
    assert len({cache.digest(*parts) for parts in cases}) == len(cases)


def test_of_racing_processes_one_builds(tmp_path):
    def build():
        with (tmp_path / "builds").open("a") as tally:
            tally.write("x")
        time.sleep(0.02)
        return BLOBS

    def race():
        for turn in range(20):
            assert cache.get_or_build(str(turn), build) == BLOBS

    assert in_processes(8, race) == [0] * 8
    assert (tmp_path / "builds").read_text() == "x" * 20


def test_a_kill_in_mid_build_leaves_no_stale_lock():
    assert in_processes(1, cache.get_or_build, "key", lambda: os.kill(os.getpid(), signal.SIGKILL)) == [-signal.SIGKILL]
    assert cache.get_or_build("key", lambda: BLOBS) == BLOBS


def test_a_failed_build_raises_and_stores_nothing():
    def build():
        raise OSError("from the build")

    with pytest.raises(OSError, match="from the build"):
        cache.get_or_build("key", build)
    assert cache.entries() == []


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "one bit flipped": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    "another format": lambda data: data.replace(b"cache 1", b"cache 2", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage):
    cache.get_or_build("key", lambda: BLOBS)
    (entry,) = cache.entries()
    entry.path.write_bytes(DAMAGE[damage](entry.path.read_bytes()))
    assert cache.get_or_build("key", lambda: {"new": b"1"}) == {"new": b"1"}
    assert cache.get_or_build("key", never) == {"new": b"1"}


def test_another_users_entry_is_not_trusted(monkeypatch):
    cache.get_or_build("key", lambda: BLOBS)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.get_or_build("key", lambda: {"own": b"1"}) == {"own": b"1"}


def test_an_unusable_folder_costs_one_warning(folder, caplog):
    folder.touch()
    assert [cache.get_or_build(key, lambda: BLOBS) for key in "ab"] == [BLOBS, BLOBS]
    (warning,) = caplog.records
    assert "CKDSL_CACHE" in warning.getMessage()


def test_a_full_disk_returns_the_build_and_leaves_no_half_entry(folder):
    def build_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert cache.get_or_build("key", lambda: BLOBS) == BLOBS

    assert in_processes(1, build_with_little_room) == [0]
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


def test_pruning_drops_the_least_recently_used_and_nothing_foreign(folder):
    for key in "abcd":
        cache.get_or_build(key, lambda: BLOBS)
    for entry in cache.entries():
        os.utime(entry.path, (0, 0))
    for key in "acd":
        cache.get_or_build(key, never)
        time.sleep(0.02)
    (folder / "notes.entry").touch()
    assert cache.prune() == []
    assert len(cache.prune(max_age_seconds=3600)) == 1
    assert len(cache.prune(max_bytes=2 * cache.entries()[0].size)) == 1
    assert [cache.get_or_build(key, never) for key in "cd"] == [BLOBS, BLOBS]
    cache.entries()[0].path.with_suffix(".killed.partial").touch()
    cache.entries()[0].path.with_suffix(".lock").touch()
    assert len(cache.prune(max_bytes=0)) == 2
    assert [path.name for path in folder.iterdir()] == ["notes.entry"]
