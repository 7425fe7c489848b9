"""One function for each command of mcu-harness. Each takes the parsed command line, and returns the exit status.

Each imports what it needs only when it runs, as NumPy and Numba take a second or two to load.
"""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from harness.cli.emulator_options import emulator_options
from harness.cli.validate.options import describes_a_network
from harness.errors import HarnessError
from harness.text import as_text

DEFAULT_BENCH = Path("bench.toml")


def inspect(asked: Namespace) -> int:
    from harness.firmware.image import Image
    from harness.firmware.listing import listing

    for line in listing(Image(asked.elf), asked.text):
        print(as_text(line.encode()))
    return 0


def validate(asked: Namespace) -> int:
    from harness.cli.validate.run import run_validation

    return run_validation(asked, asked.bench or DEFAULT_BENCH)


def init(asked: Namespace) -> int:
    if asked.function and not describes_a_network(asked):
        from harness.cli.first_test import write_first_test

        print(write_first_test(asked.elf, asked.function, asked.setup, emulator_options(asked)))
    else:
        from harness.cli.validate.as_test import write_network_test

        print(write_network_test(asked))
    return 0


def compare(asked: Namespace) -> int:
    from harness.gate import storage, summary
    from harness.gate.judgement import has_other_inputs, judge

    baseline = storage.load(asked.baseline, "baseline")
    results = storage.load(asked.results, "results")
    by_key = {entry.key: entry for entry in results.entries}
    for old in baseline.entries:
        if old.key in by_key and has_other_inputs(old, by_key[old.key]):
            raise HarnessError(
                f"the two files hold different inputs for {old.key}; "
                f"make the second with pytest --mcu-baseline {asked.baseline} --mcu-results FILE"
            )
    judgement = judge(baseline, results)
    print("\n".join(summary.as_markdown(judgement) if asked.markdown else summary.as_table(judgement)))
    return 1 if judgement.failures else 0


def debug(asked: Namespace) -> int:
    """Run the test of a saved failure, as only the test knows how to set the firmware up and call it."""
    import pytest

    from harness.checks.saved import SavedFailures

    module = asked.failures.with_name(asked.failures.name.replace(".failures.json", ".py"))
    saved = SavedFailures(module, "")
    entries = saved.entries()
    if not entries:
        raise HarnessError(f"there is no saved failure in {saved.path}; run pytest --mcu-gdb to stop at a new one")
    number = 1 if len(entries) == 1 and asked.number is None else asked.number
    if number not in range(1, len(entries) + 1):
        listed = "".join(f"\n{n:4}  {entry['test']}: {entry['reason']}" for n, entry in enumerate(entries, 1))
        raise HarnessError(f"add the number of one of the failures in {saved.path}:{as_text(listed.encode())}")
    options = ["--mcu-gdb", f"--mcu-gdb-saved={number - 1}", *asked.pytest_options]
    status = int(pytest.main([*options, str(module.absolute())]))
    if status == pytest.ExitCode.OK:
        print("The test no longer fails on that input, so nothing was held.")
    elif status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise HarnessError(f"{module} has no test {entries[number - 1]['test']!r}; correct its name in {saved.path}")
    return status


def boards(asked: Namespace) -> int:
    from serial.tools import list_ports

    from harness.board.bench import read_bench
    from harness.board.serial_session import greet

    ports = sorted(list_ports.comports())
    print("Ports:" if ports else "There are no serial ports.")
    for port in ports:
        usb = f", USB serial number {port.serial_number}" if port.serial_number else ""
        print(as_text(f"  {port.device}: {port.description}{usb}".encode()))
    path = asked.bench or DEFAULT_BENCH
    if asked.bench is None and not path.exists():
        print("There is no bench.toml here, so no board was asked.")
        return 0
    print(f"Boards in {path}:")
    status = 0
    for entry in read_bench(path):
        if entry.is_stand_in:
            state = f"a stand-in ({entry.port}), which starts with each test's image"
        elif entry.is_probe:
            state = "behind a probe; not asked, since connecting would halt it"
        elif problem := greet(entry):
            state = problem
            status = 1
        else:
            state = "answers"
        print(f"  {entry.name} ({entry.board}): {state}")
    return status


def agent(asked: Namespace) -> int:
    from harness.board.install import TEMPLATES, install_agent

    if asked.port not in TEMPLATES:
        raise HarnessError(f"--port is one of {', '.join(TEMPLATES)}; got {asked.port!r}")
    print("\n".join(install_agent(asked.folder, asked.port)))
    print("Follow the comment at the top of the port, build, and try the image with:")
    print("  mcu-harness selftest CORE@PORT --firmware ELF")
    return 0


def selftest(asked: Namespace) -> int:
    """Run the tests of `selftest/` that suit the target, in a pytest that reads none of the user's settings."""
    from harness.board.places import is_behind_probe
    from harness.firmware.boards import platform_named

    bench = asked.bench or DEFAULT_BENCH
    options = [f"--mcu-target={asked.target}", f"--mcu-bench={bench}"]
    given = {name: value for name in ("paint_bytes", "baud", "boot") if (value := getattr(asked, name)) is not None}
    if asked.firmware:
        platform = platform_named(asked.target)
        if not platform.kind.has_line:
            raise HarnessError(f"the emulator does not use the agent; name a port, as in {asked.target}@COM3")
        options.append(f"--mcu-firmware={asked.firmware}")
        module = "probe.py" if is_behind_probe(platform, bench) else "image.py"
    elif given:
        raise HarnessError("--paint-bytes, --baud and --boot describe your own image; pass it as --firmware")
    else:
        module = "contract.py"
    tests = Path(__file__).with_name("selftest") / module
    alone = ["-c", os.devnull, f"--rootdir={tests.parent}", "--no-header", "--noconftest", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-x", "--tb=short", *alone, *options, str(tests)]
    return subprocess.run(command, env=os.environ | {"MCU_HARNESS_SELFTEST_OPTIONS": json.dumps(given)}).returncode
