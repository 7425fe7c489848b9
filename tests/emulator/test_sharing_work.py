"""A batch gives the same result on one core, on several, and through an executor."""

import concurrent.futures
import multiprocessing
import os
import signal

import numpy as np
import pytest

import harness
from harness import Fault, HarnessError, Input, Output
from harness.emulator import copies

SOURCE = """
#include <stdint.h>
uint32_t total = 7;
__attribute__((noinline, weak)) uint32_t offset(void) { return 0; }
void setup(void) { total = 1000; }
uint32_t work(const uint8_t x[2], uint32_t laps, uint32_t *where) {
    for (volatile uint32_t i = 0; i < laps + x[0]; i++) total += i ^ x[1];
    *where = (uint32_t)x + offset();
    if (x[0] == 201 && x[1] > 250 && laps == 1) __builtin_trap();
    return total;
}
"""
EVERYTHING = np.stack(np.divmod(np.arange(65536), 256), 1).astype(np.uint8)


@pytest.fixture(autouse=True)
def small_batches_are_shared(monkeypatch):
    monkeypatch.setattr(copies, "_SECONDS_PER_COPY", 0.002)
    monkeypatch.setattr(copies, "_SECONDS_PER_THREAD", 0.0005)


@pytest.fixture
def make_model(compile_text):
    def make(laps, stub=5):
        mcu = harness.Emulator(compile_text(SOURCE), stubs={"offset": stub})
        mcu.call("setup")
        return mcu.model("work", Input(np.uint8, 2), laps, Output(np.uint32), status=None)

    return make


@pytest.fixture
def plain_model(compile_text):
    mcu = harness.Emulator(compile_text(SOURCE))
    mcu.call("setup")
    return lambda laps: mcu.model("work", Input(np.uint8, 2), laps, Output(np.uint32), status=None)


def figures(results):
    return [a.tolist() for a in (*results.outputs, results.values, results.cycles, results.stack_depths)]


def test_results_do_not_depend_on_the_cores(make_model, monkeypatch):
    found = []
    for threads in ("1", "3"):
        monkeypatch.setenv("MCU_HARNESS_THREADS", threads)
        model = make_model(2000)
        found.append((figures(model.run(EVERYTHING[::37])), model.target.coverage()))
        assert len(model.target._batches.copies.chips) == int(threads) - 1
    assert found[0] == found[1]


def test_search_sees_the_same_new_branches_on_any_number_of_cores(plain_model, monkeypatch):
    found = []
    for threads in ("1", "3"):
        monkeypatch.setenv("MCU_HARNESS_THREADS", threads)
        model = plain_model(0)
        model.run(EVERYTHING[:50_000])
        model.target.forget_branches()
        model.target.searching = True
        found.append([np.flatnonzero(model.run(EVERYTHING).new_branches).tolist() for _ in range(2)])
    assert found[0] == found[1]
    assert (len(found[0][0]) > 2, found[0][1], len(model.target._batches.copies.chips)) == (True, [], 2)


def test_first_fault_is_the_one_reported(plain_model, monkeypatch):
    monkeypatch.setenv("MCU_HARNESS_THREADS", "3")
    model = plain_model(1)
    with pytest.raises(Fault, match="undefined instruction") as caught:
        model.run(np.concatenate([EVERYTHING[::-1]] * 4))
    assert (caught.value.row, caught.value.line, len(model.target._batches.copies.chips)) == (54 * 256, 9, 2)
    assert model.run(EVERYTHING[:50_000]).values[0] == 1000


def test_callbacks_stay_in_order(make_model, monkeypatch):
    monkeypatch.setenv("MCU_HARNESS_THREADS", "3")
    model = make_model(100_000, iter(range(1000)).__next__)
    assert np.diff(model.run(EVERYTHING[:200]).outputs[0]).tolist() == [1] * 199
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(HarnessError, match="must run here"):
        harness.assert_budget(model, cycles=1e9, inputs="all", executor=pool)


def test_batch_past_the_limit_is_refused_at_once(compile_text):
    model = harness.Emulator(compile_text(SOURCE)).model("work", Input(np.uint8, 2), 0, Output(np.uint32, 1 << 20))
    with pytest.raises(HarnessError, match="the limit is 4,294,967,296"):
        model.run(EVERYTHING)


def test_xdist_workers_share_the_cores(monkeypatch):
    monkeypatch.delenv("MCU_HARNESS_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "3")
    assert copies.host_threads() == 2


def test_process_pool_finds_the_same_failure(plain_model, make_model):
    def failure(**options):
        with pytest.raises(harness.CheckFailed) as caught:
            harness.assert_budget(plain_model(1), cycles=1e6, inputs="all", **options)
        return str(caught.value)

    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert failure(executor=pool) == failure()
        model = make_model(3)
        assert figures(model.submit(pool, EVERYTHING[:99])()) == figures(model.run(EVERYTHING[:99]))
        with pytest.raises(HarnessError, match="each step needs the last"):
            harness.assert_budget(model, cycles=1e6, executor=pool)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_dask_sweep_outlives_a_worker(compile_text, tmp_path):
    import distributed

    image = tmp_path / "gone.elf"
    image.write_bytes(compile_text(SOURCE).read_bytes())
    model = harness.Emulator(image).model("work", Input(np.uint8, 2), 400, Output(np.uint32), status=None)
    image.unlink()  # the workers need no file
    address = model.run([[0, 0]]).outputs[0][0]
    batches = []
    expected = harness.find_worst_error(model, lambda x: x[:, 1] + np.float64(address), inputs="all")

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "local_directory": str(tmp_path)}
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "silence_logs": 50}
    with distributed.LocalCluster(**options, **quiet) as cluster, distributed.Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))

        def reference(x):
            batches.append(len(x))
            if len(batches) == 2:
                os.kill(victim, signal.SIGKILL)
            return x[:, 1] + np.float64(address)

        found = harness.find_worst_error(model, reference, inputs="all", executor=client.get_executor(pure=False))
    assert len(batches) > 3
    assert (repr(found), found.histogram, found.worst_input.tolist()) == (
        repr(expected),
        expected.histogram,
        expected.worst_input.tolist(),
    )
