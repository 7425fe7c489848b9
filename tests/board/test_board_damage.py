"""What a board catches beside wrong outputs: stray writes, spoilt registers and altered inputs."""

from dataclasses import replace

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Fault, Input, Output
from harness.calling.rows import pack_rows

SOURCE = SOURCES / "on_a_board.c"
Y = Output(np.uint8, 4)
SPOILT = {"stm32f4@virtual": "r11, sp, s16", "riscv-virt@qemu": "s0, s11", "atmega328p@simavr": "r17, r29"}


@pytest.fixture(scope="module")
def boards(require, gcc):
    opened = {}

    def board(target):
        if target not in opened:
            name, _, where = require(target).partition("@")
            options = {"compiler": gcc, "flags": ["-fno-toplevel-reorder"]} if name == "stm32f4" else {}
            opened[target] = harness.Board(harness.build(SOURCE, name, **options), where, board=name)
        opened[target].reset()
        return opened[target]

    yield board
    for each in opened.values():
        each.close()


@pytest.fixture(params=SPOILT)
def any_board(request, boards):
    return boards(request.param)


@pytest.fixture
def arm(boards):
    return boards("stm32f4@virtual")


def free_address(board):
    """Return an address beyond the workspace: in unused RAM if there is any, and else in the stack's paint."""
    stack, unused = board._frames.free_ram
    start, size = unused if unused.size > 0 else stack
    return start + min(size - 2000, 30_000)


def test_stray_write_is_named_by_its_buffer_and_distance(any_board):
    for at, value, cause in [(4, 0xA5, "overrun"), (-1, 0, "underrun"), (40, 0xC5, "overrun"), (-30, 0x9B, "underrun")]:
        with pytest.raises(Fault, match=rf"{cause}: .* argument y \(4 bytes\), at byte {at}\n"):
            any_board.call("put", Y, at, value)
    assert any_board.call("put", Y, 3, 7).outputs[0].tolist() == [0, 0, 0, 7]


def test_paint_is_never_a_byte_that_the_call_is_given(arm):
    first = arm._frames._paint_turn
    arm.call("put", Y, 0, 0)
    paint = arm.session.run([], 0).run
    arm._frames._paint_turn = first
    arm.reset()
    with pytest.raises(Fault, match="overrun"):
        arm.call("put", Y, 4, paint)


@pytest.mark.parametrize("stream", [False, True])
def test_stray_write_in_one_row_of_a_frame_names_that_row(arm, stream):
    rows = np.zeros(60, np.uint8)
    rows[41] = 7
    model = arm.model("put_when_7", Input(np.uint8), Y, 2000)
    with pytest.raises(Fault, match="at byte 2,000") as caught:
        (model.stream if stream else model.run)(rows)
    assert caught.value.row == 41


def test_stray_write_into_the_agents_queue_results_and_frame(arm):
    model = arm.model("put", Y, Input(np.int32), 0x42)
    model.run([0])
    job = arm._predictions.last_job
    workspace = arm.session.workspace
    (home,) = job.homes.values()
    for address in (
        job.inputs[0].address + 100,
        job.results + 4,
        job.results + 400,
        workspace.request_buffer.address + 500,
    ):
        with pytest.raises(Fault, match=r"stray write|underrun"):
            model.run([0, 0, 0, address - home, 0])


@pytest.mark.parametrize(
    "target", ["stm32f4@virtual", "riscv-virt@qemu"], ids=["in the stack's paint", "in unused RAM"]
)
def test_audit_finds_a_write_beyond_the_workspace(boards, target):
    board = boards(target)
    model = board.model("put", Y, Input(np.int32), 0)
    model.audit([0, 3])
    model.run([0])
    (home,) = board._predictions.last_job.homes.values()
    with pytest.raises(Fault, match="overrun"):
        model.audit([free_address(board) - home])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("target", "variable"),
    [("stm32f4@virtual", None), ("riscv-virt@qemu", None), ("stm32f4@virtual", "arena")],
    ids=["in the stack's paint", "in unused RAM", "in a variable"],
)
def test_any_row_that_writes_beyond_the_workspace_fails_without_an_audit(boards, target, variable, stream):
    board = boards(target)
    model = board.model("put", Y, Input(np.int32), 0x42)
    run = model.stream if stream else model.run
    run([0, 3])
    (home,) = board._predictions.last_job.homes.values()
    address = board.image.address_of(variable) + 39_000 if variable else free_address(board)
    with pytest.raises(Fault, match=r"buffer (over|under)run") as caught:
        run([0, 1, 2, address - home, 3])
    assert caught.value.row == 3


def test_stray_write_that_equals_the_paint_fails_without_an_audit(arm, monkeypatch):
    paints = iter([[0x91], [0x92]])  # of the two frames
    choose = arm._frames._paints
    monkeypatch.setattr(arm._frames, "_paints", lambda job, rows: next(paints, None) or choose(job, rows))
    with pytest.raises(Fault, match=r"overrun: .* at byte 4") as caught:
        arm.model("put", Y, Input(np.int32), 0x92).run([0, 1, 4, 2])
    assert caught.value.row == 2


def test_sound_firmware_passes_though_the_emulator_strays_for_want_of_a_peripheral(boards):
    board = boards("stm32f4@qemu")
    results = board.model("by_peripheral", Input(np.uint8), Y).run([5, 6])
    assert results.outputs[0][:, 0].tolist() == [5, 6]


