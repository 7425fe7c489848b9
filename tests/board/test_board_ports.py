"""The life of a port: stand-ins that rest or die, and ports that vanish."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from relay import Relay

import harness
from harness import Fault, HarnessError, Input
from harness.board import forking

SOURCE = 'int twice(int x) { return 2 * x; }\nvoid hang(void) { for (;;) __asm__ volatile("nop"); }'


@pytest.fixture(scope="module")
def elf(compile_text, require):
    return compile_text(SOURCE, require("microbit@qemu"))


def test_idle_stand_in_is_paused_and_answers_at_once(elf):
    with harness.Board(elf, "qemu", board="microbit") as board:
        time.sleep(0.6)
        states = []
        for _ in range(20):
            time.sleep(0.023)
            states.append(
                Path(f"/proc/{board.session.port.process.pid}/stat").read_text().rpartition(")")[2].split()[0]
            )
        assert states.count("T") > 10
        assert board.call("twice", 2).value == 4


def test_time_in_which_a_stand_in_gets_no_processor_is_no_hang(elf, monkeypatch):
    with harness.Board(elf, "virtual", board="microbit") as board:
        port = board.session.port
        assert port.starved_seconds() > 0
        board.session.timeout = 0.1
        monkeypatch.setattr(port, "starved_seconds", time.monotonic)
        port.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.6, port.process.send_signal, [signal.SIGCONT]).start()
        assert board.call("twice", 2).value == 4


@pytest.mark.parametrize("where", ["qemu", "virtual"])
def test_stand_in_that_dies_is_the_cause_and_no_fault(elf, where):
    with harness.Board(elf, where, board="microbit") as board:
        model = board.model("twice", Input(np.int8))
        os.kill(board.session.port.process.pid, signal.SIGKILL)
        with pytest.raises(HarnessError, match=f"stand-in microbit@{where} has ended by the signal SIGKILL") as caught:
            harness.assert_agrees(model, lambda x: 2.0 * x)
        assert not isinstance(caught.value, Fault)
        assert board.call("twice", 2).value == 4


@pytest.mark.parametrize("forks", [forking.IS_AVAILABLE, False], ids=["forked", "as on macOS"])
def test_simulator_that_cannot_start_says_why(require, changed_board, compile_text, monkeypatch, forks):
    monkeypatch.setattr(forking, "IS_AVAILABLE", forks)
    elf = compile_text(SOURCE, require("atmega328p@simavr"))
    folder = changed_board("atmega328p", "board.toml", '"atmega328p"', '"atmega9"')
    with pytest.raises(HarnessError, match=r"(?s)has ended with status 1.*simavr has no chip called atmega9"):
        harness.Board(elf, "simavr", board=folder)


@pytest.mark.parametrize("forks", [forking.IS_AVAILABLE, False], ids=["forked", "as on macOS"])
def test_stand_in_starts_in_a_folder_whose_files_are_named_like_modules(
    require, compile_text, tmp_path, monkeypatch, forks
):
    elf = compile_text(SOURCE, require("atmega328p@simavr"))
    (tmp_path / "signal.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forking, "IS_AVAILABLE", forks)
    monkeypatch.setattr(forking, "_servers", {})  # so that one is started here
    with harness.Board(elf, "simavr", board="atmega328p") as board:
        assert board.call("twice", 2).value == 4


def test_module_that_cannot_be_imported_is_an_error(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        (tmp_path / "log").open("wb") as log,
        pytest.raises(HarnessError, match=r"cannot start harness\.absent"),
    ):
        forking.fork_module("harness.absent", [], listener, log)


def test_forked_stand_in_ends_with_a_host_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "spinner.py").write_text("def main(arguments):\n    while True: pass")
    script = """if True:
        import socket, sys
        from harness.board.forking import fork_module
        print(fork_module("spinner", [], socket.socket(), sys.stdout).pid, flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as host:
        assert int(host.stdout.readline()) > 0
        host.kill()
        assert host.communicate(timeout=60)[0] == b""  # the pipe closes only when the stand-in has ended too


def test_child_ends_if_its_parent_has_gone_before_it_could_tie_itself():
    script = """if True:
        import os, time
        from harness.board.processes import parent_tie
        tie = parent_tie()
        parent = os.getpid()
        if not os.fork():
            while os.getppid() == parent:
                time.sleep(0.01)
            print("orphaned", flush=True)
            tie()
            print("and still running")
    """
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"orphaned\n"


def test_port_that_vanishes_at_each_reset_is_opened_again(elf, write_bench):
    with Relay(elf) as relay:
        file = write_bench(one={"board": "microbit", "port": relay.url, "reset": ["true"]})
        with harness.Board(elf, "bench", board="microbit", bench=file, timeout=0.6) as board:
            with pytest.raises(Fault, match="hang"):
                board.call("hang")
            relay.reset_board()  # as the command would
            relay.unplug()
            assert board.call("twice", 4).value == 8
            board.reset()  # this one the agent makes itself
            relay.unplug()
            assert board.call("twice", 5).value == 10


def test_bench_of_stand_ins_is_locked_and_runs_its_commands(elf, write_bench):
    log = ["sh", "-c", 'echo "$0" >> log']
    table = {"board": "microbit", "port": "qemu", "flash": [*log, "{elf}"]}
    file = write_bench(a=table | {"reset": [*log, "reset"]}, b=table)
    options = {"board": "microbit", "bench": file, "wait": 0, "timeout": 0.6}
    with harness.Board(elf, "bench", **options) as a, harness.Board(elf, "bench", **options) as b:
        with pytest.raises(HarnessError, match="a, b is busy"):
            harness.Board(elf, "bench", **options)
        with pytest.raises(Fault, match="hang"):
            a.call("hang")
        assert a.call("twice", 1).value == 2
        assert b.call("twice", 2).cycles is None
    assert file.with_name("log").read_text().splitlines() == [str(elf), str(elf), "reset"]
