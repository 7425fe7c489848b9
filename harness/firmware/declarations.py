"""Read from a struct's source whether it is packed, which DWARF does not record."""

import enum
import re
from collections.abc import Iterator
from pathlib import Path

_PACKED = re.compile(r"\(\(.*\bpacked\b|gnu::packed|\b__packed|\b__PACKED|\bPACKED\b")  # with the usual macros
_MOST_LINES = 1000  # of a declaration
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")

# What stands for a pair of braces with all between them. The second is for those that hold something packed.
_BODY = "@"
_BODY_WITH_PACKING = "@ with packing()"

_DECLARATOR = r"[\s*]*\w+\s*(\[\w*\]\s*)*"
_WITHOUT_ATTRIBUTES = re.compile(
    rf"\s*(?P<typedef>typedef\s+)?(struct|class|union)\s*\w*\s*(final\s*)?(:[^@(]*)?{_BODY}\s*"
    rf"(?P<declarators>({_DECLARATOR}(,{_DECLARATOR})*)?)"
)


class Packing(enum.Enum):
    """What a declaration says of its struct."""

    PACKED = enum.auto()
    UNPACKED = enum.auto()
    UNKNOWN = enum.auto()  # the file is missing, or the declaration has something that may be a macro for packing


def declared_packing(path: Path, line: int, name: str) -> Packing:
    """Look at the declaration of a struct that starts on a line. `name` is empty if the struct has none."""
    try:
        lines = path.read_text(errors="replace").split("\n") if path.is_file() else []
    except OSError:
        return Packing.UNKNOWN
    text = _COMMENT.sub("", "\n".join(lines[line - 1 :][:_MOST_LINES]))
    naming = rf"(struct|class|union|STRUCT)\b.*\b{re.escape(name)}\s*(final\s*)?[{_BODY}:]" if name else _BODY
    # Several declarations may share the line, and those without a name cannot be told apart.
    answers = {_packing_of(each) for each in _declarations_on_first_line(text) if re.search(naming, each)}
    return answers.pop() if len(answers) == 1 else Packing.UNKNOWN


def _packing_of(declaration: str) -> Packing:
    if _PACKED.search(declaration):
        return Packing.PACKED
    plain = _WITHOUT_ATTRIBUTES.fullmatch(declaration)
    if plain is None:
        return Packing.UNKNOWN
    # In `struct s {...} TIGHT;`, the last word is a variable or a macro.
    may_be_macro = not plain["typedef"] and re.match(r"_|[A-Z]", plain["declarators"])
    return Packing.UNKNOWN if may_be_macro else Packing.UNPACKED


def _declarations_on_first_line(text: str) -> Iterator[str]:
    """Yield the text up to each semicolon outside braces, with a mark in place of each body."""
    first_line_end = len(text.partition("\n")[0])
    declaration = ""
    depth = 0
    start = 0  # of the text that has not been added to the declaration yet
    for token in re.finditer(r"[{};]", text):
        passed = text[start : token.start()]
        if token[0] == "{":
            depth += 1
            if depth == 1:
                declaration += passed
                start = token.end()
        elif token[0] == "}" and depth:
            depth -= 1
            if depth == 0:
                declaration += _BODY_WITH_PACKING if _PACKED.search(passed) else _BODY
                start = token.end()
        elif depth == 0:
            yield declaration + passed
            declaration = ""
            start = token.end()
            if not text[start:first_line_end].strip():
                return
