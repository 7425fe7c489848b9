"""The command line that `validate` and `init` share. Every command loads this module, so it imports nothing slow."""

import argparse
from pathlib import Path
from typing import Any

from harness.cli.values import add_repeatable, expecting, integers, names, two


def add_network_options(command: argparse.ArgumentParser) -> None:
    """Add the options that say what the firmware is, and what to check it against."""
    command.add_argument("elf", type=Path, metavar="ELF", help="the firmware image, built with -g")
    command.add_argument("function", nargs="?", metavar="FUNCTION", help="the one to test; none for TFLite Micro")
    add_repeatable(command, "--setup", "FUNCTION", "call this first; repeatable")
    _add_groups(command)


def describes_a_network(asked: argparse.Namespace) -> bool:
    """Return whether any option was given that only the checks of a network have a use for."""
    groups = argparse.ArgumentParser()
    _add_groups(groups)
    return any(getattr(asked, name) != default for name, default in vars(groups.parse_args([])).items())


def given(asked: argparse.Namespace, *options: str) -> dict[str, Any]:
    """Return those of the named options that were given, with their values."""
    return {name: value for name in options if (value := getattr(asked, name)) is not None}


def _add_groups(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the network")
    add_repeatable(group, "--reference", "FILE", "a .tflite or .onnx model; twice for an integer and a float one", Path)
    add_repeatable(group, "--state", "VARIABLE", "a variable that is meant to outlast a prediction; repeatable")
    group.add_argument("--atol", type=float, metavar="X", help="allow this error in the outputs, and any in the layers")
    group.add_argument("--range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the bounds of the raw inputs")
    group.add_argument("--interpreter", metavar="EXPRESSION", help="the TFLite Micro interpreter, if there are several")

    group = command.add_argument_group("a data set and its statistics")
    add_repeatable(group, "--data", "PATH", "a file, a folder or a quoted pattern; one for each input")
    group.add_argument("--classes", type=names, metavar="A,B", help="the folders' names, in the order of the outputs")
    group.add_argument("--channel", type=int, metavar="N", help="the channel to read of each sound or image")
    group.add_argument("--hop", type=int, metavar="SAMPLES", help="the step from one window of a sound to the next")
    group.add_argument("--sample-rate", type=int, metavar="HZ", help="refuse sounds that have another rate")
    limit = "a limit such as min_recall=0.9; repeatable (default: min_snr_db=10)"
    add_repeatable(group, "--limit", "NAME=VALUE", limit, two("=", str, float))
    group.add_argument("--threshold", type=float, metavar="X", help="count false accepts and rejects at this output")
    group.add_argument(
        "--background", type=expecting("N,N", integers), metavar="N,N", help="the classes that are no detection"
    )

    group = command.add_argument_group("a FUNCTION, where its reference does not tell")
    add_repeatable(group, "--input-shape", "N,N", "the shape in the firmware; one for each input", integers)
    for side in ("input", "output"):
        add_repeatable(
            group, f"--{side}-quantisation", "SCALE,ZERO_POINT", f"one for each {side}", two(",", float, int)
        )
    layer = "a layer's function and where its result lies; one for each, in the order of the calls"
    add_repeatable(group, "--layer", "FUNCTION=BUFFER", layer, two("=", str, str))
