"""What DWARF says of an image's functions and variables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from elftools.dwarf.dwarf_expr import DWARFExprParser

from harness.firmware import conventions, packed
from harness.firmware.architecture import Architecture
from harness.firmware.callee import Callee, Obstacle, Parameter
from harness.firmware.symbols import Symbol
from harness.firmware.types import CType, MissingFields, number, read_type
from harness.firmware.units import (
    CodeRange,
    Language,
    Units,
    covers,
    descendants,
    holder,
    is_gcc_or_clang,
    language_of,
    linkage_name_of,
    name_of,
    own,
    parameters_of,
    producer_of,
    reading,
    type_of,
)
from harness.firmware.unwind import Unwinder

WORD = number(np.dtype(np.uint32), "a 32-bit word")  # stands for a type that is not declared

# A C++ constructor or destructor is declared with these, but its compiled copies do not take them.
_HIDDEN_PARAMETERS = ("__in_chrg", "__vtt_parm")


@dataclass(frozen=True)
class Signature:
    """What a function takes and returns."""

    returns: CType
    parameters: tuple[tuple[str, CType], ...] | None  # names and types; None for assembly, which declares none
    obstacle: Obstacle | None = None  # why the function cannot be called by this signature

    def spell(self, name: str) -> str:
        """Return the C declaration of a function with this signature."""
        listed = ", ".join(_declaration(ctype, parameter) for parameter, ctype in self.parameters or ())
        return _declaration(self.returns, f"{name}({listed})")


class Variable(NamedTuple):
    """What DWARF adds to a variable's symbol."""

    type: CType
    source: str  # the file of its unit
    function: str  # the function of which it is a static, or else empty


class Definition(NamedTuple):
    """A function or a variable as its source defines it, whether or not the image holds it."""

    name: str
    linkage_name: str  # empty if it is not mangled, and for a C++ static under GCC
    is_external: bool
    language: Language
    producer: str  # the compiler


