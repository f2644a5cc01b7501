import re
import subprocess
import sys
import tempfile

import pytest

from ckdsl.backends.cuda.nvrtc import compile_cuda, disassemble, nvrtc_identity
from ckdsl.errors import CompilerBug, ToolchainError

TWICE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2.5f; }'
CROWDED = """
extern "C" __global__ void crowded(volatile float* x) {
    float held[64];
    #pragma unroll
    for (int i = 0; i < 64; ++i) held[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""


def test_builds_a_cubin_that_disassembles():
    compiled = compile_cuda(TWICE)
    assert 0 < compiled.registers < 32
    assert (compiled.spill_bytes, compiled.stack_bytes, compiled.remarks) == (0, 0, [])
    listing = disassemble(compiled.binary)
    assert "sm_90a" in listing
    assert re.search(r"FMUL .*2\.5", listing)
    assert compile_cuda(TWICE) == compiled


def test_reports_spills():
    roomy, tight = compile_cuda(CROWDED), compile_cuda(CROWDED, flags=["--maxrregcount=32"])
    assert roomy.registers > 64
    assert roomy.spill_bytes == 0
    assert tight.registers == 32
    assert min(tight.spill_bytes, tight.stack_bytes) >= 32 * 4


def test_keeps_what_ptxas_only_remarks_on():
    source = 'extern "C" __global__ void k(int* x) { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); *x = 1; }'
    (remark,) = compile_cuda(source).remarks
    assert re.match(r"\(C75\d\d\).*setmaxnreg", remark)


@pytest.mark.parametrize(("source", "cause"), [("int x = missing;", '"missing" is undefined'), ("", "no kernel")])
def test_wrong_code_is_a_compiler_bug_with_a_reproducer(source, cause, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CompilerBug, match=cause) as caught:
        compile_cuda(source)
    (saved,) = tmp_path.iterdir()
    assert str(saved) in str(caught.value)
    assert (saved / "kernel.cu").read_text() == source


def test_the_identity_has_the_version():
    assert re.match(r"NVRTC 13\.\d+;", nvrtc_identity())


def test_without_the_extra_the_error_names_it():
    script = "import sys; sys.modules['cuda'] = None; from ckdsl.backends.cuda.nvrtc import *; compile_cuda('')"
    last_line = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert re.search("ToolchainError: .*`cuda` extra", last_line)


def test_without_nvdisasm_the_error_says_what_to_install(monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(ToolchainError, match=r"needs nvdisasm.*`cuda` extra"):
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(sys, "path", [])
        disassemble(b"")


def test_a_build_past_its_time_limit_is_stopped():
    with pytest.raises(ToolchainError, match="did not finish in 0 s"):
        compile_cuda('extern "C" __global__ void k(float* x) { *x = 1; }', time_limit=0)
