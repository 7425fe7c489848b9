"""The contract of `mcu-harness selftest`, on the emulator and on every stand-in."""

import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.cli.selftest import contract
from harness.firmware.boards import TARGETS

EMULATED = ["stm32f4@emulator", "riscv-virt@emulator"]
STAND_INS = [
    "microbit@virtual",
    "microbit@qemu",
    "stm32f4@qemu",
    "mps2-an386@qemu",
    "riscv-virt@virtual",
    "riscv-virt@qemu",
    "atmega328p@simavr",
    "atmega128@simavr",
]


@pytest.fixture(scope="module", params=EMULATED + STAND_INS)
def opened(request, require, stand_in):
    target = require(request.param)
    elf = harness.build(TARGETS / "selftest" / "contract.c", target)
    is_emulated = target in EMULATED
    with harness.Emulator(elf, core=target, max_cycles=50_000_000) if is_emulated else stand_in(elf, target) as mcu:
        yield mcu, mcu.mark()


@pytest.fixture
def mcu(opened, request):
    target, start = opened
    target.reset(start)
    if isinstance(target, harness.Board):  # only a hang waits for the whole timeout
        target.session.timeout = 0.6 if "hang" in request.node.name else 10
    return target


globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})


def test_the_command_runs_it(tmp_path):
    command = [Path(sys.executable).with_name("mcu-harness"), "selftest", "cortex-m0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "= 16 passed in" in done.stdout
