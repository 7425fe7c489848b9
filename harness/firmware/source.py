"""The text of the source files that an image was built from, where they are at hand."""

import linecache
import re

from harness.firmware.lines import Line

_ASSIGNMENT = r"\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=))"  # `=`, `+=` and their like, but not `==`
_ASSIGNED = re.compile(rf"(?<![\w.>*])(\w+){_ASSIGNMENT}")
_STORED_THROUGH = re.compile(rf"(?<![\w.>\]])(?:(\w+)\s*\[[^;=]*\]|\*\s*(\w+)\s*\+\+){_ASSIGNMENT}")


def text_of(line: Line) -> str:
    """Return a line's text with single spaces and no indentation, or "" if the file is missing."""
    linecache.checkcache(line.path)
    return " ".join(linecache.getline(line.path, line.number).split())


def code_of(line: Line) -> str:
    """Return a line's text without its comments."""
    return re.sub(r"//.*|/\*.*?(\*/|$)", "", text_of(line))


def assigned_in(code: str) -> list[str]:
    """Return the names of the plain variables that some C code assigns to."""
    return _ASSIGNED.findall(code)


def stored_through(code: str) -> list[str]:
    """Return the names of the arrays and pointers that some C code assigns through, as in `a[i] = 0` and `*p++ = 0`."""
    return [array or pointer for array, pointer in _STORED_THROUGH.findall(code)]
