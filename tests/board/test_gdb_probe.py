"""A release with no agent behind a probe: on QEMU's GDB server, which has no cycle counter, and on our own."""

import contextlib
import json
import runpy
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from folders import SOURCES
from probe_stand_in import ProbeStandIn

import harness
from harness import Fault, HarnessError, Input, Output
from harness.cli.main import main
from harness.cli.selftest import contract as selftest
from harness.firmware.boards import TARGETS
from harness.gdb import server
from harness.gdb.client import Client
from harness.gdb.packets import Channel

SOURCE = SOURCES / "release.c"
MACHINES = {"cortex-m4": "mps2-an386", "cortex-m3": "mps2-an385", "cortex-m0": "microbit"}
SCRIPT = """
MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 64K  RAM (rwx) : ORIGIN = 0x20000000, LENGTH = 16K }
__stack_top = ORIGIN(RAM) + LENGTH(RAM);
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    script = tmp_path_factory.mktemp("release") / "link.ld"
    script.write_text(SCRIPT + (TARGETS / "common" / "sections.ld").read_text())
    return lambda core="cortex-m4", *flags: harness.build(SOURCE, core, linker_script=script, flags=flags)


def line_of(text):
    return next(number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def qemu_command(machine, elf, port):
    quiet = ["-display", "none", "-monitor", "none", "-serial", "null", "-nic", "none"]
    return ["qemu-system-arm", "-M", machine, *quiet, "-kernel", str(elf), "-gdb", f"tcp:127.0.0.1:{port}"]


def qemu_bench(folder, board, machine):
    port = free_port()
    server = json.dumps(qemu_command(machine, "{elf}", port))
    (folder / "bench.toml").write_text(f'[desk]\nboard = "{board}"\nport = "gdb://127.0.0.1:{port}"\nserver = {server}')
    return folder / "bench.toml", port


@pytest.fixture(scope="module")
def connect(release, require, tmp_path_factory):
    """Open the release behind QEMU's server or our own, which the board then has as `probe`."""

    @contextlib.contextmanager
    def board(server, core="cortex-m4", flags=(), timeout=30, **options):
        elf = release(core, *flags)
        if server == "qemu":
            require("@qemu")
            bench, _ = qemu_bench(tmp_path_factory.mktemp("bench"), core, MACHINES[core])
            with harness.Board(elf, "bench", board=core, bench=bench, timeout=timeout, **options) as mcu:
                yield mcu
        else:
            with ProbeStandIn(elf) as probe, harness.Board(elf, probe.url, timeout=timeout, **options) as mcu:
                mcu.probe = probe
                yield mcu
            assert not probe.violations

    return board


@pytest.fixture(scope="module", params=["own cortex-m4", "qemu cortex-m4", "qemu cortex-m0"])
def shared(request, connect):
    with connect(*request.param.split()) as mcu:
        yield mcu, mcu.mark()


@pytest.fixture
def mcu(shared, request):
    board, start = shared
    board.reset(start)
    board.session.timeout = 0.5 if "hang" in request.node.name else 30  # only a hang waits for all of it
    return board


globals().update({f"{name}_by_contract": test for name, test in vars(selftest).items() if name.startswith("test_")})


@pytest.mark.parametrize(("how", "cause", "text"), [(1, "the core faulted", "how == 1"), (2, "hang", "how == 2")])
def test_crash_and_hang_give_line_and_backtrace(mcu, how, cause, text):
    with pytest.raises(Fault, match=cause) as caught:
        mcu.call("outer", how)
    assert (caught.value.function, caught.value.line) == ("inner", line_of(text))
    assert caught.value.backtrace[1:] == [f"outer at release.c:{line_of('uint32_t outer')}"]


