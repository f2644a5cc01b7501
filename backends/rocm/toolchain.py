"""Turns HIP source that uses CK-tile into an AMD code object."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ckdsl.backends.backend import BUILD_SECONDS
from ckdsl.backends.reproducer import rejected
from ckdsl.backends.rocm import hipcc
from ckdsl.backends.rocm.hipcc import FLAGS, PRELUDE, Hipcc
from ckdsl.backends.rocm.install import CK, Part, install
from ckdsl.backends.rocm.scratch import Scratch, scratch_folder
from ckdsl.errors import ToolchainError

log = logging.getLogger(__name__)

# Templates that most kernels need, instantiated once in that header. Each takes up to half a second.
_WARM_UP = """
template <class T, int M, int K> constexpr int ckdsl_warm =
    sizeof(typename ck_tile::WarpGemmDispatcher<T, T, float, M, M, K, false>::CWarpTensor);
template <int M, int K> constexpr int ckdsl_warm_16_bits =
    ckdsl_warm<ck_tile::half_t, M, K> + ckdsl_warm<ck_tile::bf16_t, M, K>;
#if defined(__gfx950__)
static_assert(ckdsl_warm_16_bits<32, 16> + ckdsl_warm_16_bits<16, 32>);
#elif defined(__GFX9__)
static_assert(ckdsl_warm_16_bits<32, 8> + ckdsl_warm_16_bits<16, 16>);
#else
static_assert(ckdsl_warm_16_bits<16, 16>);
#endif
"""
_EMPTY_KERNEL = PRELUDE + 'extern "C" __global__ void empty() {}\n'
_OPENING = re.compile(rf"(?://.*\n|\n)*{re.escape(PRELUDE)}")
_FALLBACK = "fallback"  # a file in the toolchain's folder, which says why the private one could not be fetched


class _Rejected(Exception):
    """hipcc failed, with this log."""


def _front_end(*options: str) -> list[str]:
    return [word for option in options for word in ("-Xclang", option)]


@dataclass(frozen=True)
class Toolchain:
    hipcc: Hipcc
    ck_root: Path
    ck_version: str
    home: Path

    @property
    def identity(self) -> str:
        """Everything besides the source, target and caller's flags that decides a binary."""
        return f"{self.hipcc.version}; CK {self.ck_version}; {' '.join(FLAGS)}"

    def describe(self) -> dict[str, str]:
        return {
            "hipcc": str(self.hipcc.path),
            "compiler": self.hipcc.version,
            "LLVM tools": str(self.hipcc.llvm_bin),
            "CK": str(self.ck_root),
            "CK version": self.ck_version,
        }

    def tool(self, name: str) -> Path:
        """An LLVM program of the same release as the compiler, such as llvm-objdump."""
        path = self.hipcc.llvm_bin / name
        if not path.is_file():
            raise ToolchainError(f"the toolchain has no {name} in {self.hipcc.llvm_bin}")
        return path

    def command(self, arch: str, *, flags: Sequence[str] = (), source: str | Path = "kernel.hip") -> str:
        """The shell command that builds the file `source` by hand, into a .co file beside it."""
        path = Path(source).absolute()
        return shlex.join(self._words(arch, flags, path, path.with_suffix(".co")))

    def compile(
        self,
        source: str,
        arch: str,
        *,
        flags: Sequence[str] = (),
        time_limit: float = BUILD_SECONDS,
        warn: Callable[[str], None] = log.debug,
        as_assembly: bool = False,
    ) -> bytes:
        """Builds `source` into an unbundled code object, or its assembly. Paths in `flags` must be absolute."""

        def build(options: Sequence[str]) -> bytes:
            return self._build(source, arch, time_limit, warn, [*options, *["-S"] * as_assembly])

        try:
            header = self._precompiled_prelude(arch, flags, time_limit) if _OPENING.match(source) else None
            if header:
                with contextlib.suppress(_Rejected):
                    return build([*flags, *_front_end("-include-pch", str(header))])
            binary = build(flags)
            if header:  # the source is sound, so the header was damaged, or a system header has changed under it
                with contextlib.suppress(OSError):
                    header.unlink()
            return binary
        except _Rejected as rejection:
            raise self._failure(source, arch, flags, str(rejection)) from None
        except OSError as cause:
            raise ToolchainError(f"could not run hipcc: {cause}") from cause

    def assemble(self, assembly: str, arch: str) -> bytes:
        """Assembles and links a code object."""
        with scratch_folder() as scratch:
            (scratch.path / "kernel.s").write_text(assembly + "\n", encoding="utf-8")
            target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib"]
            result = hipcc.run(
                [str(self.tool("clang")), *target, "kernel.s", "-o", "kernel.co"], scratch, BUILD_SECONDS
            )
            if result.returncode:
                raise ToolchainError(f"the assembler failed: {hipcc.first_error(result.stdout)}")
            return (scratch.path / "kernel.co").read_bytes()

    def _build(
        self, source: str, arch: str, seconds: float, warn: Callable[[str], None], flags: Sequence[str]
    ) -> bytes:
        with scratch_folder() as scratch:
            path, output = scratch.path / "kernel.hip", scratch.path / "kernel.co"
            path.write_text(source, encoding="utf-8")
            messages = self._run(arch, [*flags, f"-ffile-prefix-map={scratch.path}/="], path, output, scratch, seconds)
            for warning in dict.fromkeys(re.findall(r"\bwarning: (.*)", messages)):
                warn(warning)
            return output.read_bytes()

    def _precompiled_prelude(self, arch: str, flags: Sequence[str], time_limit: float) -> Path | None:
        """Parsing CK is most of a small kernel's build, so it is done once for each target and set of flags."""
        from filelock import FileLock

        key = repr((PRELUDE, _WARM_UP, self.identity, self.hipcc.path, self.ck_root, list(flags)))
        folder = self.home / "precompiled" / f"{arch}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        source, header, partial = folder / "prelude.hip", folder / "prelude.pch", folder / "prelude.partial"
        if header.exists():
            return header
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                if not header.exists():
                    source.write_text(PRELUDE + _WARM_UP)  # stays: clang looks for it whenever it loads the header
                    emit = ["-S", "-fpch-instantiate-templates", *_front_end("-emit-pch", "-fno-pch-timestamp")]
                    with scratch_folder() as scratch:
                        self._run(arch, [*flags, *emit], source, partial, scratch, time_limit)
                    partial.replace(header)
        except (OSError, _Rejected) as cause:
            log.info("building without a precompiled header: %s", cause)
            return None
        return header

    def _run(
        self, arch: str, flags: Sequence[str], source: Path, output: Path, scratch: Scratch, seconds: float
    ) -> str:
        start = time.perf_counter()
        result = hipcc.run(self._words(arch, flags, source, output), scratch, seconds)
        messages = result.stdout.replace(f"{source.parent}/", "")
        if result.returncode:
            raise _Rejected(messages + "Killed" * (result.returncode == -signal.SIGKILL))
        log.debug("%s", messages)
        log.info("hipcc built %s for %s in %.2f s", source.name, arch, time.perf_counter() - start)
        return messages

    def _words(self, arch: str, flags: Sequence[str], source: Path, output: Path) -> list[str]:
        target = [f"--offload-arch={arch}", f"-I{self.ck_root / 'include'}"]
        # Not -o: that is the one argument that hipcc hands to the shell unescaped.
        return [*self.hipcc.launcher, *FLAGS, *target, *flags, str(source), f"--output={output}"]

    def _failure(self, source: str, arch: str, flags: Sequence[str], output: str) -> Exception:
        if "No space left on device" in output:
            return ToolchainError(f"hipcc ran out of disk space in {tempfile.gettempdir()}; free some, or set TMPDIR")
        if re.search(r"\bKilled\b|out of memory|std::bad_alloc", output):
            return ToolchainError("hipcc was killed or ran out of memory; build fewer kernels at a time")
        if not re.search(r"kernel\.hip:\d+:\d+: error", output) and (fault := self._own_fault(arch)):
            error = ToolchainError(f"the toolchain cannot build even an empty kernel: {fault}")
            error.notes.append(f"check ROCm and CKDSL_CK if you use them, or delete {self.home} to fetch it afresh")
            return error
        if not self.hipcc.is_pinned:
            error = ToolchainError(f"{self.hipcc.path} rejected the code for {arch}: {hipcc.first_error(output)}")
            error.notes.append("ckdsl is not tested with it; unset CKDSL_HIPCC, and run `ckdsl doctor --install`")
            return error
        return rejected(
            f"hipcc rejected the code generated for {arch}",
            "kernel.hip",
            source,
            output,
            lambda path: self.command(arch, flags=flags, source=path),
        )

    def _own_fault(self, arch: str) -> str | None:
        try:
            self._build(_EMPTY_KERNEL, arch, BUILD_SECONDS, log.debug, ())
        except _Rejected as rejection:
            return hipcc.first_error(str(rejection))
        return None


