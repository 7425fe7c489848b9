"""Stepping through a failure in the emulator, with the real GDB and with our own client."""

import contextlib
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import Input, Output
from harness.emulator import replay
from harness.gdb.client import Client
from harness.gdb.packets import Channel, Disconnected, PointKind, Refused, StopPoint
from harness.gdb.server import RecordingEnd, Signal, listen, serve

SOURCE = SOURCES / "stepping.c"


@pytest.fixture(scope="session")
def gdb():
    if not shutil.which("gdb-multiarch"):
        pytest.skip("needs Debian's gdb-multiarch")
    return "gdb-multiarch"


@pytest.fixture
def held(monkeypatch):
    """Hold the last run that a function makes on a new emulator."""

    @contextlib.contextmanager
    def hold(action, core="cortex-m4", flags=("-O0",), **options):
        runs = []
        with harness.Emulator(harness.build(SOURCE, core, flags=flags), **options) as mcu:
            with monkeypatch.context() as patch, contextlib.suppress(harness.Fault):
                patch.setattr(replay, "recorder", runs.append)
                action(mcu)
            with replay.replaying(runs[-1], len(runs[-1].rows) - 1) as debuggee:
                debuggee.elf = mcu.image.path
                yield debuggee

    return hold


@contextlib.contextmanager
def served(debuggee):
    with listen(0) as listener:
        listener.settimeout(60)
        thread = threading.Thread(target=lambda: serve(listener.accept()[0], debuggee), daemon=True)
        thread.start()
        yield listener.getsockname()
        thread.join(60)


def batch(command, *lines):
    return [*command, "-nx", "-batch", *(word for line in lines for word in ("-ex", line))]


def debug(gdb, debuggee, *lines):
    with served(debuggee) as (host, port):
        command = batch([gdb, debuggee.elf], f"target remote {host}:{port}", *lines)
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120).stdout


def assert_in_order(text, *parts):
    assert re.search(".*".join(parts), text, re.DOTALL), text


def never():
    return False


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "rv32imac"])
def test_breakpoints_steps_locals_and_backtraces(gdb, held, core):
    with held(lambda mcu: mcu.call("score", [1, 110, 3]), core) as debuggee:
        text = debug(
            gdb,
            debuggee,
            *("break product if a == 110", "continue", "backtrace", "next", "print narrow", "finish"),
            *("next", "info locals", "print *x@3", "delete", "finish", "continue"),
        )
    assert_in_order(
        text,
        r"#0 +product \(a=110, b=300\)",
        r"#1 .* in score ",
        r"\$1 = -32536",
        r"Value returned is \$2 = -32536",
        r"i = 1\nsum = -32236",
        r"\{1, 110, 3\}",
        r"score has returned after",
        r"Value returned is \$4 = -31336",
        "No more reverse-execution history",
    )


def test_watchpoints_in_both_directions(gdb, held):
    with held(lambda mcu: mcu.call("score", [1, 2, 3])) as debuggee:
        text = debug(
            gdb,
            debuggee,
            *("watch peak", "continue", "continue", "reverse-continue", "print i", "delete"),
            *("rwatch -location x[2]", "continue", "print i", "delete"),
            *("break product", "reverse-continue", "delete", "reverse-finish", "reverse-next", "reverse-continue"),
            "print peak",
        )
    assert_in_order(
        text,
        "Old value = 0\nNew value = 300",
        "Old value = 300\nNew value = 900",
        "Old value = 900\nNew value = 300",
        r"\$1 = 1\n",
        "Value = 3\n",
        r"\$2 = 2\n",
        r"product \(a=2, b=300\)",
        r"sum \+= product",
        "No more reverse-execution history",
        r"\$3 = 0\n",
    )


def test_float_registers_cycles_and_changes(gdb, held):
    calls = []
    with held(lambda mcu: calls.append(mcu.call("halve", 3.0)), flags=()) as debuggee:
        text = debug(
            gdb,
            debuggee,
            *("monitor cycles", "print $s0", "stepi", "set $s0 = 9", "print collatz(6)", "continue", "print $s0"),
            *("reverse-stepi", "print $s0", "reverse-continue", "continue", "print $s0", "monitor cycles"),
            "monitor reset",
        )
    assert_in_order(
        text,
        "\n0 cycles and 0 instructions",
        r"\$1 = 3\n",
        r"\$2 = 8\n",
        r"\$3 = 4.5\n",
        r"\$4 = 4.5\n",
        r"\$5 = 1.5\n",
        f"{calls[0].cycles} cycles and {calls[0].instructions} instructions since",
        "the only monitor command is",
    )


