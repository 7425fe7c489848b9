"""Fixtures that all tests share: compilers, and folders that keep a run apart from the user's own."""

import ctypes.util
import hashlib
import shutil

import pytest

import harness

GCC = "arm-none-eabi-gcc"


@pytest.fixture(scope="session")
def gcc():
    if not shutil.which(GCC):
        pytest.skip("needs Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi")
    return GCC


@pytest.fixture(scope="session")
def require():
    """Skip unless the tools for a target are installed."""

    def check(target):
        program, package = ("riscv32", "misc") if target.startswith("riscv") else ("arm", "arm")
        if target.endswith("@qemu") and not shutil.which(f"qemu-system-{program}"):
            pytest.skip(f"needs Debian's qemu-system-{package}")
        if target.endswith("@simavr") and not (shutil.which("avr-gcc") and ctypes.util.find_library("simavr")):
            pytest.skip("needs Debian's simavr, gcc-avr and avr-libc")
        return target

    return check


@pytest.fixture(params=["clang", "gcc"])
def compiler(request):
    return request.getfixturevalue("gcc") if request.param == "gcc" else None


@pytest.fixture(scope="session")
def compile_text(tmp_path_factory):
    """Build C or assembly that is given as text."""
    folder = tmp_path_factory.mktemp("sources")

    def build(text, core="cortex-m4", *, file="main.c", script=None, **options):
        home = folder / hashlib.sha256(f"{text}{script}".encode()).hexdigest()[:12]
        home.mkdir(exist_ok=True)
        (home / file).write_text(text)
        if script:
            options["linker_script"] = home / "link.ld"
            options["linker_script"].write_text(script)
        return harness.build(home / file, core, **options)

    return build


@pytest.fixture(scope="session")
def assemble(compile_text):
    """An emulator with one function `f`, whose instructions are separated by semicolons.

    It is assembled for Cortex-M4 whatever core runs it, and starts at a page's start.
    """

    def emulator(code, core="cortex-m4", **options):
        lines = "\n".join(line.strip() for line in code.split(";"))
        text = f".syntax unified\n.thumb\n.text\n.global f\n.type f, %function\nf:\n{lines}\n.size f, . - f\n"
        return harness.Emulator(compile_text(text, file="f.S"), core=core, **options)

    return emulator


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Temporary sources and ports would leave images in the user's cache, and lock files in /tmp."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCU_HARNESS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MCU_HARNESS_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield
