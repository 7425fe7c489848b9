"""C, C++ and Rust types, read from DWARF as far as they are asked about."""

import enum
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from elftools.dwarf.dwarf_expr import DWARFExprParser

from harness.errors import HarnessError
from harness.firmware.declarations import Packing, declared_packing
from harness.firmware.units import Language, Units, language_of, name_of, own, reading, source_paths, type_of

_QUALIFIERS = {f"DW_TAG_{name}" for name in ("typedef", "const_type", "volatile_type", "restrict_type", "atomic_type")}
_POINTERS = {"DW_TAG_pointer_type": "*", "DW_TAG_reference_type": "&", "DW_TAG_rvalue_reference_type": "&&"}
_RECORDS = {"DW_TAG_structure_type": "struct", "DW_TAG_class_type": "class", "DW_TAG_union_type": "union"}
_NUMPY_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # by DW_ATE_*
_DW_CC_PASS_BY_REFERENCE = 4
_DW_DEFAULTED_IN_CLASS = 1


class MissingFields(HarnessError):
    """The debug information declares a struct, and no unit describes it."""

    ADVICE = "build its source with -g"
    reason = ""


class TypeKind(enum.Enum):
    """The sorts of type that the harness tells apart."""

    VOID = enum.auto()
    NUMBER = enum.auto()  # or an enum or a bool
    POINTER = enum.auto()  # or a reference
    ARRAY = enum.auto()
    STRUCT = enum.auto()  # or a class or a union
    OTHER = enum.auto()  # known only by its size


@dataclass(frozen=True)
class Field:
    """A member of a struct."""

    name: str
    type: "CType"
    first_bit: int  # from the start of the struct
    bits: int = 0  # of a bit-field; 0 for any other
    alignment: int = 0  # in bytes, where the source asks for one

    @property
    def offset(self) -> int:
        """The byte in which the field starts."""
        return self.first_bit // 8

    @property
    def end_bit(self) -> int:
        return self.first_bit + (self.bits or 8 * self.type.size)

    @property
    def nbytes(self) -> int:
        """The number of bytes that hold any of its bits."""
        return (self.end_bit + 7) // 8 - self.offset

    def overlaps(self, other: "Field") -> bool:
        return other.first_bit < self.end_bit and self.first_bit < other.end_bit


