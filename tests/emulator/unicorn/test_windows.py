"""Unicorn's translation buffer on Windows. The first test can fail only there, so the others use a mock kernel."""

import subprocess
import sys

import pytest

from harness.emulator.unicorn.windows import commit_reservation

pytestmark = pytest.mark.quick

ACCESS_VIOLATION, COMMITTED, RESERVED, READ_WRITE, EXECUTABLE = 0xC000_0005, 0x1000, 0x2000, 0x04, 0x40

# It translates more than the 4 MiB that Unicorn commits at a time.
PROGRAM = """
import faulthandler, sys, unicorn
from harness.emulator.unicorn.windows import commit_translation_buffer

uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
uc.ctl_set_tcg_buffer_size(64 << 20)
commit_translation_buffer(uc)
uc.mem_map(0, 1 << 20)
uc.mem_write(0, bytes.fromhex("0868") * 50_000)  # ldr r0, [r1]
uc.emu_start(1, 100_000)
print("ran", faulthandler.is_enabled(), file=sys.stderr)
"""


def test_faulthandler_stays_on_and_silent():
    done = subprocess.run([sys.executable, "-X", "faulthandler", "-c", PROGRAM], capture_output=True, text=True)
    assert done.stderr == "ran True\n"


class Kernel:
    """One allocation, from 0x10000 to 0x90000."""

    def __init__(self, state, protection):
        self.state, self.protection, self.commits = state, protection, []

    def VirtualQuery(self, address, region, size):
        region.base = address & ~0xFFF
        region.size = 0x90000 - region.base
        region.allocation_base = 0x10000
        region.allocation_protection = self.protection
        region.state = self.state
        return size

    def VirtualAlloc(self, *arguments):
        self.commits.append(arguments)
        return arguments[0]


def test_the_first_write_commits_the_whole_buffer():
    kernel = Kernel(RESERVED, EXECUTABLE)
    assert commit_reservation(kernel, ACCESS_VIOLATION, 0x12345)
    assert kernel.commits == [(0x10000, 0x80000, COMMITTED, EXECUTABLE)]


@pytest.mark.parametrize(
    ("code", "state", "protection"),
    [
        (0xC000_001D, RESERVED, EXECUTABLE),
        (ACCESS_VIOLATION, COMMITTED, EXECUTABLE),
        (ACCESS_VIOLATION, RESERVED, READ_WRITE),
    ],
)
def test_a_real_crash_is_left_to_faulthandler(code, state, protection):
    kernel = Kernel(state, protection)
    assert not commit_reservation(kernel, code, 0x12345)
    assert not kernel.commits