@functools.cache
def find_toolchain() -> Toolchain:
    """The private toolchain, which is fetched if need be. The machine's hipcc serves only if CKDSL_HIPCC names it, or
    if the private one cannot be had."""
    home = _home()
    install(_ck_parts(), home)
    if toolchain := installed_toolchain():
        return toolchain
    try:
        if not shutil.which("perl"):
            raise ToolchainError("ckdsl's private hipcc is a Perl script: install perl, or ROCm")
        install(hipcc.PRIVATE_PARTS, home)
    except ToolchainError as failure:
        return _fall_back(failure)
    return _toolchain_with(None)


def installed_toolchain() -> Toolchain | None:
    """What `find_toolchain` would return, or None if it would have to download something."""
    home = _home()
    if not _has(_ck_parts()):
        return None
    if asked := os.environ.get("CKDSL_HIPCC"):
        if (found := shutil.which(asked)) is None:
            raise ToolchainError(f"CKDSL_HIPCC is {asked}, which is not a program")
        return _toolchain_with(Path(found).absolute())
    if _has(hipcc.PRIVATE_PARTS) and shutil.which("perl"):
        return _toolchain_with(None)
    if (home / _FALLBACK).exists() and (system := hipcc.find_system_hipcc()):
        return _toolchain_with(system)
    return None