class DebugInfo:
    """Answers questions about an image's functions and variables, reading as few units as it can."""

    def __init__(self, units: Units, architecture: Architecture, unwinder: Unwinder) -> None:
        self._units = units
        self._architecture = architecture
        self._unwinder = unwinder
        self._functions: dict[int, list[tuple[Any, list[CodeRange]]]] = {}  # by the unit's offset

    def signature(self, symbol: Symbol, code: bytes, is_pointed_at: Callable[[], bool]) -> Signature | None:
        """Return the signature of a function with this code, or None if DWARF has no types for it.

        `is_pointed_at()` says whether the image may hold a pointer to the function. It is slow, and seldom needed.
        """
        with reading(self._units.path):
            entry = self._subprogram(symbol.linkage_name, symbol.address)
            if entry is None or _is_assembly(entry.cu):
                return Signature(WORD, None) if any(map(_is_assembly, self._units.covering(symbol.address))) else None
            parameters = self._parameters(entry)
            function = Callee(entry, symbol.address, code, self._architecture, self._type(entry), parameters)
            # A compiler may change a function's arguments only if it sees every call.
            may_be_changed = symbol.file and conventions.has_lost_a_pointer(function) and not is_pointed_at()
            passed: list[CType] | Obstacle
            if any(child.tag == "DW_TAG_unspecified_parameters" for child in _origin(entry).iter_children()):
                passed = conventions.VARIADIC
            elif symbol.suffix or conventions.is_marked_as_changed(entry) or may_be_changed:
                passed = conventions.changed_arguments(symbol)
            elif not (type_of(entry) or parameters or holder(entry, "DW_AT_prototyped") or self._has_types(entry.cu)):
                return None  # -g1 lists functions without their types
            else:
                passed = self._passed_types(function)
        if isinstance(passed, Obstacle):
            return Signature(function.returns, tuple((each.name, each.type) for each in parameters), passed)
        return Signature(function.returns, tuple(zip((each.name for each in parameters), passed, strict=True)))

    def variable(self, name: str, address: int) -> Variable | None:
        """Return the variable that lies whole at an address. Its `name` only tells which units to search."""
        with reading(self._units.path):
            for unit in self._units.naming(name, address):
                for entry, function in self._static_scope(unit):
                    if entry.tag == "DW_TAG_variable" and _address(entry) == address and type_of(entry):
                        return Variable(self._type(entry), name_of(unit.get_top_DIE()), function)
        return None

    def source_of(self, name: str, address: int) -> str:
        """Return the source file that a function was compiled from, or "" if DWARF does not have the function."""
        with reading(self._units.path):
            entry = self._subprogram(name, address)
            return name_of((holder(entry, "DW_AT_name") or entry).cu.get_top_DIE()) if entry else ""

    def path_of(self, name: str, address: int) -> str:
        """Return a function's name with its namespaces, which the symbol of an extern "C" function lacks."""
        with reading(self._units.path):
            entry = self._subprogram(name, address)
            scope = holder(entry, "DW_AT_name") if entry else None
            names = []
            while scope is not None and scope.get_parent() is not None:
                names.append(name_of(scope))
                scope = scope.get_parent()
            return "::".join(filter(None, reversed(names)))

    def definitions(self, name: str, of_variables: bool = False) -> list[Definition]:
        """Return the functions, or the variables outside functions, that have a name. That is given without scopes."""
        tag = "DW_TAG_variable" if of_variables else "DW_TAG_subprogram"
        found = []
        with reading(self._units.path):
            for unit in self._units.naming(name):
                for entry in self._units.declared(unit):
                    if entry.tag == tag and name_of(entry) == name and not own(entry, "DW_AT_declaration"):
                        is_external = bool(holder(entry, "DW_AT_external"))
                        language = language_of(unit)
                        found.append(Definition(name, linkage_name_of(entry), is_external, language, producer_of(unit)))
        return list(dict.fromkeys(found))

    def inlined(self, name: str, within: int | None = None) -> list[int]:
        """Return the addresses where inlined copies of a function start: anywhere, or in the function at `within`."""
        starts = []
        with reading(self._units.path):
            for host in self._possible_hosts(name) if within is None else self.holding(within):
                for entry in descendants(host):
                    if entry.tag != "DW_TAG_inlined_subroutine" or name_of(entry) != name:
                        continue
                    if spans := self._units.spans(entry):
                        starts.append(spans[0][0])
                    elif start := own(entry, "DW_AT_low_pc"):
                        # GCC gives no code at all to a copy whose instructions it shares with the caller's line.
                        starts.append(start)
        return starts

    def holding(self, address: int) -> list[Any]:
        """Return the entries of the functions with code at an address."""
        for unit in self._units.covering(address):
            if found := [entry for entry, spans in self._defined(unit) if covers(spans, address)]:
                return found
        return []

    def scopes_at(self, address: int) -> Iterator[Any]:
        """Yield the entry of the function at an address, then those of the blocks and inlined calls that hold it."""
        scope = next(iter(self.holding(address)), None)
        while scope is not None:
            yield scope
            scope = next((child for child in scope.iter_children() if covers(self._units.spans(child), address)), None)

    def _parameters(self, function: Any) -> list[Parameter]:
        """The declaration lists every parameter, and the compiled copy has the locations of those that it kept."""
        declared = [entry for entry in parameters_of(_origin(function)) if name_of(entry) not in _HIDDEN_PARAMETERS]
        copies = {_origin(copy).offset: copy for copy in parameters_of(function)}
        return [
            Parameter(name_of(entry) or f"#{index + 1}", self._type(entry), copies.get(entry.offset))
            for index, entry in enumerate(declared)
        ]

    def _passed_types(self, function: Callee) -> list[CType] | Obstacle:
        try:
            return conventions.obstacle(function) or packed.passed_types(function, self._unwinder)
        except MissingFields as error:  # of a struct that it takes by value
            return Obstacle(f"cannot be called, as {error.reason}", error.ADVICE)

    def _possible_hosts(self, name: str) -> list[Any]:
        """Return the linked functions into which the function with this name may have been inlined."""
        units = [
            unit for unit in self._units.naming(name) if any(name_of(entry) == name for entry, _ in self._defined(unit))
        ]
        if units:  # with link-time optimisation the code lies in units of its own, which name nothing
            units += [unit for unit in self._units if name_of(unit.get_top_DIE()) == "<artificial>"]
        return [entry for unit in units for entry, spans in self._defined(unit) if spans]

    def _has_types(self, unit: Any) -> bool:
        if not is_gcc_or_clang(unit):  # Keil keeps its types in units of their own
            return True
        return any(entry.tag == "DW_TAG_base_type" for entry in self._units.declared(unit))

    def _type(self, entry: Any) -> CType:
        return read_type(type_of(entry), self._units)

    def _defined(self, unit: Any) -> list[tuple[Any, list[CodeRange]]]:
        """Return the functions that a unit defines, each with its code. One that was not linked has none."""
        if unit.cu_offset not in self._functions:
            entries = [entry for entry in self._units.declared(unit) if entry.tag == "DW_TAG_subprogram"]
            defined = [entry for entry in entries if "DW_AT_declaration" not in entry.attributes]
            self._functions[unit.cu_offset] = [(entry, self._units.spans(entry)) for entry in defined]
        return self._functions[unit.cu_offset]

    def _static_scope(self, unit: Any) -> Iterator[tuple[Any, str]]:
        """Yield every entry that may be a variable with a fixed address, each with the name of its function or ""."""
        yield from ((entry, "") for entry in self._units.declared(unit))
        for function, _ in self._defined(unit):
            yield from ((entry, name_of(function)) for entry in descendants(function))

    def _subprogram(self, name: str, address: int) -> Any:
        """Return the entry of the function with this name and address, or else of another name for that address."""
        alias = None
        for unit in self._units.covering(address, name):
            for entry, spans in self._defined(unit):
                has_name = name in (name_of(entry), linkage_name_of(entry))
                if any(start == address for start, _ in spans):
                    if has_name:
                        return entry
                    if alias is None and address:  # at 0 it may be any discarded function
                        alias = entry
                elif has_name and not spans and holder(entry, "DW_AT_external") and not own(entry, "DW_AT_inline"):
                    return entry  # GCC has merged it with an identical function, so it has no address of its own
        return alias


def _declaration(ctype: CType, name: str) -> str:
    return f"{ctype.name}{'' if ctype.name.endswith(('*', '&')) else ' '}{name}"


def _is_assembly(unit: Any) -> bool:
    return language_of(unit) is Language.ASSEMBLY


def _origin(entry: Any) -> Any:
    """Return the entry of which this one is a copy, or else itself."""
    while "DW_AT_abstract_origin" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_abstract_origin")
    return entry


def _address(variable: Any) -> int | None:
    """Return where a variable lies, if it lies whole at one address. Clang may merge several under one base."""
    location = own(variable, "DW_AT_location")
    if not isinstance(location, list) or not location:
        return None
    first, *rest = DWARFExprParser(variable.cu.structs).parse_expr(location)
    if len(rest) > 1 or any(operation.op_name != "DW_OP_plus_uconst" for operation in rest):
        return None
    offset = rest[0].args[0] if rest else 0
    if first.op_name == "DW_OP_addr":
        return int(first.args[0] + offset)
    if first.op_name == "DW_OP_addrx":
        return int(variable.dwarfinfo.get_addr(variable.cu, first.args[0]) + offset)
    return None
