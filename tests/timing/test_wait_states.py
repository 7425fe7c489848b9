"""Flash with wait states. Each figure is the cycles added to those at zero wait states."""

import shutil

import numpy as np
import pytest
from snippets import translate_all

import harness
from harness import HarnessError, Input
from harness.firmware.boards import TARGETS, core_at

PLAIN = "wait_states = 3"
# The accelerator of an STM32F4.
ART = "wait_states = 5\nline_bytes = 16\nprefetch = true\ncache_lines = 64\ndata_cache_lines = 8"


@pytest.fixture
def board(tmp_path):
    """A function that writes a board's folder with a given [flash] table, and returns its path."""

    def folder(flash="wait_states = 0", core="cortex-m4", more=""):
        path = tmp_path / f"board{len(list(tmp_path.iterdir()))}"
        shutil.copytree(TARGETS / "mps2-an386", path)
        (path / "board.toml").write_text(f'core = "{core}"\nclock_hz = 168_000_000\n{more}\n[flash]\n{flash}')
        return str(path)

    return folder


@pytest.fixture
def added(assemble, board):
    """A function that returns the cycles which a [flash] table adds to some code."""

    def cycles(code, flash, *arguments, core="cortex-m4", **options):
        both = (assemble(code, where, **options) for where in (board(flash, core), core))
        slow, fast = (mcu.call("f", *arguments).cycles for mcu in both)
        return slow - fast

    return cycles


def test_m0_waits_for_every_word(added):
    assert added(".rept 19; adds r0, #1; .endr; bx lr", PLAIN, core="cortex-m0") == 10 * 3


def test_prefetch_hides_one_wait_state_from_m0(added):
    assert added(".rept 19; adds r0, #1; .endr; bx lr", "wait_states = 1\nprefetch = true", core="cortex-m0") == 1


def test_a_jump_abandons_a_prefetch(added):
    """The jump's target takes the wait states, as the first word does, and nothing for the read that was under way."""
    flash = "wait_states = 4\nline_bytes = 16\nprefetch = true"
    assert added("b 1f; .balign 64; 1: bx lr", flash, core="cortex-m0") == 2 * 4


def test_m4_waits_for_every_wide_instruction(added):
    assert added(".rept 20; add.w r0, r0, #1; .endr; bx lr", PLAIN) == 21 * 3


def test_a_load_that_two_blocks_share_waits_once(added):
    """The block that enters the loop does not know the pointer at its start, and the loop's own block does."""
    loop = "movs r2, #10; lsls r0, r0, #24; 1: ldrb r1, [r0]; subs r2, #1; bne 1b; bx lr"
    to_flash, to_ram = (
        added(loop, PLAIN, np.uint32(top), core="cortex-m0", ram=(0x2000_0000, 1024)) for top in (8, 32)
    )
    assert to_flash - to_ram == 10 * 3


def test_the_queue_fills_during_slow_instructions(added):
    assert added(".rept 20; ldrd r0, r1, [sp, #-8]; .endr; bx lr", "wait_states = 2") == 2


def test_a_cached_loop_waits_only_the_first_time_round(added):
    loop = "1:; .rept {}; add.w r1, r1, #1; .endr; subs r0, #1; bne 1b; bx lr"
    fits, too_long = loop.format(200), loop.format(300)
    assert added(fits, ART, 1) == added(fits, ART, 50) > 100
    # A line of four instructions takes six cycles, and the cache has always just dropped the one needed next.
    assert added(too_long, ART, 11) - added(too_long, ART, 10) == pytest.approx(75 * 2, abs=10)


@pytest.mark.parametrize("load", ["ldr r3, [r0, r1]", "eor r2, r1, #0; ldr r3, [r0, r2]", "it pl; ldrpl r3, [r0, r1]"])
@pytest.mark.parametrize(("cache", "misses"), [(0, 64), (8, 16)])
def test_data_in_flash_waits_and_data_in_ram_does_not(assemble, board, load, cache, misses):
    code = f"movs r1, #252; 1: {load}; subs r1, #4; bpl 1b; bx lr; .space 256"
    mcu = assemble(code, board(f"wait_states = 5\nline_bytes = 16\ncache_lines = 8\ndata_cache_lines = {cache}"))
    fast = assemble(code)
    flash = 0x0800_0000
    ram = np.zeros(256, np.uint8)
    waits = [mcu.call("f", table).cycles - fast.call("f", table).cycles for table in (flash, ram)]
    assert waits[0] - waits[1] == misses * 5


SETS = "wait_states = 4\nline_bytes = 16\nrefill_cycles = 3\ncache_lines = 64\n"
MISS = 4 + 3


def in_both_engines(mcu, *arguments):
    cycles = mcu.call("f", *arguments).cycles
    translate_all(mcu)
    assert mcu.call("f", *arguments).cycles == cycles
    return cycles


@pytest.mark.parametrize(
    ("cache", "stride", "misses"),  # in each lap, which reads two lines that are `stride` apart
    [
        ("cache_ways = 1\ndata_cache_lines = 8", 128, 2),
        ("cache_ways = 1\ndata_cache_lines = 8", 144, 0),
        ("cache_ways = 1\ndata_cache_lines = 8\ndata_cache_ways = 2", 128, 0),
        ("cache_ways = 1\nshared_cache = true", 1024 - 64, 2),  # the second line and the loop drive each other out
        ("cache_ways = 2\nshared_cache = true", 1024 - 64, 0),
    ],
)
def test_lines_of_one_set_drive_each_other_out(assemble, board, cache, stride, misses):
    code = f"1: ldr r3, [r0, #64]; ldr.w r3, [r0, #64 + {stride}]; subs r1, #1; bne 1b; bx lr; .space 1100"
    slow = assemble(code, board(SETS + cache))
    fast = assemble(code)
    start = slow.image.address_of("f")
    waits = [in_both_engines(slow, start, laps) - fast.call("f", start, laps).cycles for laps in (10, 30)]
    assert waits[1] - waits[0] == 20 * misses * MISS


