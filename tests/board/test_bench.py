"""The bench: finding, locking, flashing and resetting boards. Virtual ones behind loopback ports play their part."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import serial
import serial.rfc2217
from relay import Relay

import harness
from harness import Fault, HarnessError
from harness.board import bench
from harness.cli.main import main

SOURCE = 'int version(void) { return %d; }\nvoid hang(void) { for (;;) __asm__ volatile("nop"); }'


@pytest.fixture(scope="module")
def elf(compile_text):
    return compile_text(SOURCE % 1, "microbit")


@pytest.fixture
def relay(elf):
    with Relay(elf) as relay:
        yield relay


@contextlib.contextmanager
def in_background(step):
    """Repeat `step` in a thread."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_flashes_only_when_the_image_differs_and_resets_a_hang(relay, elf, compile_text, write_bench, tmp_path):
    # The commands leave a request, and wait until the thread below has carried it out.
    script = """import os, sys, time
open('new', 'w').write(sys.argv[1])
os.rename('new', 'request')
while os.path.exists('request'): time.sleep(0.01)"""
    commands = {
        "flash": [sys.executable, "-c", script, "{elf}"],
        "reset": [sys.executable, "-c", script, "reset {port}"],
    }
    file = write_bench(left={"board": "microbit", "port": relay.url, **commands})
    new = compile_text(SOURCE % 2, "microbit")
    requests = []

    def programmer():
        time.sleep(0.01)
        if (request := tmp_path / "request").exists():
            requests.append(request.read_text())
            if requests[-1].endswith(".elf"):
                relay.flash_board(Path(requests[-1]))
            relay.reset_board()
            request.unlink()

    with in_background(programmer):
        for image, version in ((elf, 1), (new, 2), (new, 2)):
            with harness.Board(image, "bench", board="microbit", bench=file) as board:
                assert board.call("version").value == version
        with harness.Board(new, "bench", board="microbit", bench=file, timeout=0.6) as board:
            with pytest.raises(Fault, match="hang"):
                board.call("hang")
            assert board.call("version").value == 2
    assert requests == [str(new), f"reset {relay.url}"]


def test_failed_flash_shows_its_output(relay, compile_text, write_bench):
    flash = [sys.executable, "-c", "raise SystemExit('no probe found')"]
    file = write_bench(left={"board": "microbit", "port": relay.url, "flash": flash})
    with pytest.raises(HarnessError, match="status 1:\nno probe found"):
        harness.Board(compile_text(SOURCE % 2, "microbit"), "bench", board="microbit", bench=file)


def test_lock_holds_across_processes_and_dies_with_its_owner(relay, elf):
    script = f"import harness; port = harness.Console({relay.url!r}); print('held', flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"held\n"
        with pytest.raises(HarnessError, match="busy"):
            harness.Board(elf, relay.url, wait=0.2)
        owner.kill()
    with harness.Board(elf, relay.url, wait=0) as board:
        assert board.call("version").value == 1


def test_workers_share_a_pool_and_other_kinds_are_left_alone(relay, elf, write_bench, pytester):
    with Relay(elf) as second, Relay(elf) as other:
        boards = {"a": (relay, "microbit"), "b": (second, "microbit"), "c": (other, "stm32f4")}
        file = write_bench(**{name: {"board": kind, "port": line.url} for name, (line, kind) in boards.items()})
        pytester.makepyfile(
            "import pytest\n@pytest.mark.parametrize('n', range(9))\n"
            "def test(mcu, n): assert mcu.call('version').value == 1"
        )
        options = "-n2", "--mcu-target=microbit@bench", f"--mcu-bench={file}", f"--mcu-firmware=microbit={elf}"
        pytester.runpytest_subprocess(*options).assert_outcomes(passed=9)
    assert relay.bytes_to_board > 0 < second.bytes_to_board
    assert other.bytes_to_board == 0


def test_absent_board_fails_even_a_test_that_it_would_skip(pytester, elf):
    pytester.makepyfile("import pytest\n@pytest.mark.mcu_needs('emulator')\ndef test(mcu): pass")
    targets = "--mcu-target=microbit@bench", "--mcu-target=microbit@absent-port"
    pytester.runpytest_subprocess(*targets, f"--mcu-firmware={elf}").assert_outcomes(errors=2)


def test_tty_found_by_usb_serial_number(relay, elf, write_bench, monkeypatch):
    master, slave = os.openpty()
    ports = [SimpleNamespace(device=os.ttyname(slave), serial_number="9900")]
    monkeypatch.setattr(bench.list_ports, "comports", lambda: ports)
    file = write_bench(left={"board": "microbit", "usb_serial": "9900"})

    def cable():
        for end in select.select([master, line], [], [], 0.01)[0]:
            if end is line:
                os.write(master, line.recv(4096))
            else:
                line.sendall(os.read(master, 4096))

    with socket.create_connection(("127.0.0.1", int(relay.url.rpartition(":")[2]))) as line, in_background(cable):
        with harness.Board(elf, "bench", board="microbit", bench=file) as board:
            assert board.call("version").value == 1
        with serial.Serial(ports[0].device, exclusive=True), pytest.raises(HarnessError, match="other program"):
            harness.Board(elf, ports[0].device)
    os.close(master)
    os.close(slave)
    ports.clear()
    with pytest.raises(HarnessError, match="9900; plug the board in"):
        harness.Board(elf, "bench", board="microbit", bench=file)


def test_rfc2217(relay, elf):
    def serve():
        with listener.accept()[0] as client, serial.serial_for_url(relay.url, timeout=0) as line:
            manager = serial.rfc2217.PortManager(line, SimpleNamespace(write=client.sendall))
            while True:
                if client in select.select([client, line], [], [])[0]:
                    if not (data := client.recv(4096)):
                        return
                    line.write(b"".join(manager.filter(data)))
                client.sendall(b"".join(manager.escape(line.read(4096))))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        with harness.Board(elf, f"rfc2217://127.0.0.1:{listener.getsockname()[1]}") as board:
            assert board.call("version").value == 1
        server.join()


def test_boards_command(relay, elf, write_bench, monkeypatch, capsys):
    monkeypatch.setattr("harness.board.serial_session._GREETING_SECONDS", 1)
    harness.Board(elf, relay.url).close()  # which has waited for that board to start
    with socket.create_server(("127.0.0.1", 0)) as mute, Relay(elf) as held, harness.Board(elf, held.url):
        ports = {
            "good": relay.url,
            "mute": f"socket://127.0.0.1:{mute.getsockname()[1]}",
            "held": held.url,
            "gone": "absent-port",
        }
        file = write_bench(**{name: {"board": "microbit", "port": port} for name, port in ports.items()})
        monkeypatch.chdir(file.parent)
        assert main(["boards"]) == 1
    printed = capsys.readouterr().out
    for line in (
        "good (microbit): answers",
        "mute (microbit): no agent",
        "held (microbit): held is busy",
        "cannot open gone",
    ):
        assert line in printed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"board": "microbit"}, "either port or usb_serial"),
        ({"board": "microbit", "port": "x", "flash": "pyocd flash {elf}"}, "flash must be a list"),
        ({"board": "microbit", "usb_serial": 9900}, "text in quotes"),
        ({"board": "microbit", "port": "x", "server": ["openocd"]}, "server goes with a port such as gdb://"),
        ({"board": "stm32f4", "port": "x"}, "no board of the kind microbit; it has stm32f4"),
    ],
)
def test_bad_bench_file(elf, write_bench, keys, message):
    with pytest.raises(HarnessError, match=message):
        harness.Board(elf, "bench", board="microbit", bench=write_bench(left=keys))