def test_stack_that_overflows_is_named(mcu):
    depth = mcu.call("recurse", 100).stack_bytes
    assert 3200 < depth < 6000
    with pytest.raises(Fault, match="stack overflow"):
        mcu.call("recurse", 100 * 12_000 // depth)


def test_critical_section_passes_and_a_forgotten_one_does_not(mcu):
    model = mcu.model("critical", Input(np.uint8))
    model.run([0])
    with pytest.raises(Fault, match="interrupt mask changed"):
        model.run([1])


def test_write_into_the_loops_own_code_is_seen(mcu):
    with pytest.raises(Fault, match="stray write"):
        mcu.call("scribble", mcu.session.agent.spin + 32 & -4)


def test_flash_is_never_written_and_no_memory_is_an_error(mcu):
    with pytest.raises(HarnessError, match="only RAM"):
        mcu.write(0x100, np.zeros(1, np.uint8))
    with pytest.raises(HarnessError, match="check that there is memory"):
        mcu.read(0x7000_0000, 1, np.uint32)


@pytest.mark.parametrize("server", ["own", "qemu"])
def test_interrupts_run_only_if_asked_for(connect, server):
    with connect(server, "cortex-m3", timeout=0.3) as mcu, pytest.raises(Fault, match="pass interrupts=True"):
        mcu.call("await_tick")
    with connect(server, "cortex-m3", interrupts=True, boot="ready") as mcu:
        assert mcu.call("await_tick").value > 0
        assert mcu.read("gain") == 7
        assert mcu.model("add", Input(np.int16)).run([1] * 500).values.tolist() == [101] * 500


def test_failure_is_explained_from_the_state_at_the_boot_place(connect):
    with connect("own", boot="ready") as mcu, pytest.raises(harness.CheckFailed, match=r"why: .*release.c"):
        harness.assert_agrees(mcu.model("amplify", Input(np.int8, min_value=0)), lambda x: 7.0 * x)


def test_cycles_are_the_emulators(connect, release):
    passes = [0, 1, 1000]
    with connect("own") as mcu, harness.Emulator(release(), boot=False) as emulator:
        measured, modelled = (target.model("wait", Input(np.uint32)).run(passes).cycles for target in (mcu, emulator))
    assert np.abs(measured - modelled).max() <= 1


def test_counter_that_stands_still_refuses_cycles_and_a_slow_one_is_an_error(release):
    with ProbeStandIn(release(), counter_divider=2**40) as probe, harness.Board(release(), probe.url) as mcu:
        assert (mcu.has, mcu.call("negate", 1).cycles) == (set(), None)
    with ProbeStandIn(release(), counter_divider=2) as probe, pytest.raises(HarnessError, match="wrong rate"):
        harness.Board(release(), probe.url)


def test_slow_rows_without_a_counter_are_no_hang(connect):
    with connect("qemu", timeout=0.5) as mcu:
        model = mcu.model("wait", Input(np.uint32))
        model.run([1])
        model.run([2_000_000])
        rows = min(int(3 * mcu.session.timeout / mcu.session.last_seconds) + 2, 400)
        assert len(model.run([2_000_000] * rows).counts) == rows


def test_rows_share_round_trips(connect):
    with connect("own") as mcu:
        model = mcu.model("scale", Input(np.int16, 3), 2, Output(np.int16, 3))
        before = mcu.probe.requests
        model.run(np.ones((2000, 3), np.int16))
        assert mcu.probe.requests - before < 2000 / 10


def test_other_firmware_is_refused_before_it_is_run_and_the_board_is_left_running(release):
    with ProbeStandIn(release("cortex-m4", "-DWITH_HEAP")) as probe:
        with pytest.raises(HarnessError, match=r"is not .*release.elf, from 0x"):
            harness.Board(release(), probe.url)
        assert (probe.cpu.meter.instructions, probe.is_running, probe.violations) == (0, True, [])


def test_flash_that_changes_later_is_refused(connect):
    with connect("own") as mcu:
        mcu.call("add", 1)
        mcu.probe.cpu.memory.write(mcu.image.function("blend").address, b"\0")
        mcu.reset()
        with pytest.raises(HarnessError, match="is not"):
            mcu.call("add", 1)


def test_board_is_left_reset_and_running(connect, release, require):
    with connect("own") as mcu:
        mcu.call("add", 1)
    assert (mcu.probe.is_running, mcu.probe.points, mcu.probe.pc) == (True, [], mcu.image.vectors[1])

    require("@qemu")
    port = free_port()
    with subprocess.Popen(qemu_command("mps2-an386", release(), port), stderr=subprocess.DEVNULL) as qemu:
        try:
            with harness.Board(release(), until_listening(port), timeout=30) as mcu:
                mcu.call("add", 1)
            time.sleep(0.3)
            with socket.create_connection(("127.0.0.1", port)) as connection:
                client = Client(Channel(connection))
                client.connect()
                total, laps = (client.read_word(mcu.image.address_of(name)) for name in ("total", "laps"))
        finally:
            qemu.kill()
    assert (total, laps > 0) == (100, True)


def until_listening(port):
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.05)
    return f"gdb://127.0.0.1:{port}"


def test_resets_are_named(connect):
    with connect("qemu") as mcu:
        with pytest.raises(Fault, match=r"reset during the call.*watchdog"):
            mcu.call("outer", 3)
        assert mcu.call("add", 1).value == 101
    with connect("own") as mcu:
        mcu.probe.reset()
        with pytest.raises(HarnessError, match=r"reset while its core was halted.*watchdog"):
            mcu.call("add", 1)
        assert mcu.call("add", 1).value == 101