@pytest.mark.parametrize(
    "flash",
    [
        ART,
        "wait_states = 3\nline_bytes = 8\ndata_cache_lines = 32",
        "wait_states = 3\nline_bytes = 8\ndata_cache_lines = 33",  # too many ways to unroll
        SETS + "cache_ways = 1\ndata_cache_lines = 8\ndata_cache_ways = 4\nburst_saving = 2",
        "wait_states = 4\nline_bytes = 16\ncache_lines = 16\ncache_ways = 2\nshared_cache = true\nburst_saving = 2",
    ],
)
def test_scattered_loads_wait_equally_in_both_engines(assemble, board, flash):
    """The loads are words at random offsets, so some hit, some miss, and some lie in two lines."""
    code = "1: ldrh r3, [r1], #2; ldr r3, [r0, r3]; subs r2, #1; bne 1b; bx lr; .space 400"
    offsets = np.random.default_rng(0).integers(0, 350, 500, np.uint16)
    slow = assemble(code, board(flash))
    start = slow.image.address_of("f")
    assert in_both_engines(slow, start, offsets, 500) > assemble(code).call("f", start, offsets, 500).cycles


def test_a_serial_flash_is_quicker_for_the_next_line(added):
    code = ".balign 16; .rept 31; adds r0, #1; .endr; bx lr"
    assert added(code, SETS + "cache_ways = 2") - added(code, SETS + "cache_ways = 2\nburst_saving = 5") == 3 * 5


def test_code_in_ram_does_not_wait(compile_text, board):
    source = """
    void in_flash(void) {}
    __attribute__((section(".data.code"))) int spin(volatile int n) { while (n) n--; return n; }"""
    image = compile_text(source, flags=["-Wl,-u,spin"])
    slow, fast = (harness.Emulator(image, core=core).call("spin", 9).cycles for core in (board(PLAIN), "cortex-m4"))
    assert slow == fast


TABLE = """
static const int table[256] = {1, 2, 3, [200] = 7};
int sum(unsigned char n) { int s = 0; for (int i = 0; i < n; i += 3) s += table[i * n & 255]; return s; }"""


def test_cycles_depend_neither_on_the_batch_nor_on_earlier_calls(compile_text, board):
    image = compile_text(TABLE)
    where = board(ART)
    mcu = harness.Emulator(image, core=where)
    model = mcu.model("sum", Input(np.uint8))
    inputs = np.array([0, 200, 200, 7, 255, 1], np.uint8)
    alone = [harness.Emulator(image, core=where).call("sum", int(n)).cycles for n in inputs]
    assert model.run(inputs).cycles.tolist() == model.run(inputs[::-1]).cycles.tolist()[::-1] == alone
    assert mcu.call("sum", 200).cycles == alone[1]
    assert mcu.cycle_source == "modelled for cortex-m4 at 5 wait states with prefetch and a cold cache"


def test_virtual_board_waits_too(compile_text, board):
    slow = board(PLAIN)
    fast = board()
    image = compile_text(TABLE, slow)
    with harness.Board(image, "virtual", board=slow) as virtual:
        call = virtual.call("sum", 200)
    assert "3 wait states" in call.cycle_source
    assert call.cycles == pytest.approx(harness.Emulator(image, core=slow).call("sum", 200).cycles, rel=0.02)
    assert call.cycles > 1.5 * harness.Emulator(image, core=fast).call("sum", 200).cycles


def test_multiplier(assemble, board):
    where = board(core="cortex-m0plus", more="multiply_cycles = 32")
    assert assemble("muls r0, r0; bx lr", where).call("f").cycles == 34


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flash": "prefetch = true"}, "lacks the key 'wait_states'"),
        ({"flash": "wait_states = -1"}, "wait_states must be a positive number"),
        ({"flash": "wait_states = true"}, "wait_states must be a positive number"),
        ({"flash": "wait_states = 1\nprefetch = 1"}, "true or false"),
        ({"flash": "wait_states = 1\nline_bytes = 12"}, "power of two"),
        ({"flash": "wait_states = 1\ncache_lines = 1_000_000"}, "at most 4096"),
        ({"flash": "wait_states = 1\nshared_cache = true"}, "give its cache_ways too"),
        ({"flash": "wait_states = 1\ncache_lines = 12\ncache_ways = 2"}, "number of sets"),
        ({"flash": "wait_states = 1\ncache_ways = 1\nshared_cache = true\ndata_cache_lines = 2"}, "remove data_cache"),
        ({"flash": "wait_states = 1\ncache_ways = 1\nburst_saving = 2"}, "more than a whole miss"),
        ({"core": "stm32f407"}, "has its own multiplier and flash"),
        ({"core": "stm32f103"}, "runs at up to 72 MHz, not at 168"),
        ({"more": "multiply_cycles = 32"}, "on cortex-m4 is 1, got 32"),
        ({"more": "multiply_cycles = 1", "core": "cortex-m0.small-multiply"}, "contradicts"),
        ({"core": "atmega328p"}, "are for Cortex-M"),
    ],
)
def test_bad_settings(board, options, message):
    with pytest.raises(HarnessError, match=message):
        core_at(board(**options))
