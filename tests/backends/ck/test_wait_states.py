"""Every path from an MFMA to a read of its result gets its wait states, and a program that has them gets no more."""

import functools
import random

import networkx as nx
import pytest
from programs import Program

from ckdsl.backends.ck.line_table import source_lines
from ckdsl.backends.ck.wait_states import assemble_with_wait_states
from ckdsl.backends.emulator import CodeObject
from ckdsl.backends.emulator.paths import missing_wait_states
from ckdsl.backends.rocm.toolchain import find_toolchain

MFMA, READ = "v_mfma_f32_32x32x8f16 v[16:31], v[2:3], v[4:5], 0", "v_add_f32 v6, v16, v16"
NEEDED = {"gfx90a": 19, "gfx942": 11, "gfx950": 12}


@functools.cache
def empty_kernel(arch):
    source = 'extern "C" __attribute__((global)) void k() { asm volatile("; body" ::: "v31", "s21"); }'
    return find_toolchain().compile(source, arch, as_assembly=True).decode()


def kernel(arch, lines):
    return empty_kernel(arch).replace("; body", "\n\t".join(["", *lines]))


def missing(arch, lines):
    return list(missing_wait_states(CodeObject(find_toolchain().assemble(kernel(arch, lines), arch))).values())


def shortest_gap(code):
    """The fewest wait states between the MFMA and the read, by a search that shares nothing with ours."""
    graph, lines = nx.DiGraph(), code.instructions()
    for line in lines:
        name, _, operand = line.text.partition(" ")
        length = int(operand) + 1 if name == "s_nop" else 1
        if name not in ("s_branch", "s_endpgm"):
            graph.add_edge(line.address, line.address + line.size, weight=length)
        if "branch" in name:
            graph.add_edge(line.address, line.address + 4 + 4 * ((int(operand) + 2**15) % 2**16 - 2**15), weight=1)
    mfma, read = (next(x.address for x in lines if x.text.startswith(name)) for name in ("v_mfma", "v_add_f32"))
    return nx.shortest_path_length(graph, mfma, read, "weight") - 1


@pytest.mark.parametrize("seed", range(15))
def test_the_shortest_path_through_random_branches_gets_just_enough(seed):
    draw, arch = random.Random(seed), list(NEEDED)[seed % 3]
    blocks = [["s_mov_b32 s20, 0"] * draw.choice([0, 1, 3, 8, 50]) for _ in range(7)]
    first, second = draw.sample(blocks, 2)
    first.append(MFMA)
    second.insert(0, READ)
    lines = []
    for number, block in enumerate(blocks):
        lines += [f".L{number}:", *block, f"s_cbranch_scc0 .L{draw.randrange(len(blocks)) if number < 6 else 0}"]
    before = shortest_gap(CodeObject(find_toolchain().assemble(kernel(arch, lines), arch)))
    assert shortest_gap(assemble_with_wait_states(kernel(arch, lines), arch)) == max(before, NEEDED[arch])


def test_a_long_branch_is_followed():
    jump = ["s_getpc_b64 s[20:21]", ".Lfrom:", "s_add_u32 s20, s20, (.Lto-.Lfrom)&4294967295"]
    jump += ["s_addc_u32 s21, s21, (.Lto-.Lfrom)>>32", "s_setpc_b64 s[20:21]"]
    assert missing("gfx942", [MFMA, *jump, "s_nop 7", ".Lto:", READ]) == [NEEDED["gfx942"] - 4]
    assert missing("gfx942", [".Lto:", READ, MFMA, *jump]) == [NEEDED["gfx942"] - 4]


def test_an_instruction_that_the_emulator_lacks_does_not_stop_a_build():
    assert (
        missing("gfx942", [MFMA, "s_nop 7", "s_nop 1", "s_cbranch_scc0 .Lto", "s_memtime s[20:21]", ".Lto:", READ])
        == []
    )


def test_a_repaired_kernel_still_traces_to_its_lines():
    build = Program(326, "gfx942").specialize().build
    code = CodeObject(build.binary)
    assert not missing_wait_states(code)
    dots = source_lines(build, [x.address for x in code.instructions() if x.text.startswith("v_mfma")])
    assert dots
    assert all("dot(" in span.text for span in dots.values())
