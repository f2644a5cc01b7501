import contextlib
import dataclasses
import logging
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ckdsl
from ckdsl.backends.ck import backend
from ckdsl.backends.rocm import hipcc, install
from ckdsl.backends.rocm.toolchain import PRELUDE, find_toolchain, installed_toolchain
from ckdsl.errors import CompilerBug, ToolchainError
from support import ROOT

PLAIN = '#include <hip/hip_runtime.h>\nextern "C" __global__ void plain(float* x) { *x = sqrtf(*x); }\n'
WITH_CK = PRELUDE + 'extern "C" __global__ void with_ck(float* x) { x[ck_tile::get_thread_id()] = 1; }\n'


def disassemble(binary, folder):
    (folder / "out.co").write_bytes(binary)
    return subprocess.check_output([find_toolchain().tool("llvm-objdump"), "-d", folder / "out.co"], text=True)


@pytest.fixture
def no_rocm(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    """Where temporary files go, under a name that a shell would misread."""
    folder = tmp_path / "temp dir; $HOME 'a' \"b\""
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("arch", hipcc.ARCHS)
def test_builds_an_unbundled_code_object_for_each_target(arch, tmp_path):
    binary = find_toolchain().compile(PLAIN, arch)
    assert binary.startswith(b"\x7fELF")
    assert f"amdgcn-amd-amdhsa--{arch}".encode() in binary
    assert "_sqrt_f32" in disassemble(binary, tmp_path)


def test_neither_the_scratch_folder_nor_the_environment_changes_a_binary(monkeypatch):
    first = find_toolchain().compile(PLAIN, "gfx942", flags=["-gline-tables-only"])
    monkeypatch.setenv("HIPCC_COMPILE_FLAGS_APPEND", "-ffast-math")
    assert find_toolchain().compile(PLAIN, "gfx942", flags=["-gline-tables-only"]) == first
    assert find_toolchain().compile(PLAIN, "gfx942", flags=["-gline-tables-only", "-ffast-math"]) != first


def test_the_prelude_is_precompiled_once_and_a_damaged_one_is_dropped(tmp_path, scratch, caplog):
    toolchain = dataclasses.replace(find_toolchain(), home=tmp_path / "a home & $x")
    with caplog.at_level(logging.DEBUG, "ckdsl"), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: toolchain.compile(WITH_CK, "gfx942"), range(2))
    assert first == second
    assert caplog.text.count("built prelude.hip") == 1
    assert caplog.text.count("-include-pch") == caplog.text.count("built kernel.hip") == 2

    (header,) = toolchain.home.rglob("*.pch")
    header.write_bytes(header.read_bytes()[:4096])
    assert toolchain.compile(WITH_CK, "gfx942") == first
    assert not header.exists()
    assert not list(scratch.iterdir())


def test_a_cpp_error_is_short_and_leaves_a_reproducer_that_fails_alike(scratch):
    source = "".join(f"int wrong{line} = missing{line};\n" for line in range(15))
    with pytest.raises(CompilerBug, match=r"\nkernel.hip:1:14: error: .*'missing0'") as caught:
        find_toolchain().compile(source, "gfx942")
    assert len(str(caught.value).splitlines()) <= 10
    (saved,) = scratch.iterdir()
    assert str(saved) in str(caught.value)
    assert "missing14" in (saved / "build.log").read_text()
    assert "'missing14'" in subprocess.run(["sh", saved / "build.sh"], capture_output=True, text=True).stderr


def test_a_damaged_toolchain_is_not_called_a_bug(tmp_path):
    toolchain = dataclasses.replace(find_toolchain(), ck_root=tmp_path, home=tmp_path)
    (tmp_path / "include/ck_tile").mkdir(parents=True)
    with pytest.raises(ToolchainError, match=r"(?s)even an empty kernel: .*core.hpp' file not found.*delete"):
        toolchain.compile(WITH_CK, "gfx942")


def test_a_killed_compiler_is_not_called_a_bug():
    toolchain = find_toolchain()
    killed = dataclasses.replace(toolchain.hipcc, launcher=("sh", "-c", "kill -9 $$"))
    with pytest.raises(ToolchainError, match="killed or ran out of memory"):
        dataclasses.replace(toolchain, hipcc=killed).compile(PLAIN, "gfx942")


def test_the_command_shown_builds_the_same_binary(tmp_path):
    source = tmp_path / "my kernel.hip"
    source.write_text(PLAIN)
    subprocess.run(find_toolchain().command("gfx90a", source=source), shell=True, check=True, cwd="/")
    assert source.with_suffix(".co").read_bytes() == find_toolchain().compile(PLAIN, "gfx90a")


def test_a_build_past_its_time_limit_is_stopped_with_its_children(scratch):
    endless = "constexpr int spin() { while (true) {} return 0; }\nconstexpr int x = spin();\n"
    with pytest.raises(ToolchainError, match="did not finish in 1 s"):
        find_toolchain().compile(endless, "gfx942", flags=["-fconstexpr-steps=2000000000"], time_limit=1)
    time.sleep(0.2)
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert bytes(scratch) not in command_line.read_bytes()


