"""The values that let a struct outlive the call that filled it. `instances` makes them, and `binding` takes them."""

from dataclasses import dataclass
from typing import Any, Self

from harness.firmware.types import VOID, CType


@dataclass(eq=False)
class Kept:
    """The contents of a buffer that outlives its call, because an `Instance` is in it or points into it."""

    data: bytes = b""
    read_only: bool = False
    instance: "Instance | None" = None  # the one that is in it
    type: CType = VOID  # of that instance


class Instance(dict[str, Any]):
    """A struct that a call has filled, and that points into that call's buffers. Later calls bring it up to date."""

    def __init__(self, fields: dict[str, Any], kept: Kept, ctype: CType) -> None:
        super().__init__(fields)
        self.kept = kept
        kept.instance = self
        kept.type = ctype


class Pointer(int):
    """An address from an earlier call. It stands for a place in a kept buffer, wherever that lies in a later call."""

    kept: Kept
    offset: int  # in bytes, from the start of that buffer

    def __new__(cls, address: int, kept: Kept | None = None, offset: int = 0) -> Self:
        """The defaults are for `copy`, which sets the attributes afterwards."""
        pointer = super().__new__(cls, address)
        pointer.kept = kept or Kept()
        pointer.offset = offset
        return pointer
