"""Find the one function or variable that a user's name means, or say why there is none."""

import difflib

from harness.errors import HarnessError
from harness.firmware.dwarf import DebugInfo, Variable
from harness.firmware.lines import is_file
from harness.firmware.symbols import Symbol, last_word, matching, split_file
from harness.firmware.types import CType, Kind


class Names:
    def __init__(self, firmware: str, symbols: list[Symbol], debug: DebugInfo) -> None:
        self._firmware = firmware
        self._debug = debug
        self._code = [symbol for symbol in symbols if symbol.is_code]
        self._data = [symbol for symbol in symbols if not symbol.is_code]
        self._variables: dict[str, tuple[Symbol, CType]] = {}

    def function(self, text: str) -> Symbol:
        file, name = split_file(text)
        found = self._in_file(matching(self._code, name), file)
        whole = [symbol for symbol in found if "." not in symbol.linkage_name or symbol.name == name]
        if found and not whole:
            raise HarnessError(
                f"the compiler replaced {name!r} by {found[0].display_name}, with other arguments; "
                f"call its caller, or make it non-static and link with -Wl,-u,{found[0].linkage_name.partition('.')[0]}"
            )
        if not whole:
            raise HarnessError(self._no_function(text, name))
        # A static that survives only as a clone is still another function of this name.
        strangers = [s for s in found if s not in whole and not any(self._akin(s, other) for other in whole)]
        # C++ gives a constructor or destructor several entries. The one for a whole object is numbered 1.
        complete = [s for s in whole if "C1E" in s.name or "D1E" in s.name]
        twins = len({symbol.demangled for symbol in whole}) == 1 and len(complete) == 1
        return self._only(text, (complete if twins else whole) + strangers, "functions")

    def variable(self, text: str) -> tuple[Symbol, CType]:
        """Without debug information, its type is only a size."""
        if text not in self._variables:
            file, name = split_file(text)
            found = matching(self._data, name)
            if not found and "::" in name:  # GCC leaves the function out of its static's symbol
                found = [s for s in matching(self._data, last_word(name)) if self._scoped(s) == name]
            if not (found := self._in_file(found, file)):
                near = self._near(name, self._data)
                advice = near or "check the name, and that the compiler has not optimised it away (make it non-static)"
                raise HarnessError(f"{self._firmware} has no variable {text!r}; {advice}")
            symbol = self._only(text, found, "variables")
            known = self.described(symbol)
            if known and known.type.size not in (0, symbol.size):
                raise HarnessError(f"the compiler has split or shrunk the variable {text!r}; make it non-static")
            self._variables[text] = symbol, known.type if known else CType("of unknown type", Kind.OTHER, symbol.size)
        return self._variables[text]

    def is_function(self, text: str) -> bool:
        name = split_file(text)[1]
        return not matching(self._data, name) and bool(matching(self._code, name))

    def described(self, symbol: Symbol) -> Variable | None:
        return self._debug.variable(symbol.word, symbol.address)

    def _source(self, symbol: Symbol) -> str:
        if symbol.is_code:
            return self._debug.source_of(symbol.linkage_name, symbol.address) or symbol.file
        return known.source if (known := self.described(symbol)) else symbol.file

    def _scoped(self, symbol: Symbol) -> str:
        known = self.described(symbol) if symbol.is_variable and "::" not in symbol.source_name else None
        return f"{known.function}::{symbol.word}" if known and known.function else symbol.source_name

    def _akin(self, one: Symbol, other: Symbol) -> bool:
        return one.demangled == other.demangled and self._source(one) == self._source(other)

    def _in_file(self, found: list[Symbol], file: str) -> list[Symbol]:
        return [s for s in found if not file or is_file(s.file, file) or is_file(self._source(s), file)]

    def _only(self, text: str, found: list[Symbol], what: str) -> Symbol:
        distinct = list({symbol.address: symbol for symbol in found}.values())
        if len(distinct) == 1:
            return distinct[0]
        sources = [self._source(symbol).replace("\\", "/") for symbol in distinct]
        files = [source.rpartition("/")[2] for source in sources]
        options = [
            [self._scoped(symbol) for symbol in distinct],
            [symbol.demangled for symbol in distinct],
            *([f"{f}:{s.demangled}" for f, s in zip(where, distinct, strict=True)] for where in (files, sources)),
        ]
        choices = next((names for names in options if len(set(names)) == len(names)), [s.name for s in distinct])
        listed = ", ".join(map(repr, choices[:8]))
        raise HarnessError(f"{self._firmware} has {len(distinct)} {what} named {text!r}; choose one of {listed}")

    def _no_function(self, text: str, name: str) -> str:
        if matching(self._data, name):
            return f"{name!r} in {self._firmware} is data, not a function"
        if others := matching(self._code, name):
            return (
                f"{self._firmware} has no function {text!r}; it has one in {self._source(others[0]) or 'another file'}"
            )
        keep = f"link with -Wl,-u,{name}" if name.isidentifier() else "mark it __attribute__((used, retain))"
        match self._debug.fate(last_word(name)):
            case "inlined":
                return (
                    f"{name!r} was inlined into its callers, and {self._firmware} has no copy of its own; "
                    f"call a caller, or make it non-static and {keep}"
                )
            case "discarded":
                return f"the linker discarded {name!r} from {self._firmware}, as nothing calls it; {keep}"
        advice = f"check the name, and that it was neither inlined (make it non-static) nor discarded ({keep})"
        return f"{self._firmware} has no function {name!r}; {self._near(name, self._code) or advice}"

    @staticmethod
    def _near(name: str, symbols: list[Symbol]) -> str:
        names = {last_word(symbol.source_name): symbol.source_name for symbol in symbols}
        near = [names[word] for word in difflib.get_close_matches(last_word(name), sorted(names))]
        return f"did you mean {' or '.join(map(repr, near))}?" if near else ""
