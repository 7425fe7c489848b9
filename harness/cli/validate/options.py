"""The command line that `validate` and `init` share. It imports nothing slow, since every command loads it."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_network_options(command: argparse.ArgumentParser) -> None:
    """Add the options that say what the network is, and what to check it against."""
    command.add_argument("elf", type=Path, metavar="ELF")
    command.add_argument("function", nargs="?", metavar="FUNCTION", help="leave it out for TFLite Micro")

    def repeatable(group: Any, name: str, metavar: str, text: str, kind: Callable[[str], Any] = str) -> None:
        group.add_argument(name, action="append", default=[], type=kind, metavar=metavar, help=text)

    repeatable(command, "--setup", "FUNCTION", "call this first; repeatable")
    repeatable(
        command, "--reference", "FILE", "a .tflite or .onnx model; repeat it for an integer and a float one", Path
    )
    repeatable(command, "--data", "PATH", "a file, a folder or a quoted pattern; one for each input")
    repeatable(command, "--limit", "NAME=VALUE", "of the statistics; repeatable (default: min_snr_db=10)", limit)
    repeatable(command, "--state", "VARIABLE", "one that the firmware is meant to remember; repeatable")
    command.add_argument("--atol", type=float, metavar="X", help="the error that the search allows")
    command.add_argument("--range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of the raw inputs")
    command.add_argument("--interpreter", metavar="EXPRESSION", help="which one, if the image has several")

    data = command.add_argument_group("data")
    data.add_argument("--classes", type=names, metavar="A,B", help="the folders' names, in the order of the outputs")
    data.add_argument("--channel", type=int, metavar="N", help="the one to read of each sound or image")
    data.add_argument("--hop", type=int, metavar="SAMPLES", help="from one window's start to the next")
    data.add_argument("--sample-rate", type=int, metavar="HZ", help="refuse sounds with another")
    data.add_argument("--threshold", type=float, metavar="X", help="count false accepts and rejects at this value")
    data.add_argument("--background", type=integers, metavar="N,N", help="the classes that are no detection")

    function = command.add_argument_group("with a FUNCTION, where the reference does not tell")
    repeatable(function, "--input-shape", "N,N", "as the firmware lays it out; one for each input", integers)
    for side in ("input", "output"):
        repeatable(function, f"--{side}-quantisation", "SCALE,ZERO_POINT", f"one for each {side}", quantisation)
    repeatable(function, "--layer", "FUNCTION=BUFFER", "one for each layer, in the order of the calls", layer)


# argparse puts the names of these functions in its messages, as in "invalid limit value".
def limit(text: str) -> tuple[str, float]:
    name, value = text.split("=")
    return name.strip(), float(value)


def layer(text: str) -> tuple[str, str]:
    function, buffer = names(text.replace("=", ","))
    return function, buffer


def quantisation(text: str) -> tuple[float, int]:
    scale, zero_point = text.split(",")
    return float(scale), int(zero_point)


def integers(text: str) -> list[int]:
    return list(map(int, names(text)))


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
