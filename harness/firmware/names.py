"""Find the one function or variable that a user's name means, or say why there is none."""

import difflib
import re
from collections import Counter
from functools import cached_property

from harness.errors import HarnessError
from harness.firmware.dwarf import DebugInfo, Definition, Variable
from harness.firmware.lines import is_file
from harness.firmware.symbols import Symbol, last_word, matching, split_file
from harness.firmware.types import CType, TypeKind
from harness.firmware.units import Language

_MOST_CHOICES = 8  # that a message lists


class Names:
    """Looks up an image's functions and variables by the names that users write.

    Such a name is `[FILE:][SCOPE::]NAME[(PARAMETERS)]`, or a symbol as the linker has it. FILE may be an address.
    """

    def __init__(self, firmware: str, symbols: list[Symbol], debug: DebugInfo) -> None:
        self._firmware = firmware
        self._debug = debug
        self._code = [symbol for symbol in symbols if symbol.is_code]
        self._data = [symbol for symbol in symbols if not symbol.is_code]
        self._variables: dict[str, tuple[Symbol, CType]] = {}
        self._choices: dict[Symbol, str] = {}

    def function(self, text: str) -> Symbol:
        """Return the one function that a name means, or raise with the choices or with the reason why there is none."""
        if found := self._functions_named(text):
            return self._only(text, found, "functions")
        raise HarnessError(self._no_function(text))

    def variable(self, text: str) -> tuple[Symbol, CType]:
        """Return the one variable that a name means, and its type. Without debug information, that is only a size."""
        if text not in self._variables:
            if not (found := self._variables_named(text)):
                raise HarnessError(self._no_variable(text))
            symbol = self._only(text, found, "variables")
            known = self.described(symbol)
            if known and known.type.size not in (0, symbol.size):
                raise HarnessError(f"the compiler has split or shrunk the variable {text!r}; make it non-static")
            ctype = known.type if known else CType("of unknown type", TypeKind.OTHER, symbol.size)
            self._variables[text] = symbol, ctype
        return self._variables[text]

    def unique(self, symbol: Symbol) -> str:
        """Return a function's display name, with its parameters or its file if another function has the same."""
        return symbol.display_name if self._sharing[symbol.display_name] < 2 else self._choice(symbol)

    def is_function(self, text: str) -> bool:
        """Whether some function has a name, and no variable has."""
        name = split_file(text)[1]
        return not matching(self._data, name) and bool(matching(self._code, name))

    def described(self, symbol: Symbol) -> Variable | None:
        """Return what DWARF says of a variable, if anything."""
        return self._debug.variable(symbol.word, symbol.address)

    @cached_property
    def _sharing(self) -> Counter[str]:
        """How many functions have each display name."""
        return Counter(name for name, _ in {(symbol.display_name, symbol.address) for symbol in self._code})

    def _functions_named(self, text: str) -> list[Symbol]:
        """Return the functions that a name may mean. A compiler's clone is meant only by its full name."""
        found = self._matching(self._code, text)
        originals = [symbol for symbol in found if not symbol.suffix or symbol.name == split_file(text)[1]]
        if not originals:
            return []
        # A static that survives only as a clone is still another function of this name.
        clones = [symbol for symbol in found if symbol not in originals]
        orphans = [clone for clone in clones if not any(self._is_clone_of(clone, each) for each in originals)]
        # C++ gives a constructor or destructor several entries. The one for a whole object is numbered 1.
        for_whole_object = [symbol for symbol in originals if "C1E" in symbol.name or "D1E" in symbol.name]
        if len(for_whole_object) == 1 and len({symbol.demangled for symbol in originals}) == 1:
            return for_whole_object + orphans
        return originals + orphans

    def _variables_named(self, text: str) -> list[Symbol]:
        found = self._matching(self._data, text)
        if split_file(text)[1].startswith("::"):  # as in C++, that rules out a function's static
            return [symbol for symbol in found if self._scoped(symbol) == symbol.source_name]
        return found

    def _matching(self, symbols: list[Symbol], text: str) -> list[Symbol]:
        file, name = split_file(text)
        found = matching(symbols, name)
        if not found and "::" in name:  # the symbol lacks the scope of an extern "C" function, and of GCC's statics
            unscoped = matching(symbols, last_word(name))
            found = [symbol for symbol in unscoped if f"::{self._scoped(symbol)}".endswith(f"::{name}")]
        if not file:
            return found
        if re.fullmatch("0x[0-9a-f]+", file):
            return [symbol for symbol in found if symbol.address == int(file, 16)]
        return [symbol for symbol in found if is_file(symbol.file, file) or is_file(self._source(symbol), file)]

    def _source(self, symbol: Symbol) -> str:
        if symbol.is_code:
            return self._debug.source_of(symbol.linkage_name, symbol.address) or symbol.file
        known = self.described(symbol)
        return known.source if known else symbol.file

    def _scoped(self, symbol: Symbol) -> str:
        """Return a symbol's name with its scopes, which come from DWARF if the symbol has none."""
        if "::" in symbol.source_name:
            return symbol.source_name
        if symbol.is_code:
            path = self._debug.path_of(symbol.linkage_name, symbol.address)
            return path if last_word(path) == symbol.source_name else symbol.source_name
        known = self.described(symbol) if symbol.is_variable else None
        return f"{known.function}::{symbol.word}" if known and known.function else symbol.source_name

    def _is_clone_of(self, clone: Symbol, original: Symbol) -> bool:
        return clone.demangled == original.demangled and self._source(clone) == self._source(original)

    def _only(self, text: str, found: list[Symbol], what: str) -> Symbol:
        """Return the symbol that was found, or raise if there are several with different addresses."""
        distinct = list({symbol.address: symbol for symbol in found}.values())
        if len(distinct) == 1:
            return distinct[0]
        listed = ", ".join(repr(self._choice(symbol)) for symbol in distinct[:_MOST_CHOICES])
        raise HarnessError(f"{self._firmware} has {len(distinct)} {what} named {text!r}; choose one of {listed}")

    def _choice(self, symbol: Symbol) -> str:
        """Return the plainest name that finds this symbol and no other."""
        if symbol not in self._choices:
            look_up = self._functions_named if symbol.is_code else self._variables_named
            texts = self._names_by_plainness(symbol)
            fitting = (text for text in texts if {found.address for found in look_up(text)} == {symbol.address})
            self._choices[symbol] = next(fitting, f"{symbol.address:#x}:{symbol.name}")
        return self._choices[symbol]

    def _names_by_plainness(self, symbol: Symbol) -> list[str]:
        path = self._source(symbol).replace("\\", "/")
        file = path.rpartition("/")[2]
        scoped = self._scoped(symbol)
        names = [scoped, symbol.demangled]
        names += [f"{prefix}:{name}" for prefix in (file, path) for name in (scoped, symbol.demangled) if prefix]
        if not symbol.is_code:
            names.append(f"::{scoped}")
        return [*names, symbol.name, f"{file}:{symbol.name}"]

    def _definitions(self, name: str, of_variables: bool = False) -> list[Definition]:
        """Return what the sources define under a name, whether or not it was linked."""
        found = self._debug.definitions(last_word(name), of_variables)
        return [each for each in found if not each.linkage_name or matching([_symbol_of(each)], name)]

    def _no_variable(self, text: str) -> str:
        """Return the message for a name that finds no variable."""
        name = split_file(text)[1]
        definitions = [] if matching(self._data, last_word(name)) else self._definitions(name, of_variables=True)
        if definitions and definitions[0].language is not Language.RUST:
            advice = f"it was optimised away or discarded, so {_how_to_keep(definitions)}"
        else:
            advice = "check the name, and that the compiler has not optimised it away (make it non-static)"
            advice = _suggestion(name, self._data) or advice
        return f"{self._firmware} has no variable {text!r}; {advice}"

    def _no_function(self, text: str) -> str:
        """Return the message for a name that finds no function, with what became of the function if that shows."""
        name = split_file(text)[1]
        if clones := self._matching(self._code, text):
            definitions = self._definitions(name)
            keep = _how_to_keep(definitions) if definitions else "make it non-static"
            return (
                f"the compiler replaced {name!r} by {clones[0].display_name}, with other arguments; "
                f"call its caller, or {keep}"
            )
        if matching(self._data, name):
            return f"{name!r} in {self._firmware} is data, not a function"
        if others := matching(self._code, name):
            where = self._source(others[0]) or "another file"
            return f"{self._firmware} has no function {text!r}; it has one in {where}"
        definitions = self._definitions(name)
        if definitions and (definitions[0].linkage_name or not matching(self._code, last_word(name))):
            if self._debug.inlined(last_word(name)):
                return (
                    f"{name!r} was inlined into its callers, and {self._firmware} has no copy of its own; "
                    f"call a caller, or {_how_to_keep(definitions, was_inlined=True)}"
                )
            return (
                f"the linker discarded {name!r} from {self._firmware}, as nothing calls it; {_how_to_keep(definitions)}"
            )
        keep = f"link with -Wl,-u,{last_word(name)}"
        if any(symbol.name != symbol.demangled for symbol in self._code if not symbol.suffix):
            keep += ', after declaring it extern "C"'
        advice = f"check the name, and that it was neither inlined (make it non-static) nor discarded ({keep})"
        return f"{self._firmware} has no function {name!r}; {_suggestion(name, self._code) or advice}"


