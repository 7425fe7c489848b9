"""The mcu-harness command."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from harness.board.install import TEMPLATES, install_agent
from harness.cli.emulator_options import NAMES, add_emulator_options, emulator_options
from harness.cli.validate.options import add_network_options
from harness.errors import HarnessError


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="mcu-harness",
        description="Look into firmware, validate networks, compare releases, and look after boards.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspect = commands.add_parser("inspect", help="show an image's core, sizes and callable functions")
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("elf", type=Path, metavar="ELF")
    inspect.add_argument(
        "text", nargs="?", default="", metavar="TEXT", help="list only functions with this in their name"
    )
    validate = commands.add_parser("validate", help="check a network against its model files, layer by layer")
    validate.set_defaults(run=_validate)
    add_network_options(validate)
    validate.add_argument("--target", metavar="BOARD[@WHERE]", help="where to run it (default: the emulator)")
    validate.add_argument("--report", type=Path, metavar="FILE", help="write the HTML report")
    validate.add_argument("--seed", type=int, metavar="N", help="repeat a search")
    validate.add_argument("--effort", type=float, default=1, metavar="X", help="search so many times as long")
    add_emulator_options(validate)
    init = commands.add_parser("init", help="write a first test of a function or a network; no file is overwritten")
    init.set_defaults(run=_init)
    add_network_options(init)
    add_emulator_options(init)
    compare = commands.add_parser("compare", help="judge the results of a gated run against a baseline")
    compare.set_defaults(run=_compare)
    compare.add_argument("baseline", type=Path, metavar="BASELINE")
    compare.add_argument("results", type=Path, metavar="RESULTS", help="from pytest --mcu-results")
    compare.add_argument("--markdown", action="store_true", help="for a pull request")
    debug = commands.add_parser("debug", help="hold the emulator at a saved failure, for GDB to attach")
    debug.set_defaults(run=_debug)
    debug.add_argument("failures", type=Path, metavar="FILE", help="a test module, or its .failures.json")
    debug.add_argument("number", type=int, nargs="?", metavar="N", help="which of its failures, if it has several")
    debug.epilog = "Options for pytest, such as --mcu-firmware, go last, each as --name=value."
    boards = commands.add_parser("boards", help="list serial ports, and ask the bench's boards whether they answer")
    boards.set_defaults(run=_boards)
    agent = commands.add_parser("agent", help="copy the agent and a port into a project; no file is overwritten")
    agent.add_argument("folder", type=Path, metavar="FOLDER")
    agent.add_argument("--port", choices=TEMPLATES, default="blank", help="the kind of project (default: blank)")
    agent.set_defaults(run=_agent)
    selftest = commands.add_parser("selftest", help="test a board and its port, or the agent in your own image")
    selftest.add_argument("target", metavar="BOARD@WHERE")
    selftest.add_argument("--firmware", type=Path, metavar="ELF", help="your own image, with the agent or for a probe")
    selftest.add_argument("--paint-bytes", type=int, metavar="N", help="how much of its stack the agent may paint")
    selftest.add_argument("--baud", type=int, metavar="N", help="that it uses (default: the board's, or 115200)")
    selftest.add_argument("--boot", metavar="PLACE", help="where a probe is to stop it (default: main)")
    selftest.set_defaults(run=_selftest)
    for command in (validate, boards, selftest):
        command.add_argument("--bench", type=Path, metavar="FILE", help="the bench file (default: bench.toml)")
    arguments, others = parser.parse_known_args()
    if others and arguments.run is not _debug:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.options = others
    try:
        return int(arguments.run(arguments))
    except HarnessError as error:
        print(f"mcu-harness: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _inspect(arguments: argparse.Namespace) -> int:
    from harness.firmware.image import Image
    from harness.firmware.listing import listing
    from harness.text import as_text

    for line in listing(Image(arguments.elf), arguments.text):
        print(as_text(line.encode()))
    return 0


def _validate(arguments: argparse.Namespace) -> int:
    from harness.cli.validate.run import validate

    return validate(arguments)


def _init(arguments: argparse.Namespace) -> int:
    from harness.cli.first_test import write_first_test
    from harness.cli.validate.as_test import write_network_test

    shared = ("run", "elf", "function", "setup", *NAMES)
    of_network = [value for name, value in vars(arguments).items() if name not in shared]
    if arguments.function and all(value in (None, []) for value in of_network):
        print(write_first_test(arguments.elf, arguments.function, arguments.setup, emulator_options(arguments)))
    else:
        print(write_network_test(arguments))
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from harness.gate import storage, summary
    from harness.gate.judgement import has_other_inputs, judge

    baseline = storage.load(arguments.baseline, "baseline")
    results = storage.load(arguments.results, "results")
    now = {entry.key: entry for entry in results.entries}
    for old in baseline.entries:
        if old.key in now and has_other_inputs(old, now[old.key]):
            raise HarnessError(
                f"the two files hold different inputs for {old.key}; "
                f"make the second with pytest --mcu-baseline {arguments.baseline} --mcu-results FILE"
            )
    verdict = judge(baseline, results)
    print("\n".join(summary.as_markdown(verdict) if arguments.markdown else summary.as_table(verdict)))
    return int(bool(verdict.failures))


def _debug(arguments: argparse.Namespace) -> int:
    """Only the test knows how to set the firmware up and to call it, so this runs the test."""
    import pytest

    from harness.checks.saved import SavedFailures
    from harness.text import as_text

    module = arguments.failures.with_name(arguments.failures.name.replace(".failures.json", ".py"))
    saved = SavedFailures(module, "")
    entries = saved.entries()
    if not entries:
        raise HarnessError(f"there is no saved failure in {saved.path}; run pytest --mcu-gdb to stop at a new one")
    number = 1 if len(entries) == 1 and arguments.number is None else arguments.number
    if number not in range(1, len(entries) + 1):
        listed = "".join(f"\n{n:4}  {entry['test']}: {entry['reason']}" for n, entry in enumerate(entries, 1))
        raise HarnessError(f"add the number of one of the failures in {saved.path}:{as_text(listed.encode())}")
    options = ["--mcu-gdb", f"--mcu-gdb-saved={number - 1}", *arguments.options]
    status = int(pytest.main([*options, str(module.absolute())]))
    if status == pytest.ExitCode.OK:
        print("The test no longer fails on that input, so nothing was held.")
    elif status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise HarnessError(f"{module} has no test {entries[number - 1]['test']!r}; correct its name in {saved.path}")
    return status


def _boards(arguments: argparse.Namespace) -> int:
    from serial.tools import list_ports

    from harness.board.bench import read_bench
    from harness.board.serial_session import greet
    from harness.text import as_text

    ports = sorted(list_ports.comports())
    print("Ports:" if ports else "There are no serial ports.")
    for port in ports:
        usb = f", USB serial number {port.serial_number}" if port.serial_number else ""
        print(as_text(f"  {port.device}: {port.description}{usb}".encode()))
    path = arguments.bench or Path("bench.toml")
    if arguments.bench is None and not path.exists():
        print("There is no bench.toml here, so no board was asked.")
        return 0
    print(f"Boards in {path}:")
    problems = 0
    for entry in read_bench(path):
        if entry.is_stand_in:
            print(f"  {entry.name} ({entry.board}): a stand-in ({entry.port}), which starts with each test's image")
            continue
        if entry.is_probe:
            print(f"  {entry.name} ({entry.board}): behind a probe; not asked, since connecting would halt it")
            continue
        problem = greet(entry)
        problems += problem is not None
        print(f"  {entry.name} ({entry.board}): {problem or 'answers'}")
    return int(problems > 0)


def _agent(arguments: argparse.Namespace) -> int:
    print("\n".join(install_agent(arguments.folder, arguments.port)))
    print("Follow the comment at the top of the port, build, and try the image with:")
    print("  mcu-harness selftest CORE@PORT --firmware ELF")
    return 0


def _selftest(arguments: argparse.Namespace) -> int:
    from harness.board.places import is_behind_probe
    from harness.firmware.boards import platform_named

    options = [f"--mcu-target={arguments.target}", f"--mcu-bench={arguments.bench or 'bench.toml'}"]
    given = {name: value for name in ("paint_bytes", "baud", "boot") if (value := getattr(arguments, name)) is not None}
    if arguments.firmware:
        if not platform_named(arguments.target).kind.has_line:
            raise HarnessError(f"the emulator does not use the agent; name a port, as in {arguments.target}@COM3")
        options.append(f"--mcu-firmware={arguments.firmware}")
    elif given:
        raise HarnessError("--paint-bytes, --baud and --boot describe your own image; pass it as --firmware")
    tests = Path(__file__).with_name("selftest") / ("image.py" if arguments.firmware else "contract.py")
    if arguments.firmware and is_behind_probe(platform_named(arguments.target), arguments.bench or "bench.toml"):
        tests = tests.with_name("probe.py")
    alone = ["-c", os.devnull, f"--rootdir={tests.parent}", "--no-header", "--noconftest", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-x", "--tb=short", *alone, *options, str(tests)]
    return subprocess.run(command, env=os.environ | {"MCU_HARNESS_SELFTEST_OPTIONS": json.dumps(given)}).returncode
