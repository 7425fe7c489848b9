"""C++ and Rust names, statics, and functions that the build has changed or dropped."""

import re
import subprocess

import numpy as np
import pytest

import harness
from harness import HarnessError
from harness.firmware.symbols import Symbol, matching

pytestmark = pytest.mark.quick

CPP = """
#define KEEP __attribute__((used, noinline))
namespace dsp {
struct Padding { int unused[3]; };
struct Gain { int gain; KEEP int apply(int x) const { return gain * x; } };
struct Net : Padding, Gain {
    KEEP Net(int g) { gain = g; }
    KEEP static int version() { return 7; }
    KEEP void add(const int &by) { gain += by; }
};
KEEP int scale(int x) { return 2 * x; }
KEEP float scale(float x) { return 3 * x; }
template <int N> KEEP int times(int x) { return N * x; }
template int times<5>(int);
struct Owner { int *held; ~Owner() { *held = 0; } };
KEEP int take(Owner owner) { return *owner.held; }
KEEP int Init() { return 1; }
}
namespace other { KEEP int Init() { return 2; } }
namespace { __attribute__((used)) dsp::Net net(3); }
KEEP void *keep() { return &net; }
KEEP int count() { static volatile int calls = 40; return calls = calls + 1; }
"""


def test_cpp(compile_text, compiler):
    mcu = harness.Emulator(compile_text(CPP, file="main.cpp", compiler=compiler, flags=["-fno-exceptions"]))
    assert mcu.call("dsp::Gain::apply", "net", 5).value == 15
    mcu.call("Net::add", "&net", 1)
    assert (mcu.read("net.gain"), mcu.call("apply", {"gain": 2}, x=4).value) == (4, 8)
    mcu.call("dsp::Net::Net", "net", 9)
    assert mcu.read("net")["gain"] == 9
    for name, value in {"scale(int)": 4, "dsp::scale(float)": 6, "times": 10, "times<5>": 10}.items():
        assert mcu.call(name, 2).value == value
    assert (mcu.call("version").value, mcu.call("other::Init").value, mcu.call("count").value) == (7, 2, 41)
    assert mcu.read("count::calls") == mcu.read("calls") == 41
    for name, arguments, message in [
        ("scale", [1], r"choose one of .*'dsp::scale\(float\)'"),
        ("Init", [], "choose one of 'dsp::Init', 'other::Init'"),
        ("apply", [1], "name the object first"),
        ("take", [{"held": None}], "not plain data"),
    ]:
        with pytest.raises(HarnessError, match=message):
            mcu.call(name, *arguments)


@pytest.mark.parametrize("flags", [[], ["-gdwarf-5"]], ids=["default", "dwarf5"])
def test_file_selects_a_static(tmp_path, compiler, flags):
    files = [tmp_path / "one" / "util.c", tmp_path / "two" / "util.c", tmp_path / "b.c"]
    for number, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        used = "__attribute__((used)) static"
        file.write_text(
            f"{used} volatile short level = {number}; {used} int helper(void) {{ return level + {number}; }}"
        )
    mcu = harness.Emulator(harness.build(files, compiler=compiler, flags=flags))
    assert [mcu.call(f"{file}:helper").value for file in ("one/util.c", "two/util.c", "b.c")] == [0, 2, 4]
    assert mcu.read("two/util.c:level") == 1
    with pytest.raises(HarnessError, match=r"2 functions named 'util.c:helper'; choose one of '.*one/util.c:helper'"):
        mcu.call("util.c:helper")
    with pytest.raises(HarnessError, match="3 variables named 'level'"):
        mcu.read("level")
    with pytest.raises(HarnessError, match=r"it has one in .*\.c"):
        mcu.call("c.c:helper")


@pytest.mark.parametrize("flags", [[], ["-flto"]], ids=["plain", "lto"])
def test_inlined_and_discarded_functions(tmp_path, gcc, flags):
    (tmp_path / "a.c").write_text("""
        static int small(int x) { return x * x + 1; }
        int unused(int x) { return x - 1; }
        static volatile struct { short calls; } seen;
        int entry(int x) { return seen.calls++ + small(x); }""")
    options = ["-mcpu=cortex-m4", "-O2", "-g", "-nostdlib", "-ffunction-sections", "-Wl,--gc-sections,-e,entry"]
    subprocess.run([gcc, *options, *flags, "a.c", "-o", "a.elf"], cwd=tmp_path, check=True)
    mcu = harness.Emulator(tmp_path / "a.elf")
    assert mcu.call("entry", 3).value == 10
    assert mcu.read("seen") == {"calls": 1}
    with pytest.raises(HarnessError, match=r"'small' was inlined.*non-static"):
        mcu.call("small", 1)
    with pytest.raises(HarnessError, match=r"discarded 'unused'.*-Wl,-u,unused"):
        mcu.call("unused", 1)


def test_statics_of_functions(compile_text, compiler):
    source = "".join(f"int {name}(void) {{ static volatile int n = {ord(name)}; return n++; }}" for name in "ab")
    mcu = harness.Emulator(compile_text(source, compiler=compiler))
    assert (mcu.read("a::n"), mcu.read("b::n")) == (97, 98)
    with pytest.raises(HarnessError, match=r"choose one of '[ab]::n', '[ab]::n'"):
        mcu.read("n")


def test_variables_without_debug_information(compile_text, gcc):
    mcu = harness.Emulator(
        compile_text("short table[2] = {1, 2}; int f(void) { return table[1]; }", flags=["-g0"], compiler=gcc)
    )
    with pytest.raises(HarnessError, match="pass a shape and a NumPy type"):
        mcu.read("table")
    mcu.write("table", np.int16([3, 4]))
    assert mcu.read("table", 2, np.int16).tolist() == [3, 4]
    assert mcu.call("f", returns=np.int32).value == 4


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


def test_a_static_is_not_ambiguous_with_its_guard(compile_text, compiler):
    source = "volatile int seed = 5; int next() { static int count = seed; return ++count; }"
    flags = ["-fno-threadsafe-statics", "-fno-exceptions"]
    mcu = harness.Emulator(compile_text(source, file="main.cpp", compiler=compiler, flags=flags))
    mcu.call("next")
    assert mcu.read("count") == mcu.read("next::count") == 6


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


def test_two_statics_of_one_name(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.c").write_text(f"__attribute__((used)) static int helper(void) {{ return '{name}'; }}")
    with pytest.raises(HarnessError, match="2 functions named 'helper'"):
        harness.Emulator(harness.build(sorted(tmp_path.glob("*.c")))).call("helper")
