"""`harness.build`: what it compiles, what it keeps, and when its cache is used."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from harness import HarnessError
from harness.firmware.boards import TARGETS
from harness.firmware.toolchains import Toolchain


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "my project #1"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 1")
    (folder / "main.c").write_text('#include "value.h"\nint get(void) { return VALUE; }')
    return folder / "main.c"


def value(image):
    return harness.Emulator(image).call("get").value


def test_cached_until_a_header_changes(source, compiler):
    first = harness.build(source, compiler=compiler)
    made = first.stat().st_mtime_ns
    assert harness.build([str(source)], compiler=compiler).stat().st_mtime_ns == made
    source.with_name("value.h").write_text("#define VALUE 2")
    assert value(harness.build(source, compiler=compiler)) == 2
    assert value(first) == 1


def test_a_damaged_manifest_only_costs_a_build(source):
    manifest = harness.build(source).parents[1] / "manifest.json"
    for damaged in ("{", '{"files": 3}'):
        manifest.write_text(damaged)
        assert value(harness.build(source)) == 1


def test_a_boards_files_are_compiled_again_only_when_they_change(source, tmp_path, monkeypatch):
    board = shutil.copytree(TARGETS / "microbit", tmp_path / "board")
    header = board / "pins.h"
    header.write_text("int pin(void) { return 3; }\n")
    (board / "port.c").write_text('#include "pins.h"\n' + (board / "port.c").read_text())
    source.write_text("int pin(void); int get(void) { return pin(); }")
    assert value(harness.build(source, board)) == 3

    built = []
    run = Toolchain.run

    def recording(toolchain, arguments, subject):
        built.append(subject)
        return run(toolchain, arguments, subject)

    monkeypatch.setattr(Toolchain, "run", recording)
    header.write_text("int pin(void) { return 4; }\n")
    assert value(harness.build(source, board)) == 4
    assert sorted(built) == ["main.c", "port.c", "the image"]
    built.clear()
    harness.build(source, board, flags=["-mno-unaligned-access"])
    assert "startup.c" in built


def test_flags_and_core_make_another_image(source):
    source.with_name("value.h").write_text("")
    assert [value(harness.build(source, flags=[f"-DVALUE={n}"])) for n in (3, 4)] == [3, 4]
    assert harness.Emulator(harness.build(source, "cortex-m3", flags=["-DVALUE=3"])).core == "cortex-m3"


def test_simultaneous_builds_give_one_whole_image(source):
    with ThreadPoolExecutor(4) as pool:
        (image,) = set(pool.map(harness.build, [source] * 4))
    assert value(image) == 1


def test_m4_uses_its_fpu(compile_text, compiler):
    source = "float sqrtf(float); float root(float x) { return sqrtf(x * x); }"
    call = harness.Emulator(compile_text(source, "cortex-m4", compiler=compiler)).call("root", -3)
    assert (call.value, call.instructions) == (3, 3)


def test_a_small_memcpy_is_a_load(compile_text, compiler):
    source = """void *memcpy(void *, const void *, __SIZE_TYPE__);
    int pair(const short *x) { int both; memcpy(&both, x, 4); return both; }"""
    call = harness.Emulator(compile_text(source, compiler=compiler)).call("pair", [1, 2])
    assert (call.value, call.instructions) == (0x20001, 2)


def test_clang_calls_nothing_that_zig_lacks(compile_text):
    source = """float exp2f(float); float power(int n) { return exp2f(n); }
    int length(const int *s) { int n = 0; while (s[n]) n++; return n; }"""
    mcu = harness.Emulator(compile_text(source))
    assert (mcu.call("power", 3).value, mcu.call("length", [5, 6, 0]).value) == (8, 2)


def test_a_memset_of_your_own_does_not_call_itself(compile_text, compiler):
    source = """char bytes[9];
    void *memset(void *to, int c, __SIZE_TYPE__ n) { for (unsigned i = 0; i < n; i++) ((char *)to)[i] = c; return to; }
    """
    mcu = harness.Emulator(compile_text(source, compiler=compiler))
    mcu.call("memset", "&bytes", 7, 9)
    assert mcu.read("bytes[8]") == 7


@pytest.mark.parametrize("script", [None, "SECTIONS { .text 0x1000 : { *(.text*) } .data 0x20000000 : { *(.data*) } }"])
def test_unused_variables_are_kept(compile_text, compiler, script):
    source = "int zeroed, set = 4; const short table[2] = {5, 6}; int get(void) { return 1; }"
    mcu = harness.Emulator(compile_text(source, compiler=compiler, script=script))
    assert [mcu.read("zeroed"), mcu.read("set"), mcu.read("table[1]"), mcu.call("get").value] == [0, 4, 6, 1]


@pytest.mark.parametrize("kind", ["c", "s", "S"])
def test_a_changed_incbin_is_built_again(source, compiler, kind):
    weights = source.with_name("weights.bin")
    embedding = source.with_name(f"weights.{kind}")
    lines = [".section .rodata", ".global w", f'w: .incbin "{weights}"', ".text"]
    text = "\n".join(lines) + "\n"
    embedding.write_text(f"__asm({json.dumps(text)});" if kind == "c" else text)
    source.write_text("extern const char w[]; int get(void) { return w[0]; }")
    images = []
    for byte in (1, 1, 2):
        weights.write_bytes(bytes([byte]))
        image = harness.build([source, embedding], compiler=compiler)
        images.append((image, image.stat().st_mtime_ns))
    assert [value(image) for image, _ in images] == [1, 1, 2]
    assert images[0] == images[1]


def test_a_changed_library_or_included_script_is_linked_again(source, gcc):
    folder = source.parent
    source.write_text("int gain(void); extern char offset[]; int get(void) { return gain() + (int)offset; }")
    (folder / "link.ld").write_text("INCLUDE offset.ld\nSECTIONS { .text 0x1000 : { *(.text*) } }")

    def build(gain, offset):
        (folder / "offset.ld").write_text(f"offset = {offset};")
        (folder / "gain.c").write_text(f"int gain(void) {{ return {gain}; }}")
        subprocess.run([gcc, "-mcpu=cortex-m0plus", "-c", "gain.c"], cwd=folder, check=True)
        subprocess.run([f"{gcc}-ar", "rcsD", "libgain.a", "gain.o"], cwd=folder, check=True)
        return harness.build(source, flags=["-L", folder, "-lgain"], compiler=gcc, linker_script=folder / "link.ld")

    assert [value(build(*pair)) for pair in [(1, 10), (2, 10), (2, 20)]] == [11, 12, 22]


def test_builds_with_no_writable_home(source, gcc):
    code = f"import harness; image = harness.build({str(source)!r}, compiler={gcc!r}); print(image.exists(), image)"
    # Not even root can make a folder inside a file.
    environment = {name: text for name, text in os.environ.items() if "CACHE" not in name} | {"HOME": str(source)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    existed, image = printed.strip().split(" ", 1)
    assert existed == "True"
    assert not os.path.exists(image)


def test_errors(source):
    for arguments, options, message in [
        ([[]], {}, "no sources"),
        ([source.with_name("gone.c")], {}, "no file .*gone.c"),
        ([source, "avr"], {}, "choose one of"),
        ([source], {"flags": "-O0 -g"}, "is a list"),
        ([source], {"compiler": "no-such-gcc"}, "cannot find the compiler"),
    ]:
        with pytest.raises(HarnessError, match=message):
            harness.build(*arguments, **options)
    source.write_text("int get(void) { return oops; }")
    with pytest.raises(HarnessError, match=r"(?s)cannot build main.c.*oops"):
        harness.build(source)
