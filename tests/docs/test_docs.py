"""Every Python example below the opening of a page runs, and every link in the manual leads somewhere."""

import contextlib
import inspect
import re
import shutil
from pathlib import Path

import dense_network
import numpy as np
import pytest
import soundfile
from folders import ROOT, SOURCES
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import Input, Output, sensors

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("fixtures/**/*.md")])
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in ROOT.glob("docs/*.md")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text().partition("\n## ")[2], re.DOTALL), 1
    )
}


def reference(x):
    return (x[:, :2] + [0, 0.5]) / 256


def setting(code, stack, monkeypatch, request):
    """The names and files that an example takes for granted."""
    source = SOURCES / "manual.c"
    image = harness.build(source, "mps2-an386", flags=["-DAPPLICATION"])
    shutil.copy(image, "app.elf")
    mcu = harness.Emulator(image)

    def model_on(target):
        return target.model("predict", Input(np.uint8, 3, max_value=15), Output(np.int16, 2, scale=2**-12))

    rows = np.random.default_rng(0).integers(0, 16, (20, 3), np.uint8)
    names = {"mcu": mcu, "mcus": [mcu, harness.Emulator(image)], "model": model_on(mcu), "reference": reference}
    names |= {
        "inputs": rows,
        "images": rows,
        "labels": reference(rows).argmax(1),
        "samples": [1, 2],
        "board": "cortex-m4",
    }
    Path("field.csv").write_text("red,green,infrared\n1,2,3\n")
    if "weights.c" in code:
        request.getfixturevalue("gcc")
        shutil.copy(source, "model.c")
        Path("weights.c").write_text("const int bits = BITS;")
    if "on_board" in code:
        board = stack.enter_context(harness.Board(harness.build(source, "mps2-an386"), "virtual", board="mps2-an386"))
        names |= {"emulated": names["model"], "on_board": model_on(board)}
    if "node.elf" in code:
        node = ROOT / "fixtures" / "sensor_task" / "firmware" / "node.c"
        shutil.copy(harness.build(node, "cortex-m4", linker_script=node.with_suffix(".ld")), "node.elf")
    if "console" in code:
        elf = harness.build(source, "mps2-an386", flags=["-DCONSOLE"])
        names["console"] = stack.enter_context(harness.Console("virtual", elf=elf, board="mps2-an386"))
    if "tflite" in code:
        names["mcu"] = harness.Emulator(dense_network.firmware(request.getfixturevalue("compile_text")))
        Path("model.tflite").write_bytes(dense_network.tflite())
    if "audio" in code:
        monkeypatch.setattr("harness.checks.context.context.effort", 0.02)
        names |= {"model": mcu.model("first", Input(np.int16, 16_000)), "reference": lambda x: x[:, 0]}
    if "Dataset(" in code:
        for number, word in enumerate(["no", "yes"]):
            Path("clips", word).mkdir(parents=True)
            soundfile.write(f"clips/{word}/a.wav", np.eye(2)[[number, 1 - number]] / 2, 16_000)
        Path("two.c").write_text("void two(const short *x, short *y) { y[0] = x[0]; y[1] = x[1]; }")
        model = harness.Emulator(harness.build("two.c")).model("two", Input(np.int16, 16_000), Output(np.int16, 2))
        names |= {"model": model, "reference": lambda x: x[:, :2]}
    return names


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:Port 8787"
)
@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_example(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        names = setting(EXAMPLES[name], stack, monkeypatch, request)
        names |= {"harness": harness, "Input": Input, "Output": Output, "sensors": sensors}
        names |= {"np": np, "pytest": pytest, "given": given, "st": st, "__name__": __name__}
        exec(EXAMPLES[name], names)
        for test in [value for key, value in names.items() if key.startswith("test_")]:
            test(**{parameter: names[parameter] for parameter in inspect.signature(test).parameters})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:harness|tests|targets|benchmarks|fixtures)/[a-z0-9_/.]+)[` ]", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []
