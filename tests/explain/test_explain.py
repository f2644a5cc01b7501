"""What `explain` says is checked against the emulator, LLVM and the layouts' own maps."""

import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from programs import Program

import ckdsl
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.cli import main
from ckdsl.explain import Explanation, graph, lanes, to_html, to_summary
from ckdsl.explain.trace import trace
from ckdsl.explain.work import bank_cycles
from ckdsl.ir.ops import Copy, Read, Write
from ckdsl.targets import TARGETS
from support import AMD, F16, ROOT, SIBLINGS, needs_hopper, normal, slow

ATTENTION = ROOT / "examples" / "attention.ckd"
PRODUCT = """
kernel product(a: f16[M, K], b: f16[N, K]) -> (c: f16[M, N]):
    grid j in range(0, N, 128), i in range(0, M, 128)
    acc = zeros([128, 128], f32)
    for k in range(0, K, 32):
        at, bt = a[i:i + 128, k:k + 32], b[j:j + 128, k:k + 32]
        acc += dot(at, bt.T)
    c[i:i + 128, j:j + 128] = f16(acc)
schedule default for product:
    at, bt in shared, async, stages 3
"""


def attention(arch, **options):
    return Explanation(ckdsl.load(ATTENTION)["attention"].specialize(arch=arch, **options))


def conflicts_in(block, explained):
    moves = [bank_cycles(op, explained.target) for op in block.walk() if isinstance(op, Read | Write)]
    return explained.function.waves * sum(taken - least for taken, least in moves)


@pytest.mark.parametrize("arch", ["gfx942", *(pytest.param(a, marks=pytest.mark.slow) for a in AMD if a != "gfx942")])
def test_an_iterations_conflicts_are_the_emulators(arch):
    explained = attention(arch, schedule="qr", D=64)
    kernel, reports = explained.kernel, []
    for keys in (128, 192):
        kernel(*normal(0, F16, (1, 1, 128, 64), (1, 1, keys, 64), (1, 1, keys, 64)), scale=0.125)
        reports.append(kernel.report)
    (region,) = explained.regions
    assert conflicts_in(region.loops[0], explained) == reports[1].lds_bank_conflicts - reports[0].lds_bank_conflicts


def test_conflicts_are_the_emulators():
    text = "kernel k(x: f32[32, 64]) -> (y: f32[2048]):\n    t = tanh(x[:])\n"
    text += "    y[:] = reshape(t.T, [2048]) + reshape(t, [2048])"
    explained = Explanation(ckdsl.loads(text)["k"].specialize(arch="gfx942", device="emulator"))
    explained.kernel(np.zeros((32, 64), np.float32))
    report = explained.kernel.report
    assert "times as long" in to_summary(explained)
    assert conflicts_in(explained.function.body, explained) == report.lds_bank_conflicts > 0


@pytest.mark.parametrize("arch", [*AMD, *slow(*SIBLINGS)])
def test_occupancy_by_registers_is_llvms(arch, tmp_path):
    source = "".join(
        f'extern "C" __attribute__((global)) void k{n}() {{ asm volatile("" ::: "v{n}"); }}\n'
        for n in range(20, 256, 9)
    )
    (tmp_path / "k.hip").write_text(source)
    command = find_toolchain().command(arch, flags=["-Rpass-analysis=kernel-resource-usage"], source=tmp_path / "k.hip")
    command = command.replace("-O3", "-O3 --gpu-max-threads-per-block=128")
    remarks = subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stderr
    found = re.findall(r" VGPRs: (\d+).*?Occupancy \[waves/SIMD\]: (\d+)", remarks, re.DOTALL)
    assert len(found) == 27
    for registers, waves in found:
        assert TARGETS[arch].resident(int(registers), 0, 4) == int(waves)


@needs_hopper
@pytest.mark.parametrize("example", ["attention", "softmax", "transpose", "linear_gelu", "rms_norm"])
def test_occupancy_is_the_drivers(example):
    from cuda.bindings import driver

    explained = Explanation(ckdsl.load(ROOT / "examples" / f"{example}.ckd")[example].specialize(arch="sm_90"))
    config, shared = explained.build.config, explained.build.config.dynamic_shared_bytes
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    _, module = driver.cuModuleLoadData(explained.build.binary)
    _, function = driver.cuModuleGetFunction(module, config.symbol.encode())
    most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.cuFuncSetAttribute(function, most, shared)
    _, fitting = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, config.threads, shared)
    assert explained.occupancy.workgroups == fitting


