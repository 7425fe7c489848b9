"""C and C++ types, read from DWARF as far as they are asked about."""

import enum
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from elftools.dwarf.dwarf_expr import DWARFExprParser

from harness.errors import HarnessError
from harness.firmware.units import Language, Units, language_of, name_of, own, reading, source_paths, type_of

_QUALIFIERS = {f"DW_TAG_{name}" for name in ("typedef", "const_type", "volatile_type", "restrict_type", "atomic_type")}
_POINTERS = {"DW_TAG_pointer_type": "*", "DW_TAG_reference_type": "&", "DW_TAG_rvalue_reference_type": "&&"}
_RECORDS = {"DW_TAG_structure_type": "struct", "DW_TAG_class_type": "class", "DW_TAG_union_type": "union"}
_NUMBERS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # DW_ATE_* to NumPy
_PACKED = re.compile(r"\(\(.*\bpacked\b|gnu::packed|\b__packed|\b__PACKED|\bPACKED\b")  # with the usual macros
_MOST_DECLARATION_LINES = 1000
_BY_REFERENCE = 4  # DW_CC_pass_by_reference


class TypeKind(enum.Enum):
    VOID = enum.auto()
    NUMBER = enum.auto()
    POINTER = enum.auto()
    ARRAY = enum.auto()
    STRUCT = enum.auto()  # or a class or a union
    OTHER = enum.auto()


@dataclass(frozen=True)
class Field:
    name: str
    type: "CType"
    first_bit: int
    bits: int = 0  # of a bit-field
    alignment: int = 0  # where the source asks for one

    @property
    def offset(self) -> int:
        return self.first_bit // 8

    @property
    def end_bit(self) -> int:
        return self.first_bit + (self.bits or 8 * self.type.size)


