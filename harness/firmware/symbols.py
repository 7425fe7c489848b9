"""The symbol table, and the names by which users pick from it."""

import contextlib
import re
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pycxxfilt
from elftools.elf.constants import SH_FLAGS

_STT_NOTYPE = 0
_STT_OBJECT = 1
_STT_FUNC = 2
_STT_FILE = 4
_STB_LOCAL = 0

_RENAMED = re.compile(r"\.(lto_priv|llvm|__uniq)\.\d+")  # statics that link-time optimisation kept whole
_RUST_LEGACY = re.compile(r"_ZN.+17h[0-9a-f]{16}E")  # C++'s mangling, with escapes and a hash as the last word
_RUST_V0 = re.compile(r"_R[A-Z].*C[s\d]")  # Rust's own mangling
_RUST_ESCAPES = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ","}
_MADE_FOR_ANOTHER = ("_ZG", "_ZT")  # C++'s guard variables, thunks, virtual tables and type records
# A list of parameters with its qualifiers, at the end of a name or before the name of a function's static.
_PARAMETERS = re.compile(r"\((?:[^()]|\([^()]*\))*\)(?: const| volatile| &+)*(?=$|::)")

# The C library's routines that fill, copy or scan one stretch of memory.
MEMORY_ROUTINE = re.compile(r"(__aeabi_)?mem(cpy|move|set|clr|cmp)[48]?|str(n?cpy|n?cat|len|n?cmp)")


@dataclass(frozen=True)
class Symbol:
    """A function, a variable or a label in the symbol table.

    It has several names. For a clone of a C++ function they may be:

        name, linkage_name   _ZN3net3runEi.constprop.0
        demangled            net::run(int)
        source_name          net::run
        suffix               .constprop.0
        display_name         net::run.constprop.0
    """

    name: str
    address: int  # without the Thumb bit
    size: int  # in bytes; often 0 in assembly
    is_code: bool
    is_variable: bool
    file: str = ""  # the source of a static; empty for a global
    section: int = 0  # the number of its section in the ELF file

    @cached_property
    def linkage_name(self) -> str:
        """The name that the compiler gave it, before any renaming by link-time optimisation."""
        return _RENAMED.sub("", self.name)

    @cached_property
    def suffix(self) -> str:
        """What a compiler added to the name of a clone or of a function's static, from its dot on."""
        rust = _RUST_LEGACY.match(self.linkage_name)  # has dots of its own
        stem = rust[0] if rust else self.linkage_name.partition(".")[0] or self.linkage_name
        return self.linkage_name[len(stem) :]

    @property
    def is_rust(self) -> bool:
        return bool(_RUST_LEGACY.match(self.name) or _RUST_V0.match(self.name))

    @cached_property
    def demangled(self) -> str:
        """The name with its scopes and parameter types, but no suffix."""
        name = self.linkage_name.removesuffix(self.suffix)
        if name.startswith("_Z") or self.is_rust:
            with contextlib.suppress(ValueError):
                name = str(pycxxfilt.demangle(name)).replace("(anonymous namespace)::", "")
        return _rust_path(name) if self.is_rust else name

    @cached_property
    def source_name(self) -> str:
        """The name with its scopes, but neither parameters nor a template's return type."""
        name = self.demangled
        if self.is_rust:  # a trait's method goes by its type
            return re.sub(r"^<(.+?) as .+>::(?=\w)", r"\1::", name)
        if self.is_code and self.name.startswith(_MADE_FOR_ANOTHER):
            return name
        if "operator" in name:  # its own name may hold brackets and spaces
            return name[: name.rindex("(")] if "(" in name else name
        name = _PARAMETERS.sub("", name)
        return _without_return_type(name) if self.is_code else name

    @property
    def display_name(self) -> str:
        """The name that messages show."""
        return self.source_name + self.suffix

    @property
    def word(self) -> str:
        """The name that DWARF has for it, which is a single word without scopes."""
        return min(map(last_word, self.spellings()), key=len)

    def spellings(self) -> set[str]:
        """Return the whole names by which a user may mean this symbol."""
        # Clang names a function's static `function.name`, and GCC `name.0`.
        inner = self.suffix[1:].partition(".")[0]
        if self.is_variable and inner and not inner.isdigit():
            return {self.name, f"{self.linkage_name.removesuffix(self.suffix)}::{inner}"}
        return {self.name, self.demangled, self.source_name, re.sub(r"<.*>$", "", self.source_name)}