def _suggestion(name: str, symbols: list[Symbol]) -> str:
    """Return a question that offers similar names, or "" if there are none."""
    names = {last_word(each.source_name): each.source_name for each in symbols if " " not in each.source_name}
    near = [names[word] for word in difflib.get_close_matches(last_word(name), sorted(names))]
    return f"did you mean {' or '.join(map(repr, near))}?" if near else ""


def _symbol_of(definition: Definition) -> Symbol:
    return Symbol(definition.linkage_name, 0, 0, is_code=True, is_variable=False)


def _how_to_keep(definitions: list[Definition], was_inlined: bool = False) -> str:
    """Return what to change so that the image holds these overloads, with the flags of their own toolchain."""
    first = definitions[0]
    if first.language is Language.RUST:
        return f'declare it #[unsafe(no_mangle)] pub extern "C" and build with -Clink-arg=--undefined={first.name}'
    names = [each.linkage_name or each.name for each in definitions if each.is_external]
    is_cpp = first.language is Language.CPP
    change = "mark it __attribute__((used)) and " if was_inlined and is_cpp else ""
    if not names:  # a static's mangled name changes when it is made global
        names = [first.name]
        change = 'make it non-static and extern "C", and ' if is_cpp else "make it non-static and "
    if first.producer.startswith("IAR"):
        return f"{change}link with {' '.join(f'--keep {name}' for name in names)}"
    if first.producer.startswith("Component:"):  # Keil's
        return f"{change}link with {' '.join(f'--keep={name}' for name in names)}"
    return f"{change}link with -Wl{''.join(f',-u,{name}' for name in dict.fromkeys(names))}"
