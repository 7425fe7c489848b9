"""The gate on the cycles of `run_to` and `run_for`, in firmware that sleeps between interrupts."""

import json

import pytest

pytestmark = pytest.mark.quick

NODE = """%(comment)s
#define APART __attribute__((noinline))
#define REGISTER(address) (*(volatile uint32_t *)(address))
const volatile uint32_t before = %(before)d, after = %(after)d, naps = %(naps)d, sleeps = %(sleeps)d;
volatile uint32_t samples, ticks;
APART static void work(uint32_t turns) { for (volatile uint32_t n = 0; n < turns; n++) {} }
APART void rest(void) { if (sleeps) __asm__ volatile("wfi"); }
APART void begin(void) { __asm__ volatile(""); }
APART void publish(void) { __asm__ volatile(""); }
void tick(void) { ticks++; }
void convert(void) { samples++; }
static void start(void) {
    samples = ticks = 0;
    REGISTER(0xE000E014) = 50000 - 1;
    REGISTER(0xE000E010) = 7;
    REGISTER(0xE000E100) = 1;
    for (;;) {
        rest();
        begin();
        for (uint32_t n = 0; n < naps; n++) rest();
        work(before);
        publish(); /* the line */
        work(after);
    }
}
__attribute__((section(".vectors"), used)) static void *const vectors[17] = {
    (void *)0x20001000, start, [15] = tick, convert};
"""
DEFAULTS = {"comment": "", "before": 100, "after": 100, "naps": 0, "sleeps": 1}


@pytest.fixture
def node(releases):
    return lambda test, **changes: releases(test, NODE, DEFAULTS, {"boot": "rest"}, **changes)


def worse(project):
    return {f"{finding.key.check} of {finding.key.model}" for finding in project.findings}


def one_sample(mcu):
    mcu.run_for(1000)
    mcu.interrupt("convert")
    mcu.run_to("publish")


def test_a_slower_way_from_an_interrupt_to_a_place_fails(node):
    project = node(one_sample)
    assert project.gate(before=50), project.text
    assert not project.gate(before=110)
    assert worse(project) == {"run_to of publish", "latency of publish"}
    assert project.gate("cycles=20%", before=110)


def test_latency_counts_sleep(node):
    project = node(one_sample)
    assert not project.gate(naps=1, before=50)
    assert worse(project) == {"latency of publish"}


def test_latency_starts_at_the_last_interrupt(node):
    def test(mcu):
        mcu.interrupt("convert")
        mcu.run_for(1_010_000)
        mcu.interrupt("convert")
        mcu.run_to("begin")
        mcu.run_to("publish")

    project = node(test)
    assert not project.gate(before=110)
    assert worse(project) == {"run_to of publish", "latency of publish", "run_for of firmware"}


@pytest.mark.parametrize("is_raised", [False, True])
def test_faster_firmware_may_sleep_longer(node, is_raised):
    def test(mcu):
        if is_raised:
            one_sample(mcu)
        for place in ["begin", "publish"] * 3:
            mcu.run_to(place)

    project = node(test, before=1000)
    assert project.gate(before=100), project.text
    assert not project.gate(before=1100)
    assert "run_to of publish" in worse(project)


def test_a_reset_forgets_the_interrupt(node):
    def test(mcu):
        mcu.interrupt("convert")
        mcu.reset()
        mcu.run_to("publish")

    project = node(test)
    assert not project.gate(before=2000)
    assert worse(project) == {"run_to of publish"}


def test_more_work_in_the_same_time_fails(node):
    project = node(lambda mcu: mcu.run_for(225_000))
    assert project.gate(after=50), project.text
    assert not project.gate(after=110)
    assert worse(project) == {"run_for of firmware"}
    project.test = lambda mcu: mcu.run_for(125_000)
    assert not project.gate(after=110)
    assert "it ran on other data" in project.text


def test_where_a_block_ends_does_not_count_as_work(node):
    project = node(lambda mcu: [mcu.run_for(cycles=9) for _ in range(40)], sleeps=0)
    (entry,) = json.loads(project.path.read_text())["entries"]
    assert entry["histogram"] == [[9, 40]]


def test_a_line_may_move(node):
    line = 2 + NODE[: NODE.index("/* the line */")].count("\n")
    project = node(lambda mcu: mcu.run_to(f"main.c:{line}"))
    project.test = lambda mcu: mcu.run_to(place=f"main.c:{line + 2}")
    assert project.gate(comment="\n\n", before=50), project.text
    assert not project.gate(comment="\n\n", before=110)
    assert worse(project) == {"run_to of main.c"}