@pytest.mark.parametrize(("arch", "ahead", "reuse"), [("gfx942", 2, 1), ("sm_90", 0, 3)])
def test_the_pipeline_is_read_from_the_schedule(arch, ahead, reuse):
    explained = Explanation(ckdsl.loads(PRODUCT)["product"].specialize(arch=arch))
    events = trace(explained.function)
    copies = [event for event in events if isinstance(event.op, Copy)]
    assert [event.serves for event in copies] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    if arch == "sm_90":
        explained.cycles.time(events)
        assert all(event.end >= needed.arrives for event in events for needed in event.needs)
        assert copies[3].start < next(event for event in events if event.unit == "matrix").start
        work = explained.cycles.work(explained.regions[0])
        assert (work.cycles["matrix"], work.traffic.total()) == (128 * 128 * 32 // 2048, 2 * 128 * 32 * 2)
    _, edges = graph.dependences(events, explained.regions[0])
    assert {(edge.distance, edge.is_reuse) for edge in edges if "copy at" in (edge.before.label, edge.after.label)} == {
        (ahead, False),
        (reuse, True),
    }
    assert any(edge.before.label == edge.after.label == "dot" and edge.distance == 1 for edge in edges)


def test_dots_that_overlap_are_coloured_by_their_data():
    explained = attention("sm_90")
    explained.cycles.time(events := trace(explained.function))
    dots = [event for event in events if event.unit == "matrix"]
    assert [(dot.op.span.line, dot.serves) for dot in dots[:5]] == [(27, 0), (27, 1), (32, 0), (27, 2), (32, 1)]
    assert any(event.unit == "vector" and dots[2].start <= event.start < dots[2].end for event in events)
    assert "shared" not in {event.unit for event in events}


def test_what_limits_a_kernel():
    product = to_summary(Explanation(ckdsl.loads(PRODUCT)["product"].specialize(arch="sm_90")))
    assert re.search(r"in an iteration over k \(line 5\): .*, if caches serve \d+% of its bytes", product)
    turning = to_summary(Explanation(ckdsl.load(ROOT / "examples/transpose.ckd")["transpose"].specialize(arch="sm_90")))
    assert "in a program: memory bandwidth" in turning
    assert re.search(r"conversions +line 4: .* through shared memory", turning)


def test_the_lanes_drawn_are_those_of_the_layout():
    for tile, _ in lanes.notable(attention("sm_90").function).values():
        layout = tile.distribution
        for digits in (layout.lanes, layout.waves):
            own = layout.coordinates(digits)
            for number, place in enumerate(own + layout.register_coordinates()[-1]):
                first = np.flatnonzero((own == own[number]).all(1))[0]
                assert lanes.holder(digits, dict(enumerate(place))) == first


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_a_users_text_stays_text(tmp_path):
    comment = '# </div></script><img src=x onerror="alert(1)"> &amp; <!--'
    path = tmp_path / 'a"><b onclick="x">.ckd'
    path.write_text(PRODUCT.replace("bt.T)", f"bt.T)  {comment}").replace("bt", "größe"))
    result = CliRunner().invoke(main, ["explain", str(path), "--arch", "sm_90", "-o", str(tmp_path / "page.html")])
    assert result.exit_code == 0 and "größe" in result.stdout, result.output
    text = (tmp_path / "page.html").read_text()
    page = Page(text)
    assert page.text.count(comment) >= 2 and "ckd_product(" in page.text
    assert not {"img", "b", "link"} & {tag for tag, _ in page.tags}
    assert not [key for _, attrs in page.tags for key in attrs if key in ("src", "href") or key.startswith("on")]
    assert "url(" not in text and [tag for tag, _ in page.tags].count("script") == 1
    pictures = {attrs["aria-label"] for tag, attrs in page.tags if tag == "svg" and attrs["role"] == "img"}
    assert pictures == {"timeline", "dependence graph", "map of shared memory", "banks", "lane layout"}
    assert {tag for tag, attrs in page.tags if attrs.get("data-line") == f"{path}:7"} >= {"g", "div"}


@pytest.mark.parametrize(
    ("options", "cause"), [(["--arch", "cpu"], "choose a GPU target"), (["-o", str(ATTENTION)], "is a source file")]
)
def test_mistakes(options, cause):
    result = CliRunner().invoke(main, ["explain", str(ATTENTION), *options])
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize("arch", ["sm_90", *slow("gfx942")])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))])
def test_any_program_has_a_page(seed, arch):
    explained = Program(seed, arch).accepted(lambda program: Explanation(program.specialize()))
    assert "Source and C++" in Page(to_html(explained)).text
