"""When code is translated, how the reference engine audits it, and the cache of compiled units."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from harness import HarnessError, Input
from harness.emulator import reruns
from harness.emulator.llvm import compiler, thumb
from harness.emulator.llvm.frame import Frame

SOURCE = "unsigned mix(unsigned x) { for (int i = 0; i < 300; i++) x = (x ^ x >> 3) + 77; return x; }"
ROWS = np.arange(12_000, dtype=np.uint32)


def reference(x):
    for _ in range(300):
        x = (x ^ x >> 3) + np.uint32(77)
    return x


@pytest.fixture
def image(compile_text, gcc, tmp_path, monkeypatch):
    built = compile_text(SOURCE, compiler=gcc)
    monkeypatch.setenv("MCU_HARNESS_CACHE", str(tmp_path))
    monkeypatch.setenv("MCU_HARNESS_THREADS", "1")
    return built


@pytest.fixture
def compiled(monkeypatch):
    """Has an entry for each unit that has been compiled."""
    texts = []
    compile_unit = compiler.compile_unit
    monkeypatch.setattr(compiler, "compile_unit", lambda text: texts.append(text) or compile_unit(text))
    return texts


def run(image, rows=ROWS, **options):
    """The outputs, and how many units served them. Nothing of the emulator is left afterwards."""
    with harness.Emulator(image, **options) as mcu:
        found = mcu.model("mix", Input(np.uint32)).run(rows).outputs[0], mcu._chip.cpu.translator.installs
    gc.collect()
    return found


def test_only_hot_code_is_compiled_and_only_once(image, compiled):
    assert run(image, ROWS[:100])[1] == 0
    cold = run(image)
    warm = run(image, ROWS[:100])
    assert (cold[0] == reference(ROWS)).all()
    assert (warm[0] == cold[0][:100]).all()
    assert (cold[1], warm[1], len(compiled)) == (1, 1, 1)


def test_translation_can_be_turned_off(image, monkeypatch):
    assert run(image, translate=False)[1] == 0
    monkeypatch.setenv("MCU_HARNESS_TRANSLATE", "0")
    assert run(image)[1] == 0


def test_damaged_or_foreign_entry_is_not_run(image, compile_text, gcc, tmp_path, monkeypatch):
    run(image)
    [entry] = (tmp_path / "units").iterdir()
    sound = entry.read_bytes()
    run(compile_text(SOURCE.replace("77", "78"), compiler=gcc))
    [foreign] = set((tmp_path / "units").iterdir()) - {entry}

    def units_used(data):
        entry.write_bytes(data)
        outputs, installs = run(image, ROWS[:100])
        assert (outputs == reference(ROWS[:100])).all()
        return installs

    assert units_used(sound) == 1
    assert units_used(sound[:-1]) == 0
    assert units_used(sound[:-300] + bytes([sound[-300] ^ 1]) + sound[-299:]) == 0
    assert units_used(foreign.read_bytes()) == 0
    monkeypatch.setattr(compiler, "host", lambda: "another")
    assert units_used(sound) == 0


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setitem(thumb._LOGIC, "eor", lambda n, m: n | m)


@pytest.mark.usefixtures("planted")
def test_wrong_instruction_in_the_translator_is_found(image):
    with pytest.raises(HarnessError, match=r"(?s)engines disagree on mix.*other outputs.*report.*translate=False"):
        run(image)
    assert (run(image, translate=False)[0] == reference(ROWS)).all()


@pytest.mark.usefixtures("planted")
def test_failure_that_only_the_translator_gives_is_not_blamed_on_the_firmware(image):
    mcu = harness.Emulator(image)
    mcu._auditor.sample = lambda *_: None
    model = mcu.model("mix", Input(np.uint32))
    model.run(ROWS)
    with pytest.raises(HarnessError, match="engines disagree"):
        harness.assert_agrees(model, reference, raw=True, inputs=ROWS)


@pytest.mark.usefixtures("planted")
def test_rows_from_an_executor_are_audited(image):
    model = harness.Emulator(image).model("mix", Input(np.uint32))
    with ThreadPoolExecutor(1) as pool, pytest.raises(HarnessError, match="engines disagree"):
        model.submit(pool, ROWS)()


def test_wrong_cycles_in_the_translator_are_found(image, monkeypatch):
    pay = Frame.pay
    monkeypatch.setattr(Frame, "pay", lambda frame, cycles, instructions=0: pay(frame, cycles + 1, instructions))
    with pytest.raises(HarnessError, match="translated code gives cycles"):
        run(image)


def test_audit_goes_on_after_the_first_batch(image):
    mcu = harness.Emulator(image)
    model = mcu.model("mix", Input(np.uint32))
    model.run(ROWS)
    for block in mcu._chip.cpu.code.blocks.values():  # from here on, the reference engine counts otherwise
        for step in block.steps or ():
            step.if_executed = 1
            step.has_work = True
    with pytest.raises(HarnessError, match="engines disagree"):
        [model.run(ROWS) for _ in range(40)]


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limit on address space")
def test_translates_under_a_cap_on_address_space(image):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 << 30,) * 2)
import harness, numpy as np
mcu = harness.Emulator({str(image)!r})
mcu.model("mix", harness.Input(np.uint32)).run(np.arange(400_000))
print(mcu._chip.cpu.translator.installs, len(mcu._batches.copies.chips))
"""
    environment = {**os.environ, "MCU_HARNESS_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout == "1 1\n", done.stderr


def test_audit_of_a_stream_stops_before_a_row_that_it_cannot_afford(compile_text, gcc, monkeypatch):
    source = "unsigned spin(unsigned laps) { volatile unsigned done = 0; while (done < laps) done++; return done; }"
    lengths = []
    outcome = reruns.outcome

    def counted(batches, run, translates):
        lengths.append(len(run.rows))
        return outcome(batches, run, translates)

    monkeypatch.setattr(reruns, "outcome", counted)
    with harness.Emulator(compile_text(source, compiler=gcc)) as mcu:
        mcu.model("spin", Input(np.uint32)).stream([1, 1, 10_000_000, 1])
    assert lengths == [2, 2]
