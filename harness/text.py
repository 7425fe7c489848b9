"""Make what a device has printed safe to show."""


def as_text(data: bytes | bytearray) -> str:
    """A device's output, with nothing in it that a terminal would act on."""
    text = data.decode(errors="replace").replace("\r\n", "\n")
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)