def test_fault_stops_before_its_instruction(gdb, held):
    with held(lambda mcu: mcu.call("spill", 4, Output(np.uint8, 4))) as debuggee:
        text = debug(gdb, debuggee, "continue", "backtrace", "x/i $pc", "continue", "reverse-finish")
    assert_in_order(text, "buffer overrun", "SIGSEGV", r"#0 .*put \(.*index=4", "#1 .* spill", "strb", "SIGSEGV", "put")


def test_ctrl_c_halts_a_long_run(gdb, held):
    running = threading.Event()
    with held(lambda mcu: mcu.call("spin", 0)) as debuggee, served(debuggee) as (host, port):
        resume = debuggee.resume
        debuggee.resume = lambda *arguments: running.set() or resume(*arguments)
        lines = f"target remote {host}:{port}", "set $r0 = -1", "continue", "print spins > 1000"
        with subprocess.Popen(batch([gdb, debuggee.elf], *lines), stdout=subprocess.PIPE, text=True) as process:
            assert running.wait(60)
            process.send_signal(signal.SIGINT)
            text = process.communicate(timeout=60)[0]
    assert_in_order(text, "SIGINT", "spin", r"\$1 = 1")


@pytest.mark.parametrize("function", ["collatz", "ticking"])
def test_every_step_back_undoes_a_step_and_counts_are_those_of_a_plain_run(held, function):
    """The optimised loop has an IT block, in which Unicorn cannot stop by itself. SysTick interrupts the second."""
    calls = []
    with held(lambda mcu: calls.append(mcu.call(function, 6)), flags=["-DWITH_TICKS"], boot=False) as debuggee:

        def state():
            return [debuggee.read_register(register) for register in debuggee.registers], debuggee.monitor("cycles")

        states = [state()]
        while debuggee.resume(True, False, never).recording_end is None:
            states.append(state())
        assert any(step.it_state for block in debuggee.cpu.code.blocks.values() for step in block.steps or ())
        assert len(states) == calls[0].instructions + 1
        assert states[-1][1].startswith(f"{calls[0].cycles} cycles")
        while states:
            assert state() == states.pop()
            halt = debuggee.resume(True, True, never)
        assert halt.recording_end is RecordingEnd.BEGIN


def test_stream_is_held_at_its_last_row_with_the_others_behind_it(held):
    with held(lambda mcu: mcu.model("accumulate", Input(np.int8)).stream([5, 6, 7])) as debuggee:
        peak = harness.Emulator(debuggee.elf).image.address_of("peak")
        assert (debuggee.cpu.registers[0], debuggee.read(peak, 1)) == (7, bytes([11]))
        debuggee.insert(StopPoint(PointKind.HARDWARE, debuggee.pc, 2))
        debuggee.resume(False, True, never)
        assert (debuggee.cpu.registers[0], debuggee.read(peak, 1)) == (6, bytes([5]))


def test_model_that_starts_with_an_interrupt_is_held_in_its_handler(gdb, held):
    def stream(mcu):
        mcu.run_for(cycles=1000)
        mcu.model("publish", Input(np.int8, at="sample"), Output(np.int32, at="peak"), interrupt=0).stream([5, 6, 7])

    with held(stream, flags=["-DWITH_TICKS"], boot="rest") as debuggee:
        text = debug(gdb, debuggee, "print peak", "watch peak", "continue", "reverse-continue", "reverse-continue")
    assert_in_order(text, r"tick \(\)", r"\$1 = 13", "New value = 21", "New value = 13", "New value = 6")


def test_run_with_a_python_stub_refuses_to_go_backwards(held):
    with held(lambda mcu: mcu.call("score", [1, 2, 3]), stubs={"product": lambda a, b: 1}) as debuggee:
        assert "has returned" in debuggee.resume(False, False, never).text
        assert "cannot go backwards" in debuggee.resume(True, True, never).text
        assert debuggee.cpu.registers[0] == 3


def test_hang_is_reported(held):
    with held(lambda mcu: mcu.call("spin", 10**9), max_cycles=1000) as debuggee:
        halt = debuggee.resume(False, False, never)
    assert (halt.signal, halt.text[:5]) == (Signal.FAULT, "hang:")


