"""Images from a user's own toolchain, and advice on its flags that has to work when it is pasted.

IAR's and Keil's compilers are not at hand, so GCC's images are given their marks here.
"""

import re
import struct
import subprocess

import pytest

import harness
from harness import HarnessError
from harness.firmware.image import Image

pytestmark = pytest.mark.quick

KEIL = "Component: ARM Compiler 5.06 update 7 (build 960) Tool: armlink [4d3601]\0ArmLink --strict --cpu={} --map\0"
IAR = "IAR ELF Linker V7.40.2.8542/W32 for ARM\0main.o -o c.out\0Input comments:\0C:\\main.c --cpu={} -On\0"


@pytest.fixture
def link(tmp_path, gcc):
    """Build as a project of the user's own would, discarding what is not used."""

    def build(text, *flags, file="main.cpp"):
        (tmp_path / file).write_text(text + "\nint main() { return USE; }")
        options = ["-mcpu=cortex-m4", "-O2", "-g", "-nostdlib", "-e", "main", "-ffunction-sections", "-DUSE=0", "-w"]
        subprocess.run([gcc, *options, "-Wl,--gc-sections", *flags, file, "-o", "a.elf"], cwd=tmp_path, check=True)
        return tmp_path / "a.elf"

    return build


def replace_section(elf, name, contents, *options):
    elf.with_name("section").write_bytes(contents)
    update = f"--update-section={name}={elf.with_name('section')}"
    subprocess.run(["arm-none-eabi-objcopy", update, *options, elf], check=True)


def test_an_index_with_no_padding(link):
    elf = link("int twice(int x) { return 2 * x; }", "-Wl,-u,twice", file="main.c")
    twice = Image(elf).function("twice").address
    replace_section(elf, ".debug_aranges", struct.pack("<IHIBB4I", 24, 2, 0, 4, 0, twice, 4, 0, 0))
    assert harness.Emulator(elf).call("twice", 4).value == 8


@pytest.mark.parametrize(
    ("comment", "core", "abi"),
    [
        (KEIL.format("Cortex-M4.fp.sp"), "cortex-m4", "aapcs-vfp"),
        (KEIL.format("Cortex-M4.fp --fpu=SoftVFP+FPv4-SP"), "cortex-m4", "aapcs"),
        (KEIL.format("Cortex-M7.fp.dp"), "cortex-m7", "aapcs-vfp"),
        (KEIL.format("Cortex-M0+"), "cortex-m0plus", "aapcs"),
        (IAR.format("Cortex-M4 -e --fpu=VFPv4_sp"), "cortex-m4", "aapcs-vfp"),
        (IAR.format("Cortex-M3 -e --fpu=None"), "cortex-m3", "aapcs"),
    ],
)
def test_core_and_float_abi_come_from_the_command_line(link, comment, core, abi):
    elf = link("")
    replace_section(elf, ".comment", comment.encode(), "--remove-section=.ARM.attributes")
    image = Image(elf)
    assert (image.architecture.core().name, image.abi) == (core, abi)
    assert re.fullmatch(r"ARM Compiler 5.06 update 7 \(build 960\)|IAR ELF Linker V7.40.2.8542", image.compiler)


def test_hard_float_that_only_the_attributes_state(link):
    elf = link("float half(float x) { return x / 2; }", "-mfloat-abi=hard", "-Wl,-u,half", file="main.c")
    contents = bytearray(elf.read_bytes())
    contents[37] = 0  # the float bits of e_flags
    elf.write_bytes(contents)
    assert harness.Emulator(elf).call("half", 3).value == 1.5


def test_compressed_variables_have_their_full_size(link):
    elf = link("int table[64] = {1}; void __decompress(void) {}", "-Wl,-u,table,-u,__decompress", file="main.c")
    assert not Image(elf).needs_start_up
    replace_section(elf, ".data", bytes(8))
    image = Image(elf)
    assert (image.ram_bytes, image.variables("table")[0].size, image.needs_start_up) == (256, 256, True)


@pytest.mark.parametrize(
    ("source", "name", "flags"),
    [
        ("int predict(int x) { return 2 * x; }", "predict", []),
        ("namespace a { int predict(int x) { return 2 * x; } }\nint predict(char) { return 0; }", "a::predict", []),
        ("struct N { static int predict(int); }; int N::predict(int x) { return 2 * x; }", "N::predict", ["-gdwarf-3"]),
        ('namespace a { extern "C" int predict(int x) { return 2 * x; } }', "a::predict", []),
        ("inline int predict(int x) { return 2 * x; } volatile int v;", "predict", ["-DUSE=predict(v)"]),
        ("static int predict(int x) { return 2 * x; } volatile int v;", "predict", ["-DUSE=predict(v)"]),
    ],
)
def test_advice_keeps_a_cpp_function(link, source, name, flags):
    with pytest.raises(HarnessError) as caught:
        harness.Emulator(link(source, *flags)).call(name, 4)
    advice = str(caught.value)
    if 'non-static and extern "C"' in advice:
        source = source.replace("static", 'extern "C"')
    if "__attribute__((used))" in advice:
        source = "__attribute__((used)) " + source
    assert harness.Emulator(link(source, *flags, re.search(r"-Wl,\S+", advice)[0])).call(name, 4).value == 8


def test_advice_keeps_a_variable(link):
    source = "namespace net { int gain = 5; }"
    with pytest.raises(HarnessError, match="discarded") as caught:
        harness.Emulator(link(source, "-fdata-sections")).read("net::gain")
    advice = re.search(r"-Wl,\S+", str(caught.value))[0]
    assert harness.Emulator(link(source, "-fdata-sections", advice)).read("net::gain") == 5


def test_a_method_is_not_ambiguous_with_its_thunk(link):
    source = """struct A { virtual int a(); }; struct B { virtual int run(); }; struct C : A, B { int run(); };
    int A::a() { return 0; } int B::run() { return 1; } int C::run() { return 2; } C c;"""
    image = Image(link(source, "-fno-rtti", "-Wl,-u,c"))
    assert image.function("C::run").address == image.address_of("_ZN1C3runEv")


def test_coverage_lists_only_sources_that_genhtml_can_read(tmp_path, gcc):
    source = tmp_path / "third.c"
    report = tmp_path / "lcov.info"
    source.write_text("float third(float x) { return x / 3; }")
    mcu = harness.Emulator(harness.build(source, compiler=gcc))
    mcu.call("third", 1)
    assert len(mcu.coverage()) > 1  # libgcc's division has lines too
    mcu.save_coverage(report)
    assert re.findall("SF:(.*)", report.read_text()) == [str(source)]
    source.unlink()
    mcu.save_coverage(report)
    assert report.read_text().count("SF:") == len(mcu.coverage())
