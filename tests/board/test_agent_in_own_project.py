"""The agent in a project that harness.build knows nothing of."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from folders import ROOT

import harness
from harness import Fault, HarnessError, Input
from harness.board.install import install_agent
from harness.firmware.boards import TARGETS

MANUAL = (ROOT / "docs" / "agent.md").read_text()
# It runs the agent on the process stack, as an RTOS's task does.
MAIN = r"""
#include "mcu_cortex_m.h"
MCU_FAULT_HANDLER(HardFault_Handler)
extern uint32_t __stack_top[], mcu_bss_start[], mcu_bss_end[];
static uint64_t task_stack[256];
int crash(int bad) { if (bad) __builtin_trap(); return 1; }
static void task(void) { mcu_port_init(); mcu_agent_run(); }
static void reset(void) {
    for (volatile uint32_t *word = mcu_bss_start; word < mcu_bss_end; word++) *word = 0;
    __asm__("msr psp, %0\n msr control, %1\n isb\n bx %2" : : "r"(task_stack + 256), "r"(2), "r"(task));
}
__attribute__((section(".vectors"), used)) static void *const vectors[] = {__stack_top, reset, 0, HardFault_Handler};
"""


def shell(command, folder):
    """Run commands as a user would type them, with this environment's programs on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"PATH": path}}
    return subprocess.run(["bash", "-ec", command], cwd=folder, text=True, **options)


def test_the_manuals_arduino_recipe(require, tmp_path):
    require("atmega328p@simavr")
    if not shutil.which("arduino-builder"):
        pytest.skip("needs Debian's arduino-core-avr and arduino-builder")
    recipe = MANUAL.partition("## An Arduino sketch")[2]
    assert "Wrote sketch/mcu_port.cpp" in shell(re.search(r"`(mcu-harness agent .*?)`", recipe)[1], tmp_path).stdout
    sketch, commands = re.findall(r"```\w+\n(.*?)```", recipe, re.DOTALL)
    (tmp_path / "sketch" / "sketch.ino").write_text(sketch)
    done = shell(commands, tmp_path)
    assert (done.returncode, "7 passed" in done.stdout) == (0, True), done.stdout
    with harness.Board(tmp_path / "build" / "sketch.ino.elf", "simavr", board="atmega328p") as mcu:
        harness.assert_agrees(mcu.model("predict", Input(np.int8, 2)), lambda x: x @ [3.0, -1.0], examples=30)
        assert mcu.read("&Serial", 64, np.uint8).any()  # which changes with every byte that the board sends


@pytest.fixture
def project(tmp_path, gcc):
    """Build a project into which `mcu-harness agent` has put the agent."""

    def build(main=MAIN):
        (tmp_path / "main.c").write_text(main)
        sources = [tmp_path / "main.c", tmp_path / "mcu_agent.c", TARGETS / "stm32f4" / "port.c"]
        flags = [f"-I{tmp_path}", "-DMCU_CLOCK_HZ=16000000", "-DMCU_BAUD=115200"]
        script = TARGETS / "stm32f4" / "link.ld"
        return harness.build(sources, "cortex-m4+nofp", compiler=gcc, flags=flags, linker_script=script)

    install_agent(tmp_path, "blank")
    return build


def test_fault_handler_finds_the_place_on_a_tasks_stack(require, project):
    with harness.Board(project(), "qemu", board=require("stm32f4@qemu")) as mcu:
        with pytest.raises(Fault, match=r"core faulted\n  in crash \(main.c:6"):
            mcu.call("crash", 1)
        assert mcu.call("crash", 0).value == 1


def test_selftest_refuses_an_image_whose_faults_do_not_reach_the_agent(require, project, tmp_path):
    elf = project(MAIN.replace("MCU_FAULT_HANDLER(HardFault_Handler)", "void HardFault_Handler(void) { for (;;) {} }"))
    done = shell(f"mcu-harness selftest {require('stm32f4@qemu')} --firmware '{elf}'", tmp_path)
    assert (done.returncode, "have the fault handler call mcu_agent_fault" in done.stdout) == (1, True), done.stdout


def test_old_agent_is_told_how_to_upgrade_and_nothing_is_overwritten(require, project, tmp_path):
    agent = tmp_path / "mcu_agent.c"
    old = re.sub(r"#define VERSION \d+", "#define VERSION 1", agent.read_text()).replace("status, 20)", "status, 16)")
    agent.write_text(old)
    with pytest.raises(HarnessError, match=r"speaks version 1 .* delete them and get new ones with `mcu-harness agent"):
        harness.Board(project(), "qemu", board=require("stm32f4@qemu"))
    with pytest.raises(HarnessError, match=r"mcu_agent\.c came from another release"):
        install_agent(tmp_path, "blank")
    assert agent.read_text() == old
    agent.unlink()
    (tmp_path / "mcu_port.c").write_text("mine")
    assert [line.split()[0] for line in install_agent(tmp_path, "blank")] == ["Wrote", "Kept", "Kept", "Kept"]
    assert (tmp_path / "mcu_port.c").read_text() == "mine"