def test_lost_connection_is_named_and_made_again(connect):
    with connect("own") as mcu:
        mcu.probe.connection.shutdown(socket.SHUT_RDWR)
        with pytest.raises(HarnessError, match="lost the connection") as caught:
            mcu.call("add", 1)
        assert not isinstance(caught.value, Fault)
        assert mcu.call("add", 1).value == 101


def test_locked_chip_and_server_that_cannot_reset(release):
    with ProbeStandIn(release(), reset_command="reset") as probe:  # as J-Link's
        harness.Board(release(), probe.url).close()
        probe.reset_command = None
        with pytest.raises(HarnessError, match="did not reset the chip"):
            harness.Board(release(), probe.url)
        probe.is_locked = True
        with pytest.raises(HarnessError, match="locked against debuggers"):
            harness.Board(release(), probe.url)


def test_server_that_gives_no_single_register(connect, monkeypatch):
    answer = server._Server._answer
    monkeypatch.setattr(server._Server, "_answer", lambda self, text: "" if text[0] == "p" else answer(self, text))
    with connect("own") as mcu, pytest.raises(Fault, match="in inner"):
        mcu.call("outer", 1)


def test_place_that_is_never_reached(connect, monkeypatch):
    monkeypatch.setattr("harness.board.probe_boot._START_SECONDS", 0.2)
    with pytest.raises(Fault, match="negate was not reached"), connect("own", boot="negate", timeout=0.2):
        pass


def test_heap_leaves_no_ram_provably_free(connect):
    with pytest.raises(HarnessError, match="has a heap"), connect("own", flags=["-DWITH_HEAP"]):
        pass
    with connect("own", flags=["-DWITH_HEAP"], paint_bytes=1024, free_ram=(0x2000_1000, 4096)) as mcu:
        before = mcu.probe.cpu.memory.read(0x2000_2000, 0x1B00)
        harness.assert_agrees(mcu.model("negate", Input(np.int8)), lambda x: -1.0 * x, inputs=[1, 2])
        assert mcu.probe.cpu.memory.read(0x2000_2000, 0x1B00) == before
        with pytest.raises(HarnessError, match="name more RAM in free_ram="):
            mcu.call("poke", Output(np.uint8, 4000), 0)


@pytest.mark.parametrize(
    ("free_ram", "message"),
    [
        (4096, "takes"),
        ((0x2000_1000, 100), "too small"),
        ((0x2000_0000, 4096), "overlaps the section .data"),
        ((0x8000, 4096), "lies with the flash"),
        ((0x4000_0000, 4096), "the peripherals"),
        ((0x2000_3000, 4096), "overlaps the stack"),
        ((0x2100_0000, 4096), "has no RAM at 0x21000000"),
    ],
)
def test_ram_that_is_not_free_is_refused(connect, free_ram, message):
    with pytest.raises(HarnessError, match=message), connect("own", free_ram=free_ram):
        pass


@pytest.mark.parametrize("url", ["gdb://", "gdb://127.0.0.1", "gdb://:1", "gdb://127.0.0.1:x", "gdb://127.0.0.1:1/a"])
def test_address_has_no_defaults(release, url, monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *_: pytest.fail("it connected"))
    with pytest.raises(HarnessError, match="expected gdb://HOST:PORT"):
        harness.Board(release(), url)


def test_absent_server_and_bad_benches(release, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"gdb://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(HarnessError, match="no GDB server answers"):
            harness.Board(release(), url)
        with pytest.raises(HarnessError, match="has no serial line"):
            harness.Console(url)
        failing = json.dumps([sys.executable, "-c", "raise SystemExit('no probe found')"])
        for lines, message in [(f"server = {failing}", "printed:\nno probe found"), ('flash = ["x"]', "never flashed")]:
            (tmp_path / "bench.toml").write_text(f'[desk]\nboard = "cortex-m4"\nport = "{url}"\n{lines}')
            with pytest.raises(HarnessError, match=message):
                harness.Board(release(), "bench", board="cortex-m4", bench=tmp_path / "bench.toml")


def test_selftest_of_a_release_starts_and_stops_the_server(release, require, tmp_path, monkeypatch, capfd):
    require("@qemu")
    _, port = qemu_bench(tmp_path, "cortex-m4", "mps2-an386")
    monkeypatch.chdir(tmp_path)
    assert main(["selftest", "cortex-m4@bench", "--firmware", str(release()), "--boot", "ready"]) == 0
    assert "4 passed" in capfd.readouterr().out
    socket.create_server(("127.0.0.1", port)).close()


def test_loop_was_built_from_the_present_sources():
    digest = runpy.run_path(str(TARGETS / "probe" / "build.py"))["sources_digest"]()
    assert json.loads((TARGETS / "probe" / "loops.json").read_text())["sources"] == digest, "run targets/probe/build.py"