@dataclass(frozen=True, eq=False)
class CType:
    name: str
    kind: TypeKind
    size: int = 0
    dtype: np.dtype[Any] | None = None  # of a number or a pointer
    const: bool = False
    count: int | None = None  # of an array's items, if that is declared
    item: "CType | None" = None
    entry: Any = None  # without typedefs and qualifiers
    units: Units | None = None
    packed: bool = False  # of a struct, where that is known though its layout does not show it

    @cached_property
    def target(self) -> "CType":
        """What a pointer points at, or an array holds."""
        if self.item or self.entry is None:
            return self.item or VOID
        return self._read(type_of(self.entry))

    @cached_property
    def element(self) -> np.dtype[Any] | None:
        """The numbers in or behind this type, however many dimensions they have. Plain char stands for any bytes."""
        inner = self.target if self.kind in (TypeKind.POINTER, TypeKind.ARRAY) else self
        while inner.kind is TypeKind.ARRAY:
            inner = inner.target
        return inner.dtype if inner.kind is TypeKind.NUMBER and inner.bare_name != "char" else None

    @cached_property
    def bare_name(self) -> str:
        return name_of(self.entry) if self.entry else self.name

    @property
    def is_reference(self) -> bool:
        return self.entry is not None and "reference" in self.entry.tag

    @cached_property
    def enumerators(self) -> dict[str, int]:
        children = self.entry.iter_children() if self.entry and self.kind is TypeKind.NUMBER else ()
        return {name_of(c): own(c, "DW_AT_const_value") for c in children if c.tag == "DW_TAG_enumerator"}

    @cached_property
    def complete(self) -> "CType":
        """A struct that its unit only declares is looked for in the others."""
        if self.kind is not TypeKind.STRUCT or not own(self.entry, "DW_AT_declaration"):
            return self
        assert self.units is not None
        with reading(self.units.path):
            for unit in self.units.naming(self.bare_name):
                for entry in self.units.declared(unit):
                    if entry.tag in _RECORDS and name_of(entry) == self.bare_name and own(entry, "DW_AT_byte_size"):
                        return replace(self, size=own(entry, "DW_AT_byte_size"), entry=entry)
        raise HarnessError(f"the debug information does not list the fields of {self.name}; build its source with -g")

    @cached_property
    def bases(self) -> list[tuple["CType", int]]:
        """A class's bases, and theirs, with their offsets. Virtual ones have no fixed offset and are left out."""
        direct = [(self._read(type_of(c)), _offset(c)) for c in self._members("DW_TAG_inheritance")]
        return [(t, at + more) for base, at in direct if at is not None for t, more in [(base, 0), *base.bases]]

    @cached_property
    def fields(self) -> dict[str, Field]:
        """With those of base classes and of anonymous members."""
        found = []
        for member in self._members("DW_TAG_member", "DW_TAG_inheritance"):
            ctype, offset, bits = self._read(type_of(member)), _offset(member), own(member, "DW_AT_bit_size") or 0
            if offset is None or own(member, "DW_AT_declaration"):  # a virtual base, or a static member
                continue
            first = 8 * offset + (own(member, "DW_AT_data_bit_offset") or 0)
            if (from_top := own(member, "DW_AT_bit_offset")) is not None:
                from_top -= from_top >> 63 << 64 if from_top > 0 else 0  # Clang writes a negative one unsigned
                first += 8 * (own(member, "DW_AT_byte_size") or ctype.size) - from_top - bits
            if name := name_of(member):
                found.append(Field(name, ctype, first, bits, own(member, "DW_AT_alignment") or 0))
            elif ctype.kind is TypeKind.STRUCT:
                found += [replace(inner, first_bit=first + inner.first_bit) for inner in ctype.fields.values()]
        return {field.name: field for field in found}

    @cached_property
    def alignment(self) -> int:
        """DWARF does not mark a packed struct. Mostly its layout gives it away."""
        if self.kind is not TypeKind.STRUCT:
            return self.target.alignment if self.kind is TypeKind.ARRAY else self.size or 1
        wanted = [(field, field.alignment or field.type.alignment) for field in self.fields.values()]
        most = max((alignment for _, alignment in wanted), default=1)
        packed = self.size % most or any(field.offset % alignment for field, alignment in wanted if not field.bits)
        if packed or self.packed:
            return 1
        if most < 8:  # below that, packing does not change how it is passed
            return most
        # Clang states the alignment that `#pragma pack` leaves, but nothing for the attribute.
        return 1 if self._is_declared_packed() else min(most, own(self.complete.entry, "DW_AT_alignment") or most)

    def _is_declared_packed(self) -> bool:
        """Whether the struct's source file is at hand, and has the attribute on either side of its braces."""
        assert self.units is not None
        entry = self.complete.entry
        with reading(self.units.path):
            path = Path(source_paths(entry.cu).get(own(entry, "DW_AT_decl_file"), ""))
        try:
            lines = path.read_text(errors="replace").split("\n") if path.is_file() else []
        except OSError:
            return False
        text = "\n".join(lines[(own(entry, "DW_AT_decl_line") or 1) - 1 :][:_MOST_DECLARATION_LINES])
        text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)
        while (flatter := re.sub(r"\{[^{}]*\}", "@", text)) != text:
            text = flatter
        # Several declarations may share its line.
        declarations = [part for part in text.split(";") if "@" in part]
        name = re.escape(self.bare_name)
        named = [part for part in declarations if re.search(rf"(struct|class|union|STRUCT)\b.*\b{name}\s*[@:]", part)]
        declaration = (named if name else declarations)[:1]
        return any(_PACKED.search(part) for part in declaration)

    @cached_property
    def float_bytes(self) -> int:
        """4 if it is made of floats alone, 8 if of doubles alone, and otherwise 0."""
        if self.kind is TypeKind.STRUCT:
            sizes = {field.type.float_bytes for field in self.fields.values()}
            filled = {offset for f in self.fields.values() for offset in range(f.offset, f.offset + f.type.size, 4)}
            return sizes.pop() if len(sizes) == 1 and 4 * len(filled) == self.size else 0
        if self.kind is TypeKind.ARRAY:
            return self.target.float_bytes
        return self.size if self.dtype is not None and self.dtype.kind == "f" else 0

    @cached_property
    def is_plain(self) -> bool:
        """Whether it can be passed by value as its bytes. C++ passes by reference what has to be constructed."""
        if self.kind is not TypeKind.STRUCT:
            return (
                self.target.is_plain
                if self.kind is TypeKind.ARRAY
                else self.kind in (TypeKind.NUMBER, TypeKind.POINTER)
            )
        if (convention := own(self.complete.entry, "DW_AT_calling_convention")) is not None:
            return bool(convention != _BY_REFERENCE)
        parts = [field.type for field in self.fields.values()] + [base for base, _ in self.bases]
        virtual = any(name.startswith("_vptr") for name in self.fields)
        special = any(map(self._copies_or_destroys, self._members("DW_TAG_subprogram")))
        return not (virtual or special) and all(part.is_plain or part.kind is TypeKind.OTHER for part in parts)

    def _copies_or_destroys(self, method: Any) -> bool:
        name, own_name = name_of(method), self.bare_name.partition("<")[0]
        if own(method, "DW_AT_artificial") or own(method, "DW_AT_defaulted") == 1 or name.lstrip("~") != own_name:
            return False
        taken = [self._read(type_of(c)) for c in method.iter_children() if c.tag == "DW_TAG_formal_parameter"][1:]
        return name != own_name or any(t.is_reference and t.target.bare_name == self.bare_name for t in taken[:1])

    def _members(self, *tags: str) -> list[Any]:
        assert self.units is not None
        with reading(self.units.path):
            return [child for child in self.complete.entry.iter_children() if child.tag in tags]

    def _read(self, entry: Any) -> "CType":
        assert self.units is not None
        with reading(self.units.path):
            return read_type(entry, self.units)


