"""Each page of the manual opens with an example, which prints what the page shows.

The example is all that stands before the page's first section. A block whose first line is a comment that names a file
is that file. In a console block, "$ " starts a command, and "..." in the output stands for any text.
"""

import contextlib
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import dense_network
import pytest
from folders import ROOT

import harness

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_NEXT = "--- next command ---"


def opening_of(page):
    return page.read_text().partition("\n## ")[0]


def write_files(opening):
    for text, name in re.findall(r"```\w+\n((?:/\*|//|#) ([\w.]+\.\w+)(?: \*/)?\n.*?)```", opening, re.DOTALL):
        Path(name).write_text(text)


def session_of(opening):
    """Each command, with the output that the page shows for it."""
    console = "".join(re.findall(r"```console\n(.*?)```", opening, re.DOTALL))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", console, re.MULTILINE)


def outputs_of(commands):
    if len(commands) == 1 and (script := re.fullmatch(r"python (\w+\.py)", commands[0])):
        with contextlib.redirect_stdout(io.StringIO()) as printed:  # in this process, which saves the imports
            runpy.run_path(script[1])
        return [printed.getvalue()]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "CI"))}
    done = subprocess.run(
        ["bash", "-c", f"\necho '{_NEXT}'\n".join(commands)],
        env=environment | {"PATH": path, "COLUMNS": "100", "TQDM_DISABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return done.stdout.split(f"{_NEXT}\n")


def matches(shown, printed):
    pattern = "".join(
        r"(?:.*\n)*?" if line.strip() == "..." else ".*".join(map(re.escape, line.split("..."))) + r" *\n"
        for line in shown.splitlines()
    )
    return re.fullmatch(pattern, printed) is not None


def provide_images(page, compile_text):
    """Two pages start from an image that is too long to print."""
    if page.stem == "interrupts":
        node = ROOT / "fixtures" / "sensor_task" / "firmware" / "node.c"
        shutil.copy(harness.build(node, "cortex-m4", linker_script=node.with_suffix(".ld")), "node.elf")
    if page.stem == "networks":
        shutil.copy(dense_network.firmware(compile_text, fault=1), "app.elf")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_opening_example_prints_what_the_page_shows(page, tmp_path, monkeypatch, compile_text):
    opening = opening_of(page)
    for program in ("arm-none-eabi-gcc", "qemu-system-arm", "gdb-multiarch"):
        if program.removesuffix("-gcc") in opening and not shutil.which(program):
            pytest.skip(f"needs {program}")
    session = session_of(opening)
    assert any(shown.strip(". \n") for _, shown in session), "the page opens with no example that prints anything"
    monkeypatch.chdir(tmp_path)
    write_files(opening)
    provide_images(page, compile_text)
    outputs = outputs_of([command for command, _ in session])
    for (command, shown), printed in zip(session, outputs, strict=True):
        assert matches(shown, printed), f"$ {command}\n{printed}"


@pytest.mark.parametrize(
    ("shown", "printed", "is_match"),
    [
        ("a 1\n", "a 1\n", True),
        ("a 1\n", "a 12\n", False),
        ("a 1\n", "a 1\nb\n", False),
        ("a ...s\n", "a 0.3s\n", True),
        ("...\nb\n...\n", "a\nb\n", True),
        ("...\nb\n...\na\n", "a\nb\n", False),
    ],
)
def test_only_dots_stand_for_other_text(shown, printed, is_match):
    assert matches(shown, printed) == is_match
