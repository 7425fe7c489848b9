"""Small helpers for the text that users read."""


def as_text(data: bytes | bytearray) -> str:
    """Decode a device's output, with nothing in it that a terminal would act on."""
    text = data.decode(errors="replace").replace("\r\n", "\n")
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 check" and "2 checks"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
