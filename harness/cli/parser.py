"""The command line of mcu-harness: its commands, their options and their help."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.cli import commands
from harness.cli.emulator_options import add_emulator_options
from harness.cli.validate.options import add_network_options


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    """Return what a command line asks for. Its `run` is the function of `commands` that does it."""
    parser = argparse.ArgumentParser(
        prog="mcu-harness",
        description="Look into firmware, validate networks, compare releases, and look after boards.",
        epilog="Each command has its own --help. The exit status is 1 if the firmware fails, and 2 for other errors.",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", dest="command")

    def add(run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(run.__name__, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(run=run)
        return command

    _inspect(add(commands.inspect, "show an image's core, sizes and callable functions"))
    _init(add(commands.init, "write a first test of a function or a network; no file is overwritten"))
    _validate(add(commands.validate, "check a network against its model files, layer by layer"))
    _compare(add(commands.compare, "judge the results of a gated run against a baseline"))
    _debug(add(commands.debug, "hold the emulator at a saved failure, for GDB to attach"))
    _add_bench(add(commands.boards, "list serial ports, and ask the bench's boards whether they answer"))
    _agent(add(commands.agent, "copy the agent and a port into a project; no file is overwritten"))
    _selftest(add(commands.selftest, "test a board and its port, or the agent in your own image"))

    asked, others = parser.parse_known_args(words)
    if asked.command is None:
        parser.exit(2, parser.format_help())
    if others and asked.run is not commands.debug:
        subparsers.choices[asked.command].error(f"unrecognized arguments: {' '.join(others)}")
    asked.pytest_options = others
    return asked


def _inspect(command: argparse.ArgumentParser) -> None:
    command.add_argument("elf", type=Path, metavar="ELF", help="the firmware image")
    command.add_argument(
        "text", nargs="?", default="", metavar="TEXT", help="list only functions with this in the name"
    )


def _init(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s ELF [FUNCTION] [options]"
    command.epilog = (
        "A FUNCTION alone gets a test of its cycles and its stack. With --reference, or for TFLite Micro, the test "
        "also has the checks of `validate`. It is written to the working directory."
    )
    add_network_options(command)
    add_emulator_options(command)


def _validate(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s ELF [FUNCTION] [options]"
    command.epilog = (
        "For TFLite Micro, the ELF is enough. For another runtime, name the FUNCTION that makes a prediction, and "
        "give --reference."
    )
    add_network_options(command)
    group = command.add_argument_group("the run")
    group.add_argument("--target", metavar="BOARD[@WHERE]", help="where to run it (default: the emulator)")
    group.add_argument("--report", type=Path, metavar="FILE", help="write an HTML report")
    group.add_argument("--seed", type=int, metavar="N", help="repeat the search that printed this seed")
    group.add_argument("--effort", type=float, default=1, metavar="X", help="search X times as long (default: 1)")
    _add_bench(command)
    add_emulator_options(command)


def _compare(command: argparse.ArgumentParser) -> None:
    command.add_argument("baseline", type=Path, metavar="BASELINE", help="the file from pytest --mcu-save-baseline")
    command.add_argument("results", type=Path, metavar="RESULTS", help="the file from pytest --mcu-results")
    command.add_argument("--markdown", action="store_true", help="write Markdown, as for a pull request")


def _debug(command: argparse.ArgumentParser) -> None:
    command.epilog = "Options for pytest, such as --mcu-firmware, go last, each as --name=value."
    command.add_argument("failures", type=Path, metavar="FILE", help="a test module, or its .failures.json")
    command.add_argument("number", type=int, nargs="?", metavar="N", help="which of its failures, if it has several")


def _agent(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="FOLDER", help="where the project keeps its sources")
    command.add_argument("--port", default="blank", metavar="KIND", help="blank (the default), stm32-hal or arduino")


def _selftest(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", metavar="BOARD@WHERE", help="such as cortex-m4@/dev/ttyACM0")
    command.add_argument("--firmware", type=Path, metavar="ELF", help="your own image, with the agent or for a probe")
    command.add_argument(
        "--paint-bytes", type=int, metavar="N", help="how much of that image's stack the agent may paint"
    )
    command.add_argument(
        "--baud", type=int, metavar="N", help="that image's baud rate (default: the board's, or 115200)"
    )
    command.add_argument("--boot", metavar="PLACE", help="where a probe is to stop that image (default: main)")
    _add_bench(command)


def _add_bench(command: argparse.ArgumentParser) -> None:
    command.add_argument("--bench", type=Path, metavar="FILE", help="the file that lists boards (default: bench.toml)")
