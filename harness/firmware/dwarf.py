"""What DWARF says of functions and variables."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from elftools.dwarf.dwarf_expr import DWARFExprParser

from harness.errors import HarnessError
from harness.firmware import conventions
from harness.firmware.symbols import Symbol
from harness.firmware.types import CType, TypeKind, number, read_type
from harness.firmware.units import (
    Language,
    Units,
    descendants,
    holder,
    language_of,
    linkage_name_of,
    name_of,
    own,
    producer_of,
    reading,
    type_of,
)

_NOCALL = 3  # DW_CC_nocall

WORD = number(np.dtype(np.uint32), "a 32-bit word")


@dataclass(frozen=True)
class Signature:
    """What a function takes and returns."""

    returns: CType
    parameters: tuple[tuple[str, CType], ...] | None  # None for assembly, which declares none
    obstacle: str | None = None  # why the function cannot be called by this signature

    def spell(self, name: str) -> str:
        listed = ", ".join(_declaration(ctype, parameter) for parameter, ctype in self.parameters or ())
        return _declaration(self.returns, f"{name}({listed})")


class Variable(NamedTuple):
    type: CType
    source: str  # the file of its unit
    function: str  # of which it is a static, if any


class Definition(NamedTuple):
    """A function or a variable as its source defines it, whether or not the image holds it."""

    name: str
    linkage_name: str  # empty if it is not mangled, and for a C++ static under GCC
    is_external: bool
    language: Language
    producer: str


class DebugInfo:
    """Answers questions about an image's functions and variables, reading as few units as it can."""

    def __init__(self, units: Units) -> None:
        self._units = units
        self._functions: dict[int, list[tuple[Any, list[tuple[int, int]]]]] = {}

    def signature(self, symbol: Symbol, code: bytes, abi: str, is_pointed_at: Callable[[], bool]) -> Signature | None:
        """`code` is the function's own and `abi` the image's. `is_pointed_at` says if a pointer to it may exist."""
        with reading(self._units.path):
            entry = self._subprogram(symbol.linkage_name, symbol.address)
            if entry is None or _is_assembly(entry.cu):
                return Signature(WORD, None) if any(map(_is_assembly, self._units.covering(symbol.address))) else None
            parameters = self._parameters(entry)
            function = conventions.Callee(entry, symbol.address, code, abi, self._type(entry), parameters)
            types = [parameter.type for parameter in parameters]
            # A compiler may change a function's arguments only if it sees every call.
            may_be_changed = symbol.file and _lost_a_pointer(function) and not is_pointed_at()
            obstacle: str | None
            if any(child.tag == "DW_TAG_unspecified_parameters" for child in _origin(entry).iter_children()):
                obstacle = "takes a variable number of arguments; wrap it in a function with fixed ones"
            elif symbol.suffix or _is_changed(entry) or may_be_changed:
                export = "export it with #[unsafe(no_mangle)]" if symbol.is_rust else "make it non-static"
                obstacle = f"had its arguments changed by the compiler; {export}, or call its caller"
            elif not (type_of(entry) or parameters or holder(entry, "DW_AT_prototyped") or self._has_types(entry.cu)):
                return None  # -g1 lists functions without their types
            else:
                try:
                    obstacle = conventions.obstacle(function)
                    types = conventions.passed_types(function)
                except HarnessError as error:  # a struct that it takes by value is described only in part
                    obstacle = f"cannot be called, as {error}"
            names = [parameter.name for parameter in parameters]
            return Signature(function.returns, tuple(zip(names, types, strict=True)), obstacle)

    def _parameters(self, function: Any) -> list[conventions.Parameter]:
        # A C++ constructor or destructor is declared with hidden parameters that its copies do not take.
        declared = [p for p in _parameters(_origin(function)) if name_of(p) not in ("__in_chrg", "__vtt_parm")]
        copies = {_origin(copy).offset: copy for copy in _parameters(function)}
        return [
            conventions.Parameter(name_of(entry) or f"#{index + 1}", self._type(entry), copies.get(entry.offset))
            for index, entry in enumerate(declared)
        ]

    def variable(self, name: str, address: int) -> Variable | None:
        with reading(self._units.path):
            for unit in self._units.naming(name, address):
                for entry, function in self._variables(unit):
                    if entry.tag == "DW_TAG_variable" and _address(entry) == address and type_of(entry):
                        return Variable(self._type(entry), name_of(unit.get_top_DIE()), function)
        return None

    def source_of(self, name: str, address: int) -> str:
        """The source file that a function was compiled from."""
        with reading(self._units.path):
            entry = self._subprogram(name, address)
            return name_of((holder(entry, "DW_AT_name") or entry).cu.get_top_DIE()) if entry else ""

    def path_of(self, name: str, address: int) -> str:
        """A function's name with its namespaces, which the symbol of an extern "C" one lacks."""
        with reading(self._units.path):
            entry = self._subprogram(name, address)
            scope, names = entry and holder(entry, "DW_AT_name"), []
            while scope is not None and scope.get_parent() is not None:
                names.append(name_of(scope))
                scope = scope.get_parent()
            return "::".join(filter(None, reversed(names)))

    def definitions(self, name: str, of_variables: bool = False) -> list[Definition]:
        """Those of the functions, or of the variables outside functions, with this name. It has no scopes."""
        tag = "DW_TAG_variable" if of_variables else "DW_TAG_subprogram"
        found = []
        with reading(self._units.path):
            for unit in self._units.naming(name):
                for entry in self._units.declared(unit):
                    if entry.tag == tag and name_of(entry) == name and not own(entry, "DW_AT_declaration"):
                        is_external = bool(holder(entry, "DW_AT_external"))
                        toolchain = language_of(unit), producer_of(unit)
                        found.append(Definition(name, linkage_name_of(entry), is_external, *toolchain))
        return list(dict.fromkeys(found))

    def inlined(self, name: str, within: int | None = None) -> list[int]:
        """Where copies of a function start in the bodies of others, or of the one at `within`."""
        with reading(self._units.path):
            if within is None:
                # With link-time optimisation the code lies in units of its own, which name nothing.
                sources = [u for u in self._units.naming(name) if any(name_of(e) == name for e, _ in self._defined(u))]
                merged = [u for u in self._units if sources and name_of(u.get_top_DIE()) == "<artificial>"]
                hosts = [entry for unit in sources + merged for entry, spans in self._defined(unit) if spans]
            else:
                hosts = self.holding(within)
            copies = [e for host in hosts for e in descendants(host) if e.tag == "DW_TAG_inlined_subroutine"]
            # GCC gives no code at all to a copy whose instructions it shares with the caller's line.
            named = [(own(e, "DW_AT_low_pc"), self._units.spans(e)) for e in copies if name_of(e) == name]
            return [spans[0][0] if spans else low for low, spans in named if spans or low]

    def holding(self, address: int) -> list[Any]:
        """The entries of the functions with code at an address."""
        for unit in self._units.covering(address):
            if found := [e for e, spans in self._defined(unit) if any(a <= address < b for a, b in spans)]:
                return found
        return []

    def _has_types(self, unit: Any) -> bool:
        if not re.match("GNU |.*clang", producer_of(unit)):  # Keil keeps its types in units of their own
            return True
        return any(entry.tag == "DW_TAG_base_type" for entry in self._units.declared(unit))

    def _type(self, entry: Any) -> CType:
        return read_type(type_of(entry), self._units)

    def _defined(self, unit: Any) -> list[tuple[Any, list[tuple[int, int]]]]:
        if unit.cu_offset not in self._functions:
            entries = [e for e in self._units.declared(unit) if e.tag == "DW_TAG_subprogram"]
            defined = [entry for entry in entries if "DW_AT_declaration" not in entry.attributes]
            self._functions[unit.cu_offset] = [(entry, self._units.spans(entry)) for entry in defined]
        return self._functions[unit.cu_offset]

    def _variables(self, unit: Any) -> Iterator[tuple[Any, str]]:
        yield from ((entry, "") for entry in self._units.declared(unit))
        for function, _ in self._defined(unit):
            yield from ((entry, name_of(function)) for entry in descendants(function))

    def _subprogram(self, name: str, address: int) -> Any:
        alias = None
        for unit in self._units.covering(address, name):
            for entry, spans in self._defined(unit):
                named = name in (name_of(entry), linkage_name_of(entry))
                if any(start == address for start, _ in spans):
                    if named:
                        return entry
                    alias = alias or (entry if address else None)  # at 0 it may be any discarded function
                elif named and not spans and holder(entry, "DW_AT_external") and not own(entry, "DW_AT_inline"):
                    return entry  # GCC has merged it with its twin, so it has no address of its own
        return alias