VOID = CType("void", TypeKind.VOID)


def number(dtype: np.dtype[Any], name: str = "") -> CType:
    return CType(name or str(dtype), TypeKind.NUMBER, dtype.itemsize, dtype)


def read_type(entry: Any, units: Units) -> CType:
    name, const = _spelling(entry), False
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
        for count in reversed(_counts(entry)):
            size, const = array.size * (count or 0), const or array.const
            array = replace(found, kind=TypeKind.ARRAY, size=size, const=const, count=count, item=array)
        return array
    if entry.tag == "DW_TAG_enumeration_type" and "DW_AT_encoding" not in entry.attributes:
        below = read_type(type_of(entry), units).dtype
        return replace(
            found, kind=TypeKind.NUMBER, dtype=np.dtype(f"{'i' if below is None else below.kind}{found.size}")
        )
    if (letter := _NUMBERS.get(own(entry, "DW_AT_encoding"))) and 0 < found.size <= 8:
        return replace(found, kind=TypeKind.NUMBER, dtype=np.dtype(f"{letter}{found.size}"))
    return found


def _counts(array: Any) -> list[int | None]:
    counts = []
    for child in array.iter_children():
        bound = child.attributes.get("DW_AT_count") or child.attributes.get("DW_AT_upper_bound")
        fixed = bound is not None and "ref" not in bound.form and isinstance(bound.value, int)
        counts.append((bound.value + (bound.name == "DW_AT_upper_bound")) % 2**32 or None if fixed else None)
    return counts or [None]


def _offset(member: Any) -> int | None:
    location = own(member, "DW_AT_data_member_location") or 0
    if isinstance(location, int):
        return location
    first, *rest = DWARFExprParser(member.cu.structs).parse_expr(location)
    return first.args[0] if first.op_name == "DW_OP_plus_uconst" and not rest else None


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
    plain = entry.tag != "DW_TAG_const_type" or inner.endswith(("*", "&")) or inner.startswith("const ")
    return inner if plain else f"const {inner}"
