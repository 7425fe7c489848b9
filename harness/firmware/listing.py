"""What `mcu-harness inspect` shows of an image."""

from collections import Counter
from collections.abc import Iterator

from harness.errors import HarnessError
from harness.firmware.chips import suggested
from harness.firmware.image import Image
from harness.firmware.symbols import Symbol

_CALLABLE = "Callable"
_UNTYPED = "Callable if you state the types"
_REFUSED = "Not callable"


def listing(image: Image, text: str) -> Iterator[str]:
    """Yield the lines of the listing: the image's core and sizes, and then the functions with `text` in their name."""
    yield from _summary(image)
    functions = {(each.source_name, each.address): each for each in image.symbols if each.is_code and each.size}
    sharing = Counter(name for name, _ in functions)
    chosen = [symbol for (name, _), symbol in sorted(functions.items()) if text.lower() in name.lower()]
    if not chosen:
        raise HarnessError(f"no function of {image.name} has {text!r} in its name")
    groups: dict[str, list[str]] = {_CALLABLE: [], _UNTYPED: [], _REFUSED: []}
    for symbol in chosen:
        group, description = _describe(image, symbol, shares_name=sharing[symbol.source_name] > 1)
        groups[group].append(f"{symbol.size:>7,}  {description}")
    for title, lines in groups.items():
        if lines:
            yield from ["", f"{title} ({len(lines):,}), with their bytes of code:", *lines]


def _summary(image: Image) -> Iterator[str]:
    try:
        core = image.architecture.core().name
    except HarnessError as error:
        core = f"not for the emulator: {error}"
    yield f"image  {image.name}, SHA-256 {image.sha256}"
    yield f"core   {core}, hard float" if image.architecture.is_hard_float else f"core   {core}"
    if names := suggested(image):
        yield f"chip   {' or '.join(names)}, by its paths and symbols; name it with --mcu-target for that chip's cycles"
    yield f"flash  {image.flash_bytes:,} bytes"
    reserved = f"; {image.stack_reserved:,} are reserved for the stack" if image.stack_reserved else ""
    yield f"RAM    {image.ram_bytes:,} bytes{reserved}"


def _describe(image: Image, symbol: Symbol, shares_name: bool) -> tuple[str, str]:
    """Return the group in which a function is listed, and its text."""
    signature = image.signature(symbol)
    if signature and signature.obstacle:
        return _REFUSED, f"{symbol.display_name} {signature.obstacle.reason}"
    if symbol.suffix:
        return _REFUSED, f"{symbol.display_name} is a compiler's clone"
    name = f"{symbol.file}:{symbol.source_name}" if shares_name and symbol.file else symbol.source_name
    if signature is None or signature.parameters is None:
        return _UNTYPED, name
    return _CALLABLE, signature.spell(name)
