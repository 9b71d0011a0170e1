"""The cycle counter's machine, on small schedules whose cycles can be worked out by hand."""

import pytest

from benchmarks.tpu.cycles import machine
from benchmarks.tpu.cycles.hlo import Module
from benchmarks.tpu.cycles.schedule import BRANCH_DELAY, FormatError, Schedule

# 64 bytes a cycle, which is two granules, after a latency of 100 cycles.
CLOCK = machine.Clock(hertz=1e9, bandwidth=64e9, dma_latency=100e-9)
DELAY = [""] * BRANCH_DELAY
LENGTHS = (
    "%s1_s1 = inlined_call_operand.smem [shape: s32[2], index: 0, kind: input, shape index: {}]"
)


def dump(bundles):
    return "\n".join(f"{hex(at) if at else 0}   :  {{ {text} }}" for at, text in enumerate(bundles))


def run(*bundles, operands=None):
    return machine.run(Schedule.parse(dump(bundles)), operands, CLOCK)


def start(granules, semaphore=1, guard=""):
    return (
        f"%9 = dma.hbm_to_vmem [thread:$0] {guard} /*hbm=*/%s7_s7, /*size_in_granules=*/{granules}, "
        f"/*vmem=*/%s8_s8, /*dst_syncflagno=*/[#allocation{semaphore}]"
    )


def wait(granules, semaphore=1):
    return f"%10 = dma.done.wait [#allocation{semaphore}], {granules}"


def test_each_bundle_is_a_cycle_even_if_it_is_empty():
    assert run("%v1_v1 = vadd.f32 %v0_v0, %v0_v0", "", "").cycles == 3


def test_a_dma_takes_its_latency_and_then_its_bytes():
    timing = run(start(200), wait(200))
    assert (timing.cycles, timing.bundles, timing.hbm_bytes) == (1 + 100 + 100, 2, 6400)


def test_work_hides_behind_a_dma():
    assert run(start(200), *[""] * 150, wait(200)).cycles == 201
    assert run(start(200), *[""] * 300, wait(200)).cycles == 302


def test_dmas_share_the_bandwidth_but_not_the_latency():
    assert run(start(200, 1), start(200, 2), wait(200, 2), wait(200, 1)).cycles == 302


def test_one_wait_can_stand_for_several_dmas():
    assert run(start(200), start(100), wait(300)).cycles == 251


@pytest.mark.parametrize(
    ("bundles", "message"),
    [
        ((start(100), wait(200)), "never started"),
        ((start(100, 1), wait(100, 2)), "never started"),
        ((start(200), wait(100)), "without waiting"),
    ],
)
def test_a_kernel_that_would_hang_is_an_error(bundles, message):
    with pytest.raises(machine.HangError, match=message):
        run(*bundles)


@pytest.mark.parametrize("trips", [1, 5])
def test_a_loop_runs_as_often_as_its_operand_says(trips):
    loop = [
        "%s3_s3 = sadd.s32 1, %s3_s3",
        "%p4_p0 = scmp.lt.s32.totalorder %s3_s3, %s2_s2",
        "%5 = sbr.rel (%p4_p0) target bundleno = 2 (0x2), region = 1",
        *DELAY,
    ]
    timing = run(LENGTHS, "%s2_s2 = sld [smem:[%s1_s1 + $0x1]]", *loop, operands={0: [99, trips]})
    assert timing.cycles == 2 + trips * len(loop)


@pytest.mark.parametrize(("length", "moved"), [(0, 0), (3, 96)])
def test_a_dma_has_the_guard_and_the_size_that_are_computed(length, moved):
    timing = run(
        LENGTHS,
        "%s2_s2 = sld [smem:[%s1_s1]]",
        "%p4_p0 = scmp.gt.s32.totalorder %s2_s2, 0",
        start("%s2_s2", guard="(%p4_p0),"),
        wait("%s2_s2"),
        operands={0: [length, 0]},
    )
    assert timing.hbm_bytes == moved


def test_what_is_not_understood_is_an_error_and_not_a_low_count():
    with pytest.raises(FormatError, match="integers are unknown"):
        run(LENGTHS, operands={})
    with pytest.raises(FormatError, match=r"snew\.s32 is not known"):
        run("%s3_s3 = snew.s32 1, 2")
    with pytest.raises(FormatError, match="not numbered in order"):
        Schedule.parse(dump(["", "", ""]).replace("0x1 ", "lost"))


def test_a_program_gives_its_instructions_in_order_with_their_memories():
    module = Module(
        "ENTRY %main (x: bf16[8,128]) -> f32[4] {\n"
        "  %x = bf16[8,128]{1,0:T(8,128)} parameter(0)\n"
        '  ROOT %y = f32[4]{0:S(1)} fusion(%x), metadata={op_name="jit(f)/attention/mul"}\n'
        "}\n"
    )
    x, y = module.computations[module.entry]
    assert [(a.size, a.in_hbm) for a in (*x.arrays, *y.arrays)] == [(2048, True), (16, False)]
    assert (y.operands, y.scopes) == (["x"], ["jit(f)", "attention", "mul"])