def test_emulator_soon_gives_up_waiting_for_an_interrupt_but_sits_through_a_long_call(stand_in, compile_text):
    source = """
        #include <stdint.h>
        #define REGISTER(address) (*(volatile uint32_t *)(address))
        static volatile uint32_t fired, polls;
        static void on_timer(void) { REGISTER(0x4000100C) = fired = 1; REGISTER(0x40001000) = 0; }
        __attribute__((aligned(256))) static void (*volatile vectors[32])(void);
        void start(void) { vectors[16 + 9] = on_timer; REGISTER(0xE000ED08) = (uintptr_t)vectors; }
        uint8_t waits(uint8_t x) {
            fired = 0;
            REGISTER(0xE000E100) = 1 << 9;
            REGISTER(0x40001008) = 500;
            REGISTER(0x40001000) = 9;
            while (!fired) polls++;
            return x;
        }
        uint8_t lasts(uint8_t x) {
            volatile uint8_t local[400];
            for (polls = 0; polls < 4000000; polls++) local[399 - (x & 1)] = x;
            return local[399 - (x & 1)];
        }
    """
    with stand_in(compile_text(source, "mps2-an386"), "mps2-an386@qemu", timeout=20) as board:
        start = board.mark()
        board.call("start")
        assert board.model("waits", Input(np.uint8)).run([5]).values.tolist() == [5]
        with pytest.raises(Fault, match="hang") as caught:
            board._twin.emulator.call("waits", 5)
        assert caught.value.cycles < 20_000_000
        board.reset(start)
        assert board.model("lasts", Input(np.uint8)).run([1]).stack_bytes >= 400  # which only the emulator sees


def test_stack_that_is_reserved_but_not_written_counts(arm):
    model = arm.model("sparse_frame", Input(np.uint8))
    assert 400 <= model.run([1]).stack_bytes < 440
    with pytest.raises(harness.CheckFailed, match="stack"):
        harness.assert_budget(model, stack_bytes=100, inputs=[1])
    harness.assert_budget(model, stack_bytes=440, inputs=[1])


def test_audit_finds_a_write_that_lands_in_another_buffer(arm, monkeypatch):
    monkeypatch.setitem(vars(arm._twin), "emulator", None)
    model = arm.model("put_two", Y, Y, Input(np.int32))
    model.run([0])
    first, second = arm._predictions.last_job.homes.values()
    assert model.run([second - first + 1]).outputs[1].tolist() == [[1, 1, 0, 0]]
    with pytest.raises(Fault, match=r"overrun|stray"):
        model.audit([second - first + 1])


def test_audit_finds_a_read_outside_a_buffer(arm):
    model = arm.model("get", Input(np.uint8, 4), Input(np.int32))
    model.audit([[1, 2, 3, 4]], [3])
    with pytest.raises(Fault, match="read outside a buffer"):
        model.audit([[1, 2, 3, 4]], [4])


@pytest.mark.parametrize("has_twin", [True, False], ids=["with the emulator's opinion", "without"])
def test_write_past_an_output_variable_but_not_a_counter_that_follows_one(arm, monkeypatch, has_twin):
    if not has_twin:
        monkeypatch.setitem(vars(arm._twin), "emulator", None)
    arm.write("sum", 0)  # a new state, of which nothing is known yet
    with pytest.raises(Fault, match=r"past the end of (the variable )?scores \(4 bytes\), into settings"):
        arm.model("too_many", Input(np.uint8), Output(np.uint8, 4, at="scores")).run([1])
    arm.write("sum", 0)
    model = arm.model("counted", Input(np.uint8), Output(np.uint8, 4, at="others"))
    assert model.run([5, 6]).outputs[0][:, 0].tolist() == [5, 6]
    model = arm.model("tidy", Input(np.uint8), Output(np.uint8, 4, at="result"), state=None if has_twin else [])
    assert model.run([5, 6]).outputs[0][:, 0].tolist() == [5, 6]


def test_overrun_of_one_variable_into_the_next_fails_a_check(arm):
    with pytest.raises(Fault, match=r"past the end of the variable hidden .*, into threshold, as the emulator sees"):
        harness.assert_agrees(arm.model("one_too_many", Input(np.uint8)), lambda x: x, inputs=[1, 2])


def test_bad_manners_fault_in_a_prediction_but_not_in_a_call(any_board):
    for function, spec, rows, cause in [
        ("spoil", Input(np.uint8), [1], f"callee-saved register changed: {SPOILT[any_board.name]} must"),
        ("mask", Input(np.uint8), [0, 0, 1], "interrupt mask changed"),
        ("rectify", Input(np.int8, 1), [[1], [0], [-1]], "const input altered: the function wrote to argument x"),
    ]:
        with pytest.raises(Fault, match=cause) as caught:
            any_board.model(function, spec).run(rows)
        assert caught.value.row == len(rows) - 1
        any_board.call(function, rows[-1])
        any_board.reset()


def run_changed(board, model, rows, **changes):
    """Run rows by a changed plan, and return the first byte of each result and the deepest stack."""
    plan = replace(model.rehearsal.bound.plan, **changes)
    results = board.run_rows(
        plan, pack_rows(model.rehearsal.bound, model.batches(rows)), model.rehearsal.setup, stream=False
    )
    return results.view(np.uint8).reshape(len(rows), -1)[:, 24].tolist(), results["stack"].max()


def test_plan_may_skew_a_buffer_and_dirty_the_stack(any_board):
    model = any_board.model("address_of", Input(np.uint8, 4))
    (argument,) = model.rehearsal.bound.plan.arguments
    for skew in (0, 1, 6):
        skewed = replace(argument, form=argument.form._replace(skew=skew))
        assert run_changed(any_board, model, [[0] * 4], arguments=(skewed,))[0] == [skew]
    found, depth = run_changed(any_board, any_board.model("unset", Input(np.uint8)), [1] * 4, dead_stack=b"\x71" * 256)
    assert found == [0x71] * 4
    assert 16 < depth < 64
