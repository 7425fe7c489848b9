"""Take addresses out of the values that the gate compares, since any rebuild may move them."""

from typing import Any

import numpy as np

from harness.calling.packing import innermost
from harness.errors import HarnessError
from harness.firmware.dwarf import Signature
from harness.firmware.image import Image
from harness.firmware.types import CType, TypeKind
from harness.target.target import Target

_REGION_BITS = 24  # a chip's memories lie at least 16 MiB apart


def without_addresses(value: Any, ctype: CType | None) -> Any:
    """Return a value of a C type, or a batch of them, with each pointer replaced by whether it points anywhere."""
    if ctype is None:
        return value
    if innermost(ctype)[0].kind is TypeKind.POINTER and isinstance(value, int | np.integer | np.ndarray):
        return value != 0
    if ctype.kind is TypeKind.ARRAY and isinstance(value, list):
        return [without_addresses(item, ctype.target) for item in value]
    if ctype.kind is TypeKind.STRUCT and isinstance(value, dict):
        types = {name: field.type for name, field in ctype.complete.fields.items()}
        return {name: without_addresses(inner, types.get(name)) for name, inner in value.items()}
    return value


def passed_without_addresses(value: Any, parameter: CType | None) -> Any:
    """Return an argument or an Output without its addresses.

    A number that is passed for a pointer is an address. Anything else is the data that the pointer is to point at.
    """
    if parameter is not None and parameter.kind is TypeKind.POINTER and not isinstance(value, int | np.integer):
        return without_addresses(value, parameter.target)
    return without_addresses(value, parameter)


def may_be_address(image: Image, value: Any) -> bool:
    """Return whether a number is an integer in the region of one of an image's sections, as a handle may be.

    The lowest region does not count, since all small numbers lie there.
    """
    region = int(value) >> _REGION_BITS if isinstance(value, np.integer) else 0
    return region > 0 and any(section.address >> _REGION_BITS == region for section in image.sections)


def signature_of(image: Image | None, function: str) -> Signature | None:
    """Return a function's signature, or None if the debug information does not give one."""
    try:
        return image.function(function).signature if image else None
    except HarnessError:  # a model's name need not be a function's
        return None


def type_of(target: Target, expression: str) -> CType:
    """Return the type of a C expression, such as one that a test has read."""
    with target.lock:
        return target.expressions().place(expression).type
