"""Ports that vanish, stand-ins that rest or die, and text that arrives slowly."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from relay import Relay

import harness
from harness import Fault, HarnessError, Input
from harness.board import console as console_module

SOURCE = 'int twice(int x) { return 2 * x; }\nvoid hang(void) { for (;;) __asm__ volatile("nop"); }'

pytestmark = pytest.mark.usefixtures("private_locks")


@pytest.fixture(scope="module")
def elf(compile_text, require):
    return compile_text(SOURCE, require("microbit@qemu"))


def test_idle_stand_in_is_paused_and_answers_at_once(elf):
    with harness.Board(elf, "qemu", board="microbit") as board:
        time.sleep(0.6)
        states = []
        for _ in range(20):
            time.sleep(0.023)
            states.append(Path(f"/proc/{board._port._process.pid}/stat").read_text().rpartition(")")[2].split()[0])
        assert states.count("T") > 10
        assert board.call("twice", 2).value == 4


def test_stand_in_that_dies_is_the_cause_and_no_fault(elf):
    with harness.Board(elf, "qemu", board="microbit") as board:
        model = board.model("twice", Input(np.int8))
        os.kill(board._port._process.pid, signal.SIGKILL)
        with pytest.raises(HarnessError, match="stand-in microbit@qemu has ended by the signal SIGKILL") as caught:
            harness.assert_agrees(model, lambda x: 2.0 * x)
        assert not isinstance(caught.value, Fault)
        assert board.call("twice", 2).value == 4


def test_port_that_vanishes_at_each_reset_is_opened_again(elf, tmp_path):
    def unplug():
        relay._host.shutdown(socket.SHUT_RDWR)

    with Relay(elf) as relay:
        reset = json.dumps([sys.executable, "-c", ""])
        (tmp_path / "bench.toml").write_text(f'[one]\nboard = "microbit"\nport = "{relay.url}"\nreset = {reset}')
        with harness.Board(elf, "bench", board="microbit", bench=tmp_path / "bench.toml", timeout=1) as board:
            with pytest.raises(Fault, match="hang"):
                board.call("hang")
            relay.reset_board()  # as the command would
            unplug()
            assert board.call("twice", 4).value == 8
            board.reset()  # this one the agent makes itself
            unplug()
            assert board.call("twice", 5).value == 10


def test_bench_of_stand_ins_is_locked_and_runs_its_commands(elf, tmp_path):
    log = [sys.executable, "-c", "import sys; print(sys.argv[1], file=open('log', 'a'))"]
    table = f'board = "microbit"\nport = "qemu"\nflash = {json.dumps([*log, "{elf}"])}\n'
    (tmp_path / "bench.toml").write_text(f"[a]\n{table}reset = {json.dumps([*log, 'reset'])}\n[b]\n{table}")
    options = {"board": "microbit", "bench": tmp_path / "bench.toml", "wait": 0, "timeout": 1}
    with harness.Board(elf, "bench", **options) as a, harness.Board(elf, "bench", **options) as b:
        with pytest.raises(HarnessError, match="a, b is busy"):
            harness.Board(elf, "bench", **options)
        with pytest.raises(Fault, match="hang"):
            a.call("hang")
        assert (a.call("twice", 1).value, b.call("twice", 2).cycles) == (2, None)
    assert (tmp_path / "log").read_text().split("\n") == [str(elf), str(elf), "reset", ""]


@contextlib.contextmanager
def console_of(firmware, **options):
    """`firmware` is given the listening socket, in a thread."""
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
