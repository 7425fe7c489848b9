"""The compilers that `build` can drive, and the flags that aim each of them at a core."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs

from harness.errors import HarnessError
from harness.files import is_writable
from harness.firmware.build_cache import build_folder
from harness.isa import avr, riscv
from harness.isa.cores import Core, core_named
from harness.isa.sets import traits_of

PathLike = str | os.PathLike[str]

GCC_KEEPS_LOOPS = "-fno-tree-loop-distribute-patterns"  # GCC otherwise replaces some loops by memset and its like

# Zig turns on UBSan, frame pointers, unwind tables and NDEBUG by itself; GCC does none of that.
_ZIG_FLAGS = ["-fno-sanitize=undefined", "-fomit-frame-pointer", "-fno-unwind-tables", "-UNDEBUG"]
# Zig also implies -ffreestanding. With that turned off, Clang would replace loops and exp2f by routines that Zig's
# runtime lacks (wcslen, ldexpf), or that take three times as long as the loop (memcpy on Cortex-M0+).
_ZIG_FLAGS += ["-fhosted", "-mllvm", "-disable-loop-idiom-all"]
_ZIG_FLAGS += ["-Xclang", "-fno-builtin-exp2f", "-Xclang", "-fno-builtin-exp2"]
_ZIG_FPUS = {"fpv4-sp-d16": "+vfp4d16sp", "fpv5-sp-d16": "+fp_armv8d16sp", "fpv5-d16": "+fp_armv8d16"}


@dataclass(frozen=True)
class Toolchain:
    """A compiler, set up to compile and link for one core."""

    command: Sequence[str]  # the program, and the flags of every step
    version: str  # changes whenever the program is replaced
    link_flags: Sequence[str] = ()
    is_zig: bool = False

    def run(self, arguments: Sequence[str], subject: str) -> str:
        """Run the compiler and return what it printed. If it fails, the error says that `subject` cannot be built."""
        command = [*self.command, *arguments]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=self._environment())
        except OSError as error:
            raise HarnessError(f"cannot run the compiler {command[0]}: {error.strerror}; install it again") from None
        if done.returncode:
            raise HarnessError(f"cannot build {subject}:\n{(done.stderr + done.stdout).strip()}")
        return done.stdout.strip()

    def _environment(self) -> dict[str, str] | None:
        """Zig keeps its runtime in the user's home. If that is not writable, the build cache takes its place."""
        if not self.is_zig or "ZIG_GLOBAL_CACHE_DIR" in os.environ:
            return None
        if is_writable(platformdirs.user_cache_path("mcu-harness")):
            return None
        return {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(build_folder("zig"))}


def toolchain_for(core: str, compiler: PathLike | None, flags: Sequence[str]) -> Toolchain:
    """Return the GCC that `compiler` names, or else the default compiler. The user's `flags` may choose libraries."""
    traits = traits_of(core)
    if traits is avr.TRAITS:
        return _gcc(compiler or "avr-gcc", [f"-mmcu={core}", "-gdwarf-4", "-std=gnu11"], ["-lm"])
    if traits is riscv.TRAITS:
        return _riscv_gcc(compiler, core_named(core), flags) if compiler else _riscv_zig(core_named(core))
    return _arm_gcc(compiler, core_named(core)) if compiler else _arm_zig(core_named(core))


def _arm_gcc(compiler: PathLike, core: Core) -> Toolchain:
    floats = ["-mfloat-abi=hard", f"-mfpu={core.fpu}"] if core.fpu else ["-mfloat-abi=soft"]
    return _gcc(compiler, ["-mthumb", f"-mcpu={core.name}", *floats], ["-nostartfiles", "-lm"])


def _arm_zig(core: Core) -> Toolchain:
    cpu = core.cpu.replace("-", "_")
    if core.fpu:  # the hard-float ABI alone still computes in software
        cpu += _ZIG_FPUS[core.fpu]
    if core.is_armv8m and core.has_dsp:  # the extension is optional there, so Zig does not assume it
        cpu += "+dsp"
    return _zig("thumb-freestanding-eabihf" if core.fpu else "thumb-freestanding-eabi", cpu)


def _riscv_gcc(compiler: PathLike, core: Core, flags: Sequence[str]) -> Toolchain:
    # The older specification has Zicsr in I. So -march need not name it, and still matches one of GCC's libraries.
    target = ["-misa-spec=2.2", f"-march=rv32{core.extensions}", "-mabi=ilp32"]
    gcc = _gcc(compiler, target, ["-nostartfiles", "-lm"])
    has_c_library = os.path.isabs(gcc.run([*flags, "-print-file-name=libm.a"], "the image"))
    if has_c_library:  # Debian's has none
        return gcc
    command = [*gcc.command, "-ffreestanding", "-fbuiltin", GCC_KEEPS_LOOPS]
    return replace(gcc, command=command, link_flags=["-nostdlib", "-lgcc"])


def _riscv_zig(core: Core) -> Toolchain:
    features = [*core.extensions.removeprefix("i"), "zicsr", "zifencei"]
    return _zig("riscv32-freestanding-none", "+".join(["generic_rv32", *features]))


def _gcc(compiler: PathLike, target: list[str], link_flags: list[str]) -> Toolchain:
    program = shutil.which(compiler)
    if program is None:
        packages = " (on Debian: gcc-avr and avr-libc)" if compiler == "avr-gcc" else ""
        raise HarnessError(f"cannot find the compiler {str(compiler)!r}; install it{packages} or pass its full path")
    return Toolchain([program, *target], _version_of(program), link_flags)


def _zig(target: str, cpu: str) -> Toolchain:
    """The program is run directly, as starting it through `python -m ziglang` takes longer than compiling a file."""
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and Path(package.origin).with_name("zig.exe" if os.name == "nt" else "zig")
    if not program or not program.is_file():
        raise HarnessError(
            'there is no C compiler; install mcu-harness with its "build" extra, or pass compiler="arm-none-eabi-gcc"'
        )
    command = [str(program), "cc", "-target", target, f"-mcpu={cpu}", *_ZIG_FLAGS]
    return Toolchain(command, _version_of(program), is_zig=True)


def _version_of(program: PathLike) -> str:
    """The file's size and time stand for its version, which the program would take a process to tell."""
    status = os.stat(program)
    return f"{status.st_size} {status.st_mtime_ns}"
