"""The console of firmware without the agent, and MLPerf Tiny's protocol over it."""

import contextlib
import socket
import threading
import time

import numpy as np
import pytest
from folders import SOURCES

import harness
from harness import CheckFailed, HarnessError, Input
from harness.board import console as console_module

SOURCE = SOURCES / "mlperf_tiny.c"


@pytest.fixture(params=["microbit@virtual", "stm32f4@qemu", "atmega328p@simavr"])
def line(request, require):
    board, _, where = require(request.param).partition("@")
    with harness.Console(where, elf=harness.build(SOURCE, board), board=board) as console:
        yield console


def test_write_and_expect(line):
    line.expect("m-init-done")
    line.write("hello%")
    assert line.expect(r"Unknown command: (\w+)\]")[1] == "hello"
    with pytest.raises(HarnessError, match=r"did not print 'hello': not within 0\.1 s"):
        line.expect("hello", 0.1)
    assert line.output.startswith(r"\x1b[2Jm-init-done" + "\n")


def test_mlperf_tiny(line):
    def reference(x):
        return np.stack([x.sum(1), -0.5 - x[:, 69]], 1)

    model = harness.MLPerfTiny(line, Input(np.uint8, 70), 2)
    assert (model.name, harness.assert_agrees(model, reference, examples=12).inputs_tried) == ("ad01", 12)
    with pytest.raises(CheckFailed):
        harness.assert_agrees(model, lambda x: reference(x) + 1, inputs=np.ones((1, 70)))
    assert model.run([[1] + [0] * 69]).outputs[0].tolist() == [[1, -0.5]]
    with pytest.raises(HarnessError, match="Invoke failed"):
        model.run([[7] * 70])
    with pytest.raises(HarnessError, match="reports none"):
        harness.assert_budget(model, stack_bytes=100)
    for size, outputs, message in [(69, 2, "Input db has"), (200, 2, "exceeds maximum"), (70, 3, "expected 3 numbers")]:
        with pytest.raises(HarnessError, match=message):
            harness.MLPerfTiny(line, Input(np.uint8, size), outputs).run(np.ones((1, size)))


def test_output_is_shown_on_failure_with_and_without_the_agent(pytester):
    pytester.makefile(
        ".c", talk='#include "mcu_agent.h"\nvoid talk(void) { for (char *c = "dry\\n"; *c;) mcu_port_write(*c++); }'
    )
    pytester.makepyfile(f"""
        import harness, pytest
        @pytest.fixture
        def firmware(board, source): return harness.build(source, board)
        @pytest.mark.parametrize("source", [{str(SOURCE)!r}])
        def test_console(console): assert not console.expect("m-ready")
        @pytest.mark.parametrize("source", ["talk.c"])
        def test_agent(mcu): assert mcu.call("talk").value
    """)
    result = pytester.runpytest_subprocess("--mcu-target=microbit@virtual")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*Captured serial output*", "*m-init-done", "*Captured serial output*", "dry"])


@contextlib.contextmanager
def console_of(firmware, **options):
    """Open a console to a Python function, which gets the listening socket in a thread."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=firmware, args=[listener], daemon=True)
        thread.start()
        with harness.Console(f"socket://127.0.0.1:{listener.getsockname()[1]}", **options) as console:
            yield console
        thread.join()


def test_expect_waits_for_the_end_of_a_number_and_takes_bytes():
    def firmware(listener):
        with listener.accept()[0] as line:
            line.recv(1)
            for byte in b"cycles 123456\r\nloss 1.25e-3 \xff\x00\x81> 77":
                line.sendall(bytes([byte]))
                time.sleep(0.002)
            line.recv(1)

    with console_of(firmware, board="microbit") as console:
        console.write("?")
        assert console.expect(r"cycles (\d+)")[1] == "123456"
        assert console.expect(r"loss (\d+(\.\d+)?(e-?\d+)?)")[1] == "1.25e-3"
        assert console.expect(b"\xff(..)> ")[1] == b"\x00\x81"
        assert console.expect(r"\d+")[0] == "77"


def test_first_write_waits_out_a_bootloader_and_the_port_may_vanish(monkeypatch):
    monkeypatch.setattr(console_module, "_BOOTLOADER_SECONDS", 0.8)

    def firmware(listener):
        with listener.accept()[0] as line:
            line.settimeout(0.2)
            with contextlib.suppress(TimeoutError):
                line.recv(100)  # the bootloader
            line.settimeout(5)
            line.sendall(line.recv(100).upper())
        with listener.accept()[0] as line:
            time.sleep(0.2)  # opening a port discards what has arrived
            line.sendall(b"restarted\n")
            line.recv(1)

    with console_of(firmware, board="atmega328p") as console:
        console.write("reboot\n")
        console.expect("REBOOT")
        console.expect("restarted")
