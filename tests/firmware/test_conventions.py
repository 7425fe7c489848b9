"""Functions that do not take their arguments where their C types imply. Each is called rightly, or refused."""

import io

import pytest
from elftools.elf.elffile import ELFFile

import harness
from harness import HarnessError
from harness.firmware.declarations import Packing, declared_packing
from harness.firmware.image import Image
from harness.firmware.listing import listing

OTHER_FLOAT_CONVENTION = """
#define BASE __attribute__((pcs("aapcs")))
typedef struct { float x, y; } point;
volatile int count;
__attribute__((noinline)) float half(float x) { return x / 2; }
%(pcs)s int takes(int p, float a, float b) { return p + 10 * a + 100 * b; }
%(pcs)s int takes_struct(point p) { return p.x + p.y; }
%(pcs)s float gives(int n) { return n + 0.5f; }
%(pcs)s float loads(const float *x) { return *x; }
%(pcs)s float passes_on(int n) { float y = half(n); count++; return y; }
BASE int no_floats(int n) { return n + 1; }
"""
FLOAT_CALLS = [
    ("takes", [1, 4, 7], 741),
    ("takes_struct", [{"x": 1, "y": 2}], 3),
    ("gives", [2], 2.5),
    ("loads", [[1.5]], 1.5),
    ("passes_on", [5], 2.5),
]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_another_float_convention_is_refused(compile_text, compiler, level):
    other, usual = (
        harness.Emulator(compile_text(OTHER_FLOAT_CONVENTION % {"pcs": pcs}, compiler=compiler, flags=[level]))
        for pcs in ("BASE", "")
    )
    assert other.call("no_floats", 1).value == 2
    for name, arguments, value in FLOAT_CALLS:
        assert usual.call(name, *arguments).value == value
        with pytest.raises(HarnessError, match=f"{name} passes floats in core registers"):
            other.call(name, *arguments)


def test_a_float_with_no_prototype_is_refused(compile_text, compiler):
    source = """int old(a) float a; { return a; }
    int fine(a, b) short a; double b; { return a + b; }"""
    mcu = harness.Emulator(compile_text(source, compiler=compiler, flags=["-w"]))
    assert mcu.call("fine", -3, 5).value == 2
    with pytest.raises(HarnessError, match="old has no prototype"):
        mcu.call("old", 1)


STAMP = """
struct %s stamp { long long ticks; };
struct %s log { long long ticks; int entries[30]; };
int low(int a, struct stamp s) { return a + s.ticks; }
int high(int a, struct stamp s) { return a + (s.ticks >> 32); }
int split(int a, struct log l) { return a + l.entries[a]; }
int stacked(int a, int b, int c, int d, int e, struct stamp s) { return e + s.ticks + (s.ticks >> 32); }
int stacked_high(int a, int b, int c, int d, int e, struct stamp s) { return e + (s.ticks >> 32); }
int stacked_low(int a, int b, int c, int d, int e, struct stamp s) { return e + s.ticks; }
int stacked_log(int a, int b, int c, int d, int e, struct log l) { return e + l.entries[e]; }
int ninth(int a, int b, int c, int d, int e, int f, int g, int h, int i, struct stamp s) {
    return i + s.ticks + (s.ticks >> 32);
}
"""
DECLARATIONS = {
    "plain": STAMP % ("", ""),
    "attribute": STAMP % (("__attribute__((packed))",) * 2),
    "pragma": "#pragma pack(4)" + STAMP % ("", ""),
    "macro": "#define TIGHT __attribute__((packed))" + STAMP % ("TIGHT", "TIGHT"),
}
TICKS = {"ticks": 20 << 32 | 300}
LOG = {"ticks": 0, "entries": list(range(100, 130))}
STAMP_CALLS = {
    "low": ([1, TICKS], 301),
    "high": ([1, TICKS], 21),
    "split": ([1, LOG], 102),
    "stacked": ([0, 0, 0, 0, 1, TICKS], 321),
    "stacked_high": ([0, 0, 0, 0, 1, TICKS], 21),
    "stacked_low": ([0, 0, 0, 0, 1, TICKS], 301),
    "stacked_log": ([0, 0, 0, 0, 1, LOG], 102),
    "ninth": ([*[0] * 8, 1, TICKS], 321),
}


def refused_functions(image):
    """Call every function of STAMP. Each must give the right answer, or else its name is returned."""
    refused = set()
    with harness.Emulator(image) as mcu:
        for name, (arguments, value) in STAMP_CALLS.items():
            if obstacle := mcu.image.function(name).signature.obstacle:
                assert "whether that is packed" in obstacle.reason
                with pytest.raises(HarnessError, match="pass it by pointer"):
                    mcu.call(name, *arguments)
                refused.add(name)
            else:
                assert mcu.call(name, *arguments).value == value, name
    return refused


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_a_struct_by_value_is_never_misplaced_by_its_packing(tmp_path, compiler, level, declaration):
    source = tmp_path / "stamp.c"
    source.write_text(DECLARATIONS[declaration])
    image = harness.build(source, "cortex-m4", compiler=compiler, flags=[level])
    # Optimised, these two read the same word of the stack, and Clang's DWARF does not say which half that is.
    in_doubt = {"plain": {"stacked_low"}, "attribute": {"stacked_high"}, "macro": {"stacked_high"}, "pragma": set()}
    expected = in_doubt[declaration] if compiler is None and level == "-O2" else set()
    assert refused_functions(image) == (expected if declaration == "macro" else set())
    source.unlink()
    assert refused_functions(image) == expected


@pytest.mark.parametrize("declaration", ["plain", "attribute"])
def test_a_packed_struct_on_the_stack_of_riscv(tmp_path, declaration):
    source = tmp_path / "stamp.c"
    source.write_text(DECLARATIONS[declaration])
    image = harness.build(source, "hazard3")
    source.unlink()
    assert not refused_functions(image)


@pytest.mark.parametrize(
    ("text", "name", "packing"),
    [
        ("struct s {\n long long a; /* packed; } */\n struct { int b; } c;\n} one, *two;", "s", Packing.UNPACKED),
        ("typedef struct {\n long long a;\n} STAMP;\nstruct __packed next { int a; };", "", Packing.UNPACKED),
        ("struct __packed t { int a; }; struct s : public base { long long a; };", "s", Packing.UNPACKED),
        ("struct s { long long a; } __attribute__((packed));", "s", Packing.PACKED),
        ("struct s { long long a; } TIGHT;", "s", Packing.UNKNOWN),
        ("typedef struct { long long a; } tight stamp;", "", Packing.UNKNOWN),
        ("struct s { long long a __attribute__((packed)); };", "s", Packing.UNKNOWN),
        ("typedef struct { int a; } one; typedef __packed struct { long long a; } two;", "", Packing.UNKNOWN),
        ("struct edited_since { long long a; };", "s", Packing.UNKNOWN),
    ],
)
def test_what_a_declaration_says_of_packing(tmp_path, text, name, packing):
    (tmp_path / "stamp.h").write_text(f"// the first line\n{text}")
    assert declared_packing(tmp_path / "stamp.h", 2, name) is packing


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