@dataclass(frozen=True, eq=False)
class CType:
    """A type of the firmware. What it points at and what it holds are read when they are first asked for."""

    name: str  # as the source spells it, with typedefs
    kind: TypeKind
    size: int = 0  # in bytes; 0 if unknown
    dtype: np.dtype[Any] | None = None  # of a number or a pointer
    const: bool = False
    count: int | None = None  # of an array's items, if that is declared
    item: "CType | None" = None  # of an array
    entry: Any = None  # its DWARF entry, without typedefs and qualifiers
    units: Units | None = None
    packed: bool = False  # of a struct that a function is seen to take as packed, though its layout does not show it

    @cached_property
    def target(self) -> "CType":
        """What a pointer points at, or an array holds."""
        if self.item or self.entry is None:
            return self.item or VOID
        return self._read(type_of(self.entry))

    @cached_property
    def element(self) -> np.dtype[Any] | None:
        """The type of the numbers in or behind this type, through any dimensions. Plain char is any bytes, so None."""
        inner = self.target if self.kind in (TypeKind.POINTER, TypeKind.ARRAY) else self
        while inner.kind is TypeKind.ARRAY:
            inner = inner.target
        return inner.dtype if inner.kind is TypeKind.NUMBER and inner.bare_name != "char" else None

    @cached_property
    def bare_name(self) -> str:
        """The name behind typedefs and qualifiers, which is empty for an anonymous struct."""
        return name_of(self.entry) if self.entry else self.name

    @property
    def is_reference(self) -> bool:
        return self.entry is not None and "reference" in self.entry.tag

    @property
    def is_incomplete(self) -> bool:
        """Whether it is a struct that its own unit only declares."""
        return self.kind is TypeKind.STRUCT and bool(own(self.entry, "DW_AT_declaration"))

    @property
    def stated_alignment(self) -> int | None:
        """The alignment in bytes that DWARF states for the type, as it does after `alignas`."""
        return own(self.entry, "DW_AT_alignment") if self.entry else None

    @cached_property
    def enumerators(self) -> dict[str, int]:
        """An enum's values by name, as its type holds them. DWARF may give a negative one as unsigned."""
        children = self.entry.iter_children() if self.entry and self.kind is TypeKind.NUMBER else ()
        stated = {name_of(c): own(c, "DW_AT_const_value") for c in children if c.tag == "DW_TAG_enumerator"}
        return {name: int(np.array(value % 2**64, np.uint64).astype(self.dtype)) for name, value in stated.items()}

    @cached_property
    def complete(self) -> "CType":
        """The type itself, or for an incomplete struct, the description that another unit has of it."""
        if not self.is_incomplete:
            return self
        with reading(self._units.path):
            for unit in self._units.naming(self.bare_name):
                for entry in self._units.declared(unit):
                    if entry.tag in _RECORDS and name_of(entry) == self.bare_name and own(entry, "DW_AT_byte_size"):
                        return replace(self, size=own(entry, "DW_AT_byte_size"), entry=entry)
        reason = f"the debug information does not list the fields of {self.name}"
        error = MissingFields(f"{reason}; {MissingFields.ADVICE}")
        error.reason = reason
        raise error

    @cached_property
    def bases(self) -> list[tuple["CType", int]]:
        """A class's bases, and theirs, with their offsets. Virtual ones have no fixed offset and are left out."""
        found = []
        for member in self._members("DW_TAG_inheritance"):
            base = self._read(type_of(member))
            offset = _offset(member)
            if offset is not None:
                found += [(base, offset), *((ancestor, offset + more) for ancestor, more in base.bases)]
        return found

    @cached_property
    def fields(self) -> dict[str, Field]:
        """A struct's fields by name, with those of its base classes and anonymous members."""
        found = []
        for member in self._members("DW_TAG_member", "DW_TAG_inheritance"):
            ctype = self._read(type_of(member))
            offset = _offset(member)
            if offset is None or own(member, "DW_AT_declaration"):  # a virtual base, or a static member
                continue
            bits = own(member, "DW_AT_bit_size") or 0
            first_bit = 8 * offset + _bit_offset(member, ctype, bits)
            if name := name_of(member):
                found.append(Field(name, ctype, first_bit, bits, own(member, "DW_AT_alignment") or 0))
            elif ctype.kind is TypeKind.STRUCT:
                found += [replace(inner, first_bit=first_bit + inner.first_bit) for inner in ctype.fields.values()]
        return {field.name: field for field in found}

    @cached_property
    def alignment(self) -> int:
        """The natural alignment in bytes. DWARF does not mark a packed struct, but mostly its layout gives it away."""
        if self.kind is TypeKind.ARRAY:
            return self.target.alignment
        if self.kind is not TypeKind.STRUCT:
            return self.size or 1
        if self.packed:
            return 1
        wanted = [(field, field.alignment or field.type.alignment) for field in self.fields.values()]
        most = max((alignment for _, alignment in wanted), default=1)
        has_misaligned_field = any(field.offset % alignment for field, alignment in wanted if not field.bits)
        if self.size % most or has_misaligned_field:
            return 1
        if most < 8:  # below that, packing does not change how it is passed
            return most
        if self._declared_packing is Packing.PACKED:
            return 1
        # Clang states the alignment that `#pragma pack` leaves, but nothing for the attribute.
        return min(most, self.complete.stated_alignment or most)

    @cached_property
    def is_declared_unpacked(self) -> bool:
        """Whether the sources confirm an alignment of 8, which may come from a struct within this one."""
        if self.kind is TypeKind.ARRAY:
            return self.target.is_declared_unpacked
        if self.kind is not TypeKind.STRUCT:
            return True
        aligning = [field for field in self.fields.values() if field.alignment >= 8 or field.type.alignment >= 8]
        is_aligned_inside = any(field.alignment >= 8 or field.type.is_declared_unpacked for field in aligning)
        return is_aligned_inside and self._declared_packing is Packing.UNPACKED

    @cached_property
    def float_bytes(self) -> int:
        """4 if the type is made of floats alone, 8 if of doubles alone, 2 if of half floats, and otherwise 0."""
        if self.kind is TypeKind.STRUCT:
            fields = self.fields.values()
            sizes = {field.type.float_bytes for field in fields}
            words = {offset for field in fields for offset in range(field.offset, field.offset + field.type.size, 4)}
            has_padding = 4 * len(words) != self.size
            return sizes.pop() if len(sizes) == 1 and not has_padding else 0
        if self.kind is TypeKind.ARRAY:
            return self.target.float_bytes
        return self.size if self.dtype is not None and self.dtype.kind == "f" else 0

    @property
    def fits_fpu(self) -> bool:
        """Whether it is up to four floats or doubles, which Arm's hard-float ABI passes in FPU registers."""
        return 0 < self.size <= 4 * self.float_bytes

    @cached_property
    def is_plain(self) -> bool:
        """Whether it can be passed by value as its bytes. C++ passes by reference what has to be constructed."""
        if self.kind is TypeKind.ARRAY:
            return self.target.is_plain
        if self.kind is not TypeKind.STRUCT:
            return self.kind in (TypeKind.NUMBER, TypeKind.POINTER)
        if (convention := own(self.complete.entry, "DW_AT_calling_convention")) is not None:  # Clang states it
            return bool(convention != _DW_CC_PASS_BY_REFERENCE)
        is_virtual = any(name.startswith("_vptr") for name in self.fields)
        if is_virtual or any(map(self._copies_or_destroys, self._members("DW_TAG_subprogram"))):
            return False
        parts = [field.type for field in self.fields.values()] + [base for base, _ in self.bases]
        return all(part.is_plain or part.kind is TypeKind.OTHER for part in parts)

    def _copies_or_destroys(self, method: Any) -> bool:
        """Whether a method is a destructor, or a constructor that copies or moves, which the user has written."""
        if own(method, "DW_AT_artificial") or own(method, "DW_AT_defaulted") == _DW_DEFAULTED_IN_CLASS:
            return False
        class_name = self.bare_name.partition("<")[0]
        if name_of(method) != class_name:
            return name_of(method) == f"~{class_name}"
        parameters = [child for child in method.iter_children() if child.tag == "DW_TAG_formal_parameter"]
        if len(parameters) < 2:  # the first is `this`
            return False
        source = self._read(type_of(parameters[1]))
        return source.is_reference and source.target.bare_name == self.bare_name

    @cached_property
    def _declared_packing(self) -> Packing:
        entry = self.complete.entry
        with reading(self._units.path):
            if language_of(entry.cu) is Language.RUST:  # rustc states every alignment, so none is hidden
                return Packing.UNPACKED
            path = Path(source_paths(entry.cu).get(own(entry, "DW_AT_decl_file"), ""))
        return declared_packing(path, own(entry, "DW_AT_decl_line") or 1, self.bare_name)

    @property
    def _units(self) -> Units:
        assert self.units is not None  # only types that were not read from DWARF lack them, and those have no parts
        return self.units

    def _members(self, *tags: str) -> list[Any]:
        with reading(self._units.path):
            return [child for child in self.complete.entry.iter_children() if child.tag in tags]

    def _read(self, entry: Any) -> "CType":
        with reading(self._units.path):
            return read_type(entry, self._units)


