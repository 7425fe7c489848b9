"""Images of IAR, Keil and Rust, and advice that has to work when it is pasted.

Those compilers are not at hand, so GCC's and Clang's images are given their marks here.
"""

import io
import re
import struct
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

import harness
from harness import HarnessError
from harness.firmware.image import Image
from harness.firmware.listing import listing
from harness.firmware.symbols import Symbol, matching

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
    ("mangled", "names"),
    [
        ("_ZN3app3net7predict17h14b4e7d6ff795996E", ["predict", "net::predict", "app::net::predict"]),
        ("_RNvNtCs2OpA4fNwd7R_1r3net7predict", ["predict", "r::net::predict"]),
        ("_RNvMs0_Cs2OpA4fNwd7R_1rNtB5_3Big5first", ["Big::first", "r::Big::first"]),
        ("_RINvNtCs2OpA4fNwd7R_1r3net3genlEB4_", ["net::gen", "gen<i32>"]),
        ("_RNvXs_Cs2OpA4fNwd7R_1rNtB4_3BigNtB4_5Layer3run", ["Big::run", "<r::Big as r::Layer>::run"]),
        (
            "_ZN35_$LT$r..Big$u20$as$u20$r..Layer$GT$3run17heb88ccc1db9843c8E.llvm.42",
            ["Big::run", "<r::Big as r::Layer>::run"],
        ),
    ],
)
def test_rust_paths(mangled, names):
    symbol = Symbol(mangled, 0, 4, is_code=True, is_variable=False)
    assert not symbol.suffix
    assert all(matching([symbol], name) == [symbol] for name in names)
    assert not matching([symbol], "other::" + names[0])


def test_rust_is_called_only_where_it_agrees_with_c(compile_text, tmp_path):
    """Rust passes the fields of a Pixel in two registers, where C packs them into one."""
    source = """
    typedef struct { unsigned char red, green; } Pixel;
    typedef struct { const short *data_ptr; unsigned length; } Slice;
    int gain(Pixel p, int g) __asm("_ZN3net4gain17h0123456789abcdefE");
    int last(Slice s, int g) __asm("_ZN3net4last17h0123456789abcdefE");
    int gain(Pixel p, int g) { return g; }
    int last(Slice s, int g) { return s.data_ptr[s.length - 1] * g; }
    Pixel grey(unsigned char level) { return (Pixel){level, level}; }
    """
    contents = bytearray(compile_text(source).read_bytes())
    elf = ELFFile(io.BytesIO(contents))
    language = next(elf.get_dwarf_info().iter_CUs()).get_top_DIE().attributes["DW_AT_language"]
    contents[elf.get_section_by_name(".debug_info")["sh_offset"] + language.offset] = 0x1C
    (tmp_path / "rust.elf").write_bytes(contents)
    mcu = harness.Emulator(tmp_path / "rust.elf")
    assert mcu.call("net::last", {"data_ptr": [1, 2, 3], "length": 3}, 2).value == 6
    with pytest.raises(HarnessError, match=r'takes p by value.*extern "C"'):
        mcu.call("net::gain", {"red": 1, "green": 2}, 7)
    with pytest.raises(HarnessError, match=r"returns .*by value"):
        mcu.call("grey", 1)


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


def test_a_pointer_that_llvm_replaced_by_its_target_is_refused(compile_text):
    source = """
    __attribute__((noinline)) static int promoted(const int *p, int k) { return *p * k; }
    __attribute__((noinline)) static int in_a_table(void *unused, int k) { return 3 * k; }
    __attribute__((noinline)) static int registered(void *unused, int k) { return 4 * k; }
    void *table[] = {in_a_table}, *volatile hook;
    int run(int *p, int k) { hook = registered; return promoted(p, k) + promoted(p + 1, k + 1); }
    """
    mcu = harness.Emulator(compile_text(source, flags=["-Xclang", "-O3"]))
    assert (mcu.call("in_a_table", None, 2).value, mcu.call("registered", None, 2).value) == (6, 8)
    with pytest.raises(HarnessError, match="had its arguments changed"):
        mcu.call("promoted", [5], 2)


def test_a_class_that_is_described_in_part_refuses_only_its_own_function(compile_text):
    source = """struct Far { Far(); long long n; }; struct Near { Far far; int k; };
    int take(Near near) { return near.k; } int one() { return 1; }"""
    lines = "\n".join(listing(Image(compile_text(source, file="main.cpp", flags=["-fno-exceptions"])), ""))
    assert "int one()" in lines
    assert "take cannot be called, as the debug information does not list the fields of struct Far" in lines


def test_a_static_is_not_ambiguous_with_its_guard(compile_text, compiler):
    source = "volatile int seed = 5; int next() { static int count = seed; return ++count; }"
    flags = ["-fno-threadsafe-statics", "-fno-exceptions"]
    mcu = harness.Emulator(compile_text(source, file="main.cpp", compiler=compiler, flags=flags))
    mcu.call("next")
    assert mcu.read("count") == mcu.read("next::count") == 6


def test_a_method_is_not_ambiguous_with_its_thunk(link):
    source = """struct A { virtual int a(); }; struct B { virtual int run(); }; struct C : A, B { int run(); };
    int A::a() { return 0; } int B::run() { return 1; } int C::run() { return 2; } C c;"""
    image = Image(link(source, "-fno-rtti", "-Wl,-u,c"))
    assert image.function("C::run").address == image.address_of("_ZN1C3runEv")


def test_every_choice_that_is_offered_works(tmp_path, compiler):
    text = """__attribute__((noinline, used)) static int helper(void) { return %d; }
    int NAME(void) { static volatile int level = 7; return helper() + level; }"""
    sources = [tmp_path / "one" / "part.c", tmp_path / "two" / "part.c"]
    for number, source in enumerate(sources):
        source.parent.mkdir()
        source.write_text(text.replace("NAME", source.parent.name) % number + "int level = 3;" * number)
    mcu = harness.Emulator(harness.build(sources, compiler=compiler))

    def choices(action):
        with pytest.raises(HarnessError, match="choose one of") as caught:
            action()
        return re.findall("'(.+?)'", str(caught.value).partition("choose")[2])

    helpers = choices(lambda: mcu.call("helper"))
    assert sorted(mcu.call(name).value for name in helpers) == [0, 1]
    assert {mcu.image.names.unique(symbol) for symbol in mcu.image.symbols if symbol.name == "helper"} == set(helpers)
    assert mcu.image.names.unique(mcu.image.names.function("one")) == "one"
    assert (mcu.read("::level"), mcu.read("one::level")) == (3, 7)
    if compiler:  # Clang's names of statics differ from the global's
        assert sorted(map(mcu.read, choices(lambda: mcu.read("level")))) == [3, 7, 7]


def test_coverage_lists_only_sources_that_genhtml_can_read(tmp_path, gcc):
    source, report = tmp_path / "third.c", tmp_path / "lcov.info"
    source.write_text("float third(float x) { return x / 3; }")
    mcu = harness.Emulator(harness.build(source, compiler=gcc))
    mcu.call("third", 1)
    assert len(mcu.coverage()) > 1  # libgcc's division has lines too
    mcu.save_coverage(report)
    assert re.findall("SF:(.*)", report.read_text()) == [str(source)]
    source.unlink()
    mcu.save_coverage(report)
    assert report.read_text().count("SF:") == len(mcu.coverage())
