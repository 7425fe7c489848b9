"""Compile C and assembly into an image for a core or a board."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from harness.errors import HarnessError
from harness.firmware.boards import TARGETS, Platform, platform_named
from harness.firmware.build_cache import Manifest, cached, digest
from harness.firmware.toolchains import GCC_KEEPS_LOOPS, PathLike, Toolchain, toolchain_for
from harness.isa import avr
from harness.isa.sets import traits_of

DEFAULT_CORE = "cortex-m0plus"

# There is no -ffreestanding, which would make a call of every small memcpy and every sqrtf.
_FLAGS = ["-O2", "-g", "-fno-math-errno", "-ffunction-sections", "-fdata-sections"]
_SHARED_SCRIPT = TARGETS / "common" / "sections.ld"
_LOOP_ROUTINES = {"memcpy", "memmove", "memset", "strlen"}  # those by which GCC replaces loops
_EMBEDDING = re.compile(rb"\.(incbin|include)\b", re.IGNORECASE)
_LIBRARY = re.compile(r"-l.+")


def build(
    sources: PathLike | Iterable[PathLike],
    board: Platform | str = DEFAULT_CORE,
    *,
    flags: Sequence[str] = (),
    compiler: PathLike | None = None,
    linker_script: PathLike | None = None,
    name: str | None = None,
) -> Path:
    """Compile and link `sources` for `board` and return the path of the ELF.

    `board` is the fixture, a core or a board. A board adds its start-up code, its port and the agent.
    `flags` follow the defaults, so they win. `compiler` names a GCC to use in place of Zig's Clang.
    `name` is the image's name in reports, by default that of the first source.
    """
    files = [Path(source).absolute() for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not files:
        raise HarnessError("build got no sources; pass one C file or a list of them")
    if isinstance(flags, str):
        raise HarnessError(f"flags is a list with one item per flag; pass {flags.split()!r}")
    recipe = _recipe(platform_named(board), files, list(map(str, flags)), compiler, linker_script)
    if missing := [file for file in recipe.files if not file.is_file()]:
        raise HarnessError(f"cannot build: there is no file {missing[0]}; correct the path")
    key = (recipe, Path.cwd() if flags else None)  # a flag may hold a relative path
    file_name = f"{Path(name or files[0].stem).name}.elf"
    image, _ = cached(key, file_name, recipe.make_image, recipe.object_digest)
    return image


class _Object(NamedTuple):
    """An object file or a library that is ready to be linked."""

    path: Path
    manifest: Manifest
    kept: set[str]  # the symbols that the linker must not discard


@dataclass(frozen=True)
class _Recipe:
    """All that decides how an image is built, but for the contents of its files."""

    toolchain: Toolchain
    sources: list[Path]  # the user's
    flags: list[str]
    board_sources: list[Path]  # the agent, the start-up code and the port; none for a bare core
    board_flags: list[str]
    script: Path | None  # None leaves it to the toolchain

    @property
    def files(self) -> list[Path]:
        scripts = [self.script, _SHARED_SCRIPT] if self.script else []
        return [*self.sources, *self.board_sources, *scripts]

    def make_image(self, image: Path) -> Manifest:
        """Compile and link, with the image's folder as scratch space."""
        # sections.ld tells the user's functions, which it keeps, from the rest by the name of their object file.
        outputs = [image.with_name(f"{number}.kept.o") for number in range(len(self.sources))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            users_objects = pool.map(self._users_object, self.sources, outputs)
            board_objects = pool.map(self._board_object, self.board_sources)
            objects = [*users_objects, *board_objects]
        self._link(objects, image)
        manifest = Manifest({*map(str, self.files), *_linker_inputs(self.flags, self.script)})
        for each in objects:
            manifest.add(each.manifest)
        return manifest

    def object_digest(self, source: Path, scratch: Path) -> str:
        """Link-time optimisation is turned off here, as it would leave `.incbin` to the link."""
        output = scratch / f"{digest(bytes(source))}.o"
        self._run_compiler(source, output, [*self._flags_for(source), "-fno-lto"])
        return digest(output.read_bytes())

    def _users_object(self, source: Path, output: Path) -> _Object:
        if source.suffix in (".a", ".o"):
            return _Object(source, Manifest(), set())
        manifest = self._compile(source, output)
        defined = _global_symbols(output)
        if defined & _LOOP_ROUTINES and not self.toolchain.is_zig:  # or the user's own memset would call itself
            self._run_compiler(source, output, [GCC_KEEPS_LOOPS, *self.flags])
        return _Object(output, manifest, defined)

    def _board_object(self, source: Path) -> _Object:
        """A board's sources are the same in all its images and take most of the time, so their objects are cached."""
        key = (self.toolchain, source, self.board_flags)
        path, manifest = cached(key, f"{source.stem}.o", lambda path: self._compile(source, path), self.object_digest)
        return _Object(path, manifest, set())

    def _flags_for(self, source: Path) -> list[str]:
        return self.board_flags if source in self.board_sources else self.flags

    def _compile(self, source: Path, output: Path) -> Manifest:
        flags = self._flags_for(source)
        manifest = Manifest(self._run_compiler(source, output, flags))
        if any(_EMBEDDING.search(Path(file).read_bytes()) for file in manifest.files if os.path.isfile(file)):
            manifest.embedding[str(source)] = self.object_digest(source, output.parent)
            self._run_compiler(source, output, flags)  # again after the digest, so that an edit between them is seen
        return manifest

    def _run_compiler(self, source: Path, output: Path, flags: list[str]) -> set[str]:
        """Compile one source, and return its path and those of its headers."""
        rule = output.with_suffix(".d")
        arguments = [*flags, "-c", str(source), "-o", str(output), "-MD", "-MF", str(rule), "-MT", "inputs"]
        self.toolchain.run(arguments, source.name)
        if not rule.exists():  # assembly that is not preprocessed leaves none
            return {str(source)}
        return _prerequisites(os.fsdecode(rule.read_bytes()))

    def _link(self, objects: list[_Object], image: Path) -> None:
        libraries = [flag for flag in self.flags if _LIBRARY.fullmatch(flag)]
        arguments = [flag for flag in self.flags if flag not in libraries]
        arguments += [str(each.path) for each in objects]
        arguments += libraries  # a library serves only the objects before it
        if self.script:
            # Zig gives its linker no search path, so the shared script is named in full.
            text = self.script.read_bytes().replace(b"INCLUDE sections.ld", b'INCLUDE "%s"' % bytes(_SHARED_SCRIPT))
            # A test may use any function or variable, though nothing in the firmware does.
            kept = sorted({name for each in objects for name in each.kept})
            text += "".join(f'\nEXTERN("{name}")' for name in kept).encode()
            script = image.with_name("link.ld")
            script.write_bytes(text)
            arguments += ["-T", str(script)]
        self.toolchain.run([*arguments, *self.toolchain.link_flags, "-o", str(image)], "the image")


def _recipe(
    platform: Platform, sources: list[Path], flags: list[str], compiler: PathLike | None, script: PathLike | None
) -> _Recipe:
    folder = platform.folder
    if folder is None and platform.kind.has_line:
        raise HarnessError(f"{platform} is a bare core, which has no serial port to build for; name a board instead")
    core = platform.core or DEFAULT_CORE
    traits = traits_of(core)
    toolchain = toolchain_for(core, compiler, flags)
    command = [*toolchain.command, *_FLAGS]
    link_flags = list(toolchain.link_flags)
    # AVR links with avr-gcc's own script. That cannot tell the user's functions from the rest, so all of them stay.
    if traits is not avr.TRAITS:
        script = script or (folder.path if folder else TARGETS / "bare") / "link.ld"
        link_flags += ["-Wl,--gc-sections", "-Wl,-e,0"]

    board_sources = []
    if folder:
        agent = TARGETS / "agent"
        shared = TARGETS / traits.folder
        board_sources = [agent / "mcu_agent.c", shared / "startup.c", folder.path / "port.c"]
        command += [f"-I{agent}", f"-I{shared}", f"-DMCU_AGENT_BUFFER_BYTES={folder.buffer_bytes}"]
        command += [f"-DMCU_CLOCK_HZ={folder.clock_hz}UL", f"-DMCU_BAUD={folder.baud}UL"]
    # The user's macros and options are not meant for the board's files, but those that choose the machine must match.
    machine_flags = [flag for flag in flags if flag.startswith(("-m", "-DMCU_")) and flag != "-mllvm"]
    return _Recipe(
        toolchain=replace(toolchain, command=command, link_flags=link_flags),
        sources=sources,
        flags=flags,
        board_sources=board_sources,
        board_flags=["-Os", "-ffreestanding", *machine_flags],
        script=Path(script).absolute() if script else None,
    )


def _prerequisites(rule: str) -> set[str]:
    """Return the absolute paths that a compiler's Makefile rule lists, with Make's escapes undone."""
    listed = rule.split(": ", 1)[1].replace("\\\n", " ")
    words = re.findall(r"(?:\\[ #]|\S)+", listed)
    return {os.path.abspath(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words}


def _global_symbols(object_file: Path) -> set[str]:
    with object_file.open("rb") as file:
        if file.read(4) != b"\x7fELF":  # Clang's bitcode, under -flto
            return set()
        symbols = [symbol for table in ELFFile(file).iter_sections("SHT_SYMTAB") for symbol in table.iter_symbols()]
    defined = [symbol for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"]
    return {symbol.name for symbol in defined if symbol["st_info"]["bind"] != "STB_LOCAL"}


def _linker_inputs(flags: list[str], script: Path | None) -> set[str]:
    """Return the libraries and scripts that the flags or the linker script name, in each folder that has them."""
    words = [word for flag in flags for word in re.split("[,=]", flag)]
    folders = [""] + [word[2:] or following for word, following in pairwise([*words, ""]) if word.startswith("-L")]
    names = [re.sub("^(@|-T|-l:)", "", word) for word in words]
    names += [f"lib{word[2:]}.a" for word in words if _LIBRARY.fullmatch(word)]
    if script:
        names += _included_by(script)
    found: set[str] = set()
    while names:
        name = names.pop()
        for path in {os.path.abspath(os.path.join(folder, name)) for folder in folders} - found:
            if os.path.isfile(path):
                found.add(path)
                if path.endswith((".ld", ".lds", ".x")):
                    names += _included_by(Path(path))
    return found


def _included_by(script: Path) -> list[str]:
    return [name.strip('"') for name in re.findall(r'INCLUDE\s+("[^"]*"|\S+)', script.read_text(errors="replace"))]