VOID = CType("void", TypeKind.VOID)


def number(dtype: np.dtype[Any], name: str = "") -> CType:
    """Return the C type of a NumPy number."""
    return CType(name or str(dtype), TypeKind.NUMBER, dtype.itemsize, dtype)


def read_type(entry: Any, units: Units) -> CType:
    """Return the type that a DWARF entry describes. None stands for void."""
    name = _spelling(entry)
    const = False
    while entry is not None and entry.tag in _QUALIFIERS:
        const |= entry.tag == "DW_TAG_const_type"
        entry = type_of(entry)
    if entry is None:
        return replace(VOID, const=True) if const else VOID
    found = CType(name, TypeKind.OTHER, own(entry, "DW_AT_byte_size") or 0, const=const, entry=entry, units=units)
    if entry.tag in _POINTERS:
        size = found.size or entry.cu["address_size"]
        return replace(found, kind=TypeKind.POINTER, size=size, dtype=np.dtype(f"u{size}"))
    if entry.tag in _RECORDS:
        is_rust = language_of(entry.cu) is Language.RUST
        if is_rust and any(child.tag == "DW_TAG_variant_part" for child in entry.iter_children()):
            return found  # an enum with data, which would pass for a struct with no fields
        return replace(found, kind=TypeKind.STRUCT)
    if entry.tag == "DW_TAG_array_type":
        array = read_type(type_of(entry), units)
        const |= array.const
        for count in reversed(_counts(entry)):
            size = array.size * (count or 0)
            array = replace(found, kind=TypeKind.ARRAY, size=size, const=const, count=count, item=array)
        return array
    if entry.tag == "DW_TAG_enumeration_type" and "DW_AT_encoding" not in entry.attributes:
        underlying = read_type(type_of(entry), units).dtype
        kind = "i" if underlying is None else underlying.kind
        return replace(found, kind=TypeKind.NUMBER, dtype=np.dtype(f"{kind}{found.size}"))
    encoding = own(entry, "DW_AT_encoding")
    if encoding in _NUMPY_KINDS and 0 < found.size <= 8:
        return replace(found, kind=TypeKind.NUMBER, dtype=np.dtype(f"{_NUMPY_KINDS[encoding]}{found.size}"))
    return found


