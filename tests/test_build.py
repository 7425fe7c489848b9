from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from harness import HarnessError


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


def test_flags_and_core_make_another_image(source):
    source.with_name("value.h").write_text("")
    assert [value(harness.build(source, flags=[f"-DVALUE={n}"])) for n in (3, 4)] == [3, 4]
    assert harness.Emulator(harness.build(source, "cortex-m3", flags=["-DVALUE=3"])).core == "cortex-m3"


def test_simultaneous_builds_give_one_whole_image(source):
    with ThreadPoolExecutor(4) as pool:
        (image,) = set(pool.map(harness.build, [source] * 4))
    assert value(image) == 1


def test_m4_uses_its_fpu(compile_text, compiler):
    source = "float root(float x) { return __builtin_sqrtf(x * x); }"
    call = harness.Emulator(compile_text(source, "cortex-m4", compiler=compiler)).call("root", -3)
    assert (call.value, call.instructions) == (3, 3)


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
