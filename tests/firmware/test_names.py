"""C++ names, statics, and functions that the build has changed or dropped."""

import subprocess

import numpy as np
import pytest

import harness
from harness import HarnessError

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
    assert [mcu.call(name, 2).value for name in ("scale(int)", "dsp::scale(float)", "times", "times<5>")] == [
        4,
        6,
        10,
        10,
    ]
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
    options = [
        "-mcpu=cortex-m4",
        "-O2",
        "-g",
        "-nostdlib",
        "-ffunction-sections",
        "-Wl,--gc-sections,-e,entry",
        "a.c",
        "-o",
        "a.elf",
    ]
    subprocess.run([gcc, *options, *flags], cwd=tmp_path, check=True)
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