def _declaration(ctype: CType, name: str) -> str:
    return f"{ctype.name}{'' if ctype.name.endswith(('*', '&')) else ' '}{name}"


def _parameters(function: Any) -> Iterator[Any]:
    for child in function.iter_children():
        if child.tag == "DW_TAG_formal_parameter":
            yield child
        elif child.tag == "DW_TAG_GNU_formal_parameter_pack":
            yield from _parameters(child)


def _is_assembly(unit: Any) -> bool:
    return language_of(unit) is Language.ASSEMBLY


def _origin(entry: Any) -> Any:
    """The entry of which this one is a copy, or else itself."""
    while "DW_AT_abstract_origin" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_abstract_origin")
    return entry


def _is_changed(function: Any) -> bool:
    """Whether the compiler, knowing every caller, dropped an argument or passes what a pointer points at."""
    convention = holder(function, "DW_AT_calling_convention")
    if convention and own(convention, "DW_AT_calling_convention") == _NOCALL:
        return True
    return any("DW_AT_const_value" in copy.attributes for copy in _parameters(function))


def _lost_a_pointer(function: conventions.Callee) -> bool:
    """Clang and rustc may pass the fields that a function reads in place of a pointer, and leave no other mark."""
    pointers = [parameter.entry for parameter in function.parameters if parameter.type.kind is TypeKind.POINTER]
    is_lost = any(entry is None or "DW_AT_location" not in entry.attributes for entry in pointers)
    return is_lost and "clang" in producer_of(function.entry.cu)


def _address(variable: Any) -> int | None:
    """Where a variable lies, if it lies whole at one address. Clang may merge several under one base."""
    location = own(variable, "DW_AT_location")
    if not isinstance(location, list) or not location:
        return None
    first, *rest = DWARFExprParser(variable.cu.structs).parse_expr(location)
    if first.op_name not in ("DW_OP_addr", "DW_OP_addrx") or [op.op_name for op in rest] not in (
        [],
        ["DW_OP_plus_uconst"],
    ):
        return None
    base = first.args[0] if first.op_name == "DW_OP_addr" else variable.dwarfinfo.get_addr(variable.cu, first.args[0])
    return int(base + sum(op.args[0] for op in rest))
