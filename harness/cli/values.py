"""Read the values of options from their text, and tell the user the right form when one is wrong."""

import argparse
from collections.abc import Callable
from typing import Any


def add_repeatable(group: Any, flag: str, form: str, text: str, read: Callable[[str], Any] = str, **more: Any) -> None:
    """Add an option whose values make a list. `read` turns a text of the `form` into one of them."""
    group.add_argument(flag, action="append", default=[], type=expecting(form, read), metavar=form, help=text, **more)


def expecting(form: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return `read` as a type for argparse, whose error shows the right form."""

    def checked(text: str) -> Any:
        try:
            return read(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}") from None

    return checked


def two(separator: str, first: Callable[[str], Any], second: Callable[[str], Any]) -> Callable[[str], tuple[Any, Any]]:
    """Return a reader of two values with a separator between them. The first may hold the separator too."""

    def read(text: str) -> tuple[Any, Any]:
        before, after = text.rsplit(separator, 1)
        return first(before.strip()), second(after.strip())

    return read


def number(text: str) -> int:
    """Read an integer in decimal, or in the base that a prefix such as 0x gives."""
    return int(text, 0)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def integers(text: str) -> list[int]:
    return list(map(int, names(text)))
