"""The table of cores: what a row's facts make a core refuse, and the cycle model that it names."""

import numpy as np
import pytest

import harness
from harness import timing
from harness.isa.cores import CORES
from harness.timing.accuracy import error_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("core", [core for core in CORES.values() if core.is_modelled], ids=lambda core: core.name)
def test_a_rows_model_states_its_version_and_its_error(core):
    assert timing.version_of(core) > 0
    assert 0 < error_of(core) < 0.1


def test_core_without_a_model_counts_instructions_and_refuses_a_cycle_budget(compile_text, assemble):
    core = "cortex-m23"
    mcu = harness.Emulator(compile_text("int third(short x) { return x / 3; }", core))
    model = mcu.model("third", harness.Input(np.int16))
    assert (mcu.call("third", 100).value, mcu.call("third", 100).cycles) == (33, None)
    assert model.run(np.zeros(2, np.int16)).cycles is None
    with pytest.raises(harness.HarnessError, match="no cycle model"):
        harness.assert_budget(model, cycles=10**6)
    assert assemble("movs r0, #9; udiv r0, r0, r0; bx lr", core).call("f").instructions == 3
    with pytest.raises(harness.Fault, match="hang"):
        assemble("1: nop; b 1b", core, max_cycles=1000).call("f")


@pytest.mark.parametrize(
    ("code", "message"),
    [("it eq; nopeq", "Baseline"), ("add.w r0, r0, #1", "Baseline"), ("adds r0, #1; ldr r0, [r0]", "unaligned")],
)
def test_m23_faults_where_m33_does_not(assemble, code, message):
    assemble(f"{code}; bx lr", "cortex-m33").call("f", np.zeros(4, np.int32))
    with pytest.raises(harness.Fault, match=message):
        assemble(f"{code}; bx lr", "cortex-m23").call("f", np.zeros(4, np.int32))