def test_emulator_is_as_it_was_after_a_replay(monkeypatch):
    runs = []
    monkeypatch.setattr(replay, "recorder", runs.append)
    mcu = harness.Emulator(harness.build(SOURCE, "cortex-m4"))
    first = mcu.call("accumulate", 5)
    with replay.replaying(runs[0], 0) as debuggee:
        debuggee.write(mcu.image.address_of("peak"), b"\x63")
        debuggee.resume(True, False, never)
    second = mcu.call("accumulate", 5)
    assert (second.value, second.cycles) == (10, first.cycles)


def test_server_refuses_bad_requests_and_goes_on(held):
    with held(lambda mcu: mcu.call("collatz", 6)) as debuggee, served(debuggee) as address:
        assert address[0] == "127.0.0.1"
        with socket.create_connection(address) as connection:
            channel = Channel(connection)
            for request in (b"m", b"mzz,1", b"m-1,4", b"p99", b"P0=00", b"M0,4:00", b"Z9,0,2", b"z1,0,2", b"qRcmd,f"):
                channel.send(request)
                assert channel.receive(30) == b"E01", request
            client = Client(channel)
            client.connect()
            with pytest.raises(Refused):
                client.write(debuggee.pc, b"\0\0")  # flash
            assert client.register("r0") == 6


def test_channel_escapes_expands_and_asks_again():
    with listen(0) as listener, socket.create_connection(listener.getsockname()) as near, listener.accept()[0] as far:
        channel = Channel(near)
        far.sendall(b"+%Stop:x#00$bad#00$0* }\x03#fa")
        assert channel.receive(30, expands_runs=True) == b"0000#"
        channel.send(b"$")
        far.sendall(b"-")
        assert channel.receive(0.05) is None
        assert far.recv(100) == b"-+$}\x04#81$}\x04#81"
        far.close()
        with pytest.raises(Disconnected):
            channel.receive(30)


TESTS = f"""
import numpy as np, pytest, harness
from harness import Input, Output

@pytest.fixture
def firmware():
    return harness.build({str(SOURCE)!r}, "cortex-m4", flags=["-O0"])

def test_passes(mcu):
    with pytest.raises(harness.Fault):
        mcu.call("spill", 4, Output(np.uint8, 4))

def test_wraps(mcu):
    model = mcu.model("product", Input(np.int16, min_value=0, max_value=500), 300)
    harness.assert_agrees(model, lambda x: 300.0 * x)

def test_dirty(firmware):
    with harness.Emulator(firmware) as mcu:
        harness.assert_agrees(mcu.model("lazy", Input(np.uint8), Output(np.uint8)), lambda x: 1.0 * x, inputs=[3])

def test_batch(mcu):
    mcu.model("spill", Input(np.uint8), Output(np.uint8, 4)).run([0, 9, 1])

def test_no_firmware():
    assert False
"""


def attend(command, folder, *scripts):
    """Run a command, and each line that it prints to attach with, as a user would. Gives all that they print."""
    scripts = list(scripts)
    text = ""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            for line in process.stdout:
                text += line
                if line.startswith("  gdb-multiarch"):
                    socket.create_connection(("127.0.0.1", int(re.findall(r"\d+", line)[-1]))).close()  # not a GDB
                    attach = batch(shlex.split(line), *scripts.pop(0))
                    text += subprocess.run(attach, capture_output=True, text=True, timeout=120).stdout
            process.wait(60)
        finally:
            process.kill()
    return text


def test_pytest_holds_each_failure_and_the_command_a_saved_one(gdb, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    text = attend(
        [sys.executable, "-m", "pytest", "--mcu-gdb", "--tb=no", "-q"],
        tmp_path,
        ["next", "info args"],
        ["print *(char *)$r1 != 0"],
        ["continue"],
    )
    assert_in_order(
        text,
        "entry of product, with the input above",
        "a = 110\n",
        "entry of lazy",
        r"\$1 = 1",
        "entry of spill, the last that the test called, at row 1",
        "index=9",
        "Nothing is held",
        "4 failed, 1 passed",
    )

    saved = tmp_path / "test_it.failures.json"
    entry = next(line for line in saved.read_text().splitlines() if "test_wraps" in line)
    saved.write_text(saved.read_text().replace(entry, f"{entry},\n{entry.replace('[[110]]', '[[222]]')}"))
    command = [
        sys.executable,
        "-c",
        "import sys; from harness.cli.main import main; sys.exit(main())",
        "debug",
        saved.name,
    ]
    assert_in_order(attend(command, tmp_path), "1 +test_wraps", "2 +test_wraps")
    assert_in_order(attend([*command, "2", "-q"], tmp_path, ["next", "info args"]), "a = 222\n", "1 failed")
