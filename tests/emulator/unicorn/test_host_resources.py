"""What an engine takes from the host process: memory, address space, threads and Ctrl-C."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import Input, Output

pytestmark = pytest.mark.quick


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")
def test_calls_do_not_grow_memory(assemble):
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    mcu = assemble("bx lr")
    for _ in range(100):
        mcu.call("f")
    before = resident_bytes()
    for _ in range(25_000):
        mcu.call("f")
    assert resident_bytes() - before < 1 << 20  # stopping by address would cost 7 MB


def test_closing_frees_the_engine_without_the_cycle_collector(assemble):
    mcu = assemble("bx lr")
    engine = weakref.ref(mcu._chip.cpu)
    gc.disable()
    try:
        mcu.close()
        assert engine() is None
    finally:
        gc.enable()


def test_threads_can_share_an_emulator(assemble):
    model = assemble("adds r0, #1; str r0, [r1]; bx lr").model("f", Input(np.uint32), Output(np.uint32))
    batches = [np.arange(20_000) + 100_000 * i for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for batch, results in zip(batches, pool.map(model.run, batches), strict=True):
            assert (results.outputs[0] == batch + 1).all()


def test_ctrl_c_stops_a_run_and_the_next_call_is_right(assemble):
    mcu = assemble("cbz r0, 2f; 1: cmp r0, r0; itt eq; addeq r1, #1; beq 1b; 2: movs r0, #4; bx lr", max_cycles=2**60)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(5):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                mcu.call("f", 1)
            assert mcu.call("f", 0).value == 4
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's address space limit")
def test_engines_fit_a_limited_address_space(compile_text):
    """Unicorn's default reserves 1 GiB for each, and ends the process when it cannot."""
    script = f"""
import harness, resource
harness.Emulator
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (900 << 20),) * 2)
engines = [harness.Emulator({str(compile_text("int one(void) { return 1; }"))!r}) for _ in range(4)]
print(sum(engine.call("one").value for engine in engines))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "4\n"