def forget_fallback() -> None:
    """Makes `find_toolchain` try again to fetch the private toolchain."""
    (_home() / _FALLBACK).unlink(missing_ok=True)
    find_toolchain.cache_clear()


def _fall_back(failure: ToolchainError) -> Toolchain:
    """The machine's hipcc. The choice is remembered, so that not every process waits for a download to fail."""
    if (system := hipcc.find_system_hipcc()) is None:
        raise failure
    try:
        toolchain = _toolchain_with(system)
    except ToolchainError as refusal:
        failure.notes += [refusal.message, *refusal.notes]
        raise failure from None
    print(f"ckdsl: using {system} until `ckdsl doctor --install` succeeds: {failure.message}", file=sys.stderr)
    with contextlib.suppress(OSError):
        (toolchain.home / _FALLBACK).write_text(failure.message, encoding="utf-8")
    return toolchain


def _toolchain_with(system: Path | None) -> Toolchain:
    """With that hipcc, or with the private one."""
    home = _home()
    root, version = CK.folder(home), CK.version
    if own_ck := os.environ.get("CKDSL_CK"):
        root = Path(own_ck).absolute()
        version = _headers_digest(root)
    compiler = hipcc.system_hipcc(system, root, version, home) if system else hipcc.private_hipcc(home)
    return Toolchain(compiler, root, version, home)


def _home() -> Path:
    return Path(os.environ.get("CKDSL_TOOLCHAIN") or platformdirs.user_cache_path("ckdsl") / "toolchain").absolute()


def _ck_parts() -> list[Part]:
    return [] if os.environ.get("CKDSL_CK") else [CK]


def _has(parts: Sequence[Part]) -> bool:
    return all(part.folder(_home()).is_dir() for part in parts)


def _headers_digest(ck_root: Path) -> str:
    """Stands in for the version of a checkout, which its owner may edit at any time."""
    headers = ck_root / "include/ck_tile"
    if not (headers / "core.hpp").is_file():
        raise ToolchainError(f"CKDSL_CK is {ck_root}, which has no include/ck_tile/core.hpp")
    digest = hashlib.sha256()
    for path in sorted(headers.rglob("*.[hi]*")):
        digest.update(os.fsencode(path.relative_to(headers)) + b"\0" + path.read_bytes())
    return f"sha256:{digest.hexdigest()[:16]}"