def test_a_toolchain_works_from_a_folder_with_shell_characters(monkeypatch, tmp_path, no_rocm):
    home = tmp_path / 'tool chain; $PATH `x` "q" é'
    home.mkdir()
    install.install([*hipcc.PRIVATE_PARTS, install.CK], usual := find_toolchain().home)
    for part in [*hipcc.PRIVATE_PARTS, install.CK]:
        part.folder(home).symlink_to(part.folder(usual))
    monkeypatch.setenv("CKDSL_TOOLCHAIN", str(home))
    toolchain = installed_toolchain()
    assert toolchain.hipcc.path.is_relative_to(home)
    assert b"with_ck" in toolchain.compile(WITH_CK, "gfx1201")


def test_looking_for_an_installed_toolchain_downloads_nothing(monkeypatch, tmp_path, no_rocm):
    monkeypatch.setenv("CKDSL_TOOLCHAIN", str(tmp_path))
    assert installed_toolchain() is None
    assert not list(tmp_path.iterdir())


def test_a_users_ck_is_identified_by_its_contents(monkeypatch, tmp_path):
    stock = find_toolchain().identity
    monkeypatch.setenv("CKDSL_CK", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"CKDSL_CK .* no include/ck_tile/core\.hpp"):
        installed_toolchain()
    core = tmp_path / "include/ck_tile/core.hpp"
    core.parent.mkdir(parents=True)
    core.write_text("#define OWN_NAME from_my_ck\n")
    own = installed_toolchain()
    assert b"from_my_ck" in own.compile(f"#include <ck_tile/core.hpp>\n{PLAIN.replace('plain', 'OWN_NAME')}", "gfx942")
    core.touch()
    assert installed_toolchain().identity == own.identity != stock
    core.write_text("#define OWN_NAME edited\n")
    assert installed_toolchain().identity != own.identity


def pretend_rocm(folder, guard=""):
    """A ROCm folder whose hipcc counts its calls, and then hands them to the real one."""
    script = folder / "bin/hipcc"
    script.parent.mkdir(parents=True)
    launcher = shlex.join(find_toolchain().hipcc.launcher)
    script.write_text(f'#!/bin/sh\necho >> "$0.calls"\n{guard}\nexec {launcher} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """A machine that has CK and can fetch nothing, with `tmp_path / "rocm"` as its ROCm. Gives the parts asked for."""
    asked = []

    def fail(part, home):
        asked.append(part.name)
        raise ToolchainError("there is no network")

    monkeypatch.setenv("CKDSL_CK", str(find_toolchain().ck_root))
    monkeypatch.setenv("CKDSL_TOOLCHAIN", str(tmp_path / "home"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(install, "_install_part", fail)
    monkeypatch.setattr(hipcc, "ARCHS", ("gfx950",))  # a probe takes seconds for each
    return asked


def test_the_machines_rocm_is_passed_over_while_ours_can_be_had(monkeypatch, tmp_path):
    script = pretend_rocm(tmp_path / "rocm")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    assert find_toolchain.__wrapped__().hipcc.is_pinned
    assert not script.with_suffix(".calls").exists()


def test_the_machines_rocm_serves_if_ours_cannot_be_had(tmp_path, offline, capsys):
    script = pretend_rocm(tmp_path / "rocm")
    toolchain = find_toolchain.__wrapped__()
    assert (toolchain.hipcc.path, toolchain.hipcc.is_pinned) == (script, False)
    assert "clang version" in toolchain.identity and "there is no network" in capsys.readouterr().err
    script.with_suffix(".calls").unlink()
    assert find_toolchain.__wrapped__() == toolchain
    assert offline == ["hip"] and not script.with_suffix(".calls").exists()
    assert toolchain.tool("llvm-symbolizer").is_file()
    assert b"plain" in toolchain.compile(PLAIN, "gfx950")
    with pytest.raises(ToolchainError, match=r"(?s)rejected the code .* not tested with it"):
        toolchain.compile("int wrong = missing;", "gfx950")


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_hipcc_that_fails_on_ck_is_never_used(monkeypatch, tmp_path, offline, is_asked_for):
    guard = 'for word; do if grep -qs ck_tile "$word"; then echo "error: no __ocml_exp_f32"; exit 1; fi; done'
    script = pretend_rocm(tmp_path / "rocm", guard)
    if is_asked_for:
        monkeypatch.setenv("CKDSL_HIPCC", str(script))
    with pytest.raises(ToolchainError, match="cannot build ckdsl's kernels: error: no __ocml_exp_f32"):
        find_toolchain.__wrapped__()
    assert offline == ([] if is_asked_for else ["hip"])


@pytest.mark.slow
def test_a_hipcc_that_is_asked_for_builds_every_target_without_the_pinned_flags(monkeypatch, tmp_path):
    script = pretend_rocm(tmp_path / "rocm", 'case "$*" in *structurizecfg*) exit 1;; esac')
    monkeypatch.setenv("CKDSL_HIPCC", str(script))
    monkeypatch.setattr(backend, "find_toolchain", find_toolchain.__wrapped__)
    assert ckdsl.load(ROOT / "examples/softmax.ckd")["softmax"].compile(arch="gfx942").binary
    assert script.with_suffix(".calls").exists()