def _counts(array: Any) -> list[int | None]:
    """Return the size of each dimension of an array, or None where it is not a constant above 0."""
    counts: list[int | None] = []
    for child in array.iter_children():
        bound = child.attributes.get("DW_AT_count") or child.attributes.get("DW_AT_upper_bound")
        if bound is None or "ref" in bound.form or not isinstance(bound.value, int):
            counts.append(None)
        else:
            count = bound.value + 1 if bound.name == "DW_AT_upper_bound" else bound.value
            counts.append(count % 2**32 or None)  # an upper bound of -1 may be written unsigned
    return counts or [None]


def _offset(member: Any) -> int | None:
    """Return a member's offset in bytes, or None if it is known only at run time."""
    location = own(member, "DW_AT_data_member_location") or 0
    if isinstance(location, int):
        return location
    first, *rest = DWARFExprParser(member.cu.structs).parse_expr(location)
    return first.args[0] if first.op_name == "DW_OP_plus_uconst" and not rest else None


def _bit_offset(member: Any, ctype: CType, bits: int) -> int:
    """Return the bits from a member's offset to its lowest bit. The older attribute counts from the highest bit."""
    from_top = own(member, "DW_AT_bit_offset")
    if from_top is None:
        return own(member, "DW_AT_data_bit_offset") or 0
    if from_top >= 2**63:  # Clang writes a negative one unsigned
        from_top -= 2**64
    return int(8 * (own(member, "DW_AT_byte_size") or ctype.size) - from_top - bits)


def _spelling(entry: Any) -> str:
    if entry is None:
        return "void"
    if entry.tag in _RECORDS:
        return f"{_RECORDS[entry.tag]} {name_of(entry)}".strip()
    if entry.tag == "DW_TAG_subroutine_type":
        return "function"
    if name := name_of(entry):
        return name
    inner = _spelling(type_of(entry))
    if entry.tag in _POINTERS:
        return f"{inner}{'' if inner.endswith('*') else ' '}{_POINTERS[entry.tag]}"
    if entry.tag == "DW_TAG_array_type":
        return inner + "".join(f"[{count or ''}]" for count in _counts(entry))
    # A const pointer is shown without its const, which says nothing to a caller.
    shows_const = entry.tag == "DW_TAG_const_type" and not inner.endswith(("*", "&")) and not inner.startswith("const ")
    return f"const {inner}" if shows_const else inner