def _without_return_type(name: str) -> str:
    """Return what follows the last space that is outside all brackets."""
    depth = 0
    start = 0
    for index, letter in enumerate(name):
        if letter in "<({":
            depth += 1
        elif letter in ">)}":
            depth -= 1
        elif letter == " " and not depth:
            start = index + 1
    return name[start:]


def _rust_path(demangled: str) -> str:
    """Return one spelling for both of Rust's manglings, as near to the source's as may be."""

    def unescaped(escape: re.Match[str]) -> str:
        code = escape[1]
        return _RUST_ESCAPES.get(code) or chr(int(code[1:], 16))

    path = re.sub(r"::h[0-9a-f]{16}$", "", demangled).replace("..", "::")
    path = re.sub(r"(?:(?<!\w)_)?\$(SP|BP|RF|LT|GT|LP|RP|C|u[0-9a-f]{2,4})\$", unescaped, path)
    path = re.sub(r"^<((?:(?! as ).)+?)>::(?=\w)", r"\1::", path)  # <Type>::method becomes Type::method
    return re.sub(r"::<(?!impl )", "<", path)  # and function::<T> becomes function<T>


def read_symbols(elf: Any, table: Any) -> list[Symbol]:
    """Return the defined symbols of a symbol table, without the assembler's own marks and labels."""
    names = table.stringtable.data()
    executable = {index for index, each in enumerate(elf.iter_sections()) if each["sh_flags"] & SH_FLAGS.SHF_EXECINSTR}
    symbols = []
    file = ""
    # pyelftools takes 30 microseconds a symbol, and large images have tens of thousands.
    for offset, value, size, info, _, section in struct.iter_unpack("<IIIBBH", table.data()):
        name = names[offset : names.index(0, offset)].decode(errors="replace")
        binding, kind = divmod(info, 16)
        if kind == _STT_FILE:  # the statics of that file follow
            file = name
        elif section and name and kind <= _STT_FUNC and not name.startswith(("$", ".L")):
            is_global = binding != _STB_LOCAL
            is_code_label = kind == _STT_NOTYPE and is_global and section in executable  # assembly without .type
            is_code = kind == _STT_FUNC or is_code_label
            address = value & ~1 if is_code else value
            is_variable = kind == _STT_OBJECT
            symbols.append(Symbol(name, address, size, is_code, is_variable, "" if is_global else file, section))
    return symbols


def split_file(text: str) -> tuple[str, str]:
    """Split `file.c:name` into its two parts. The first is empty where there is no file."""
    found = re.match(r"(.*[^:]):(?!:)(.+)", text)
    return (found[1].strip(), found[2].strip()) if found else ("", text.strip())


def last_word(name: str) -> str:
    """Return a name as DWARF gives it, without scopes or parameters."""
    return re.sub(r"\(.*\)[^:]*$", "", name).rpartition("::")[2]


def matching(symbols: list[Symbol], name: str) -> list[Symbol]:
    """Return the symbols whose whole name is `name`, or failing that, those whose name ends so after a `::`."""
    fragment = _unmangled_fragment(name)
    wanted = name.removeprefix("::").replace(" ", "")
    whole = []
    endings = []
    for symbol in symbols:
        if fragment not in symbol.name:  # which spares demangling most of them
            continue
        spellings = [text.replace(" ", "") for text in symbol.spellings()]
        if wanted in spellings:
            whole.append(symbol)
        elif any(text.endswith(f"::{wanted}") for text in spellings) and not symbol.name.startswith(_MADE_FOR_ANOTHER):
            endings.append(symbol)
    return whole or endings


def _unmangled_fragment(name: str) -> str:
    """Return a part of a name that its mangled form must hold too, or "" if there is none, as for an operator."""
    word = re.split(r"\W", last_word(name.partition("<")[0]).lstrip("~"))[0]
    return "" if word == "operator" or " " in name.partition("(")[0] else word
