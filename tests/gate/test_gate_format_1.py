"""Baselines of format 1, as release 0.2.0 wrote them.

format1/baseline.json is of format1/checks.txt, saved as test_fw.py, on firmware.S for the Cortex-M0+.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from in_process import PytestProject

import harness
from harness import timing
from harness.gate import storage

pytestmark = pytest.mark.quick

FOLDER = Path(__file__).with_name("format1")
SEEDED = {"search", "stream", "strategy"}


@pytest.fixture
def gate(tmp_path, monkeypatch, capsys):
    project = PytestProject(tmp_path, monkeypatch, capsys)
    monkeypatch.setattr(timing, "version_of", lambda core: 3)
    shutil.copy(FOLDER / "baseline.json", "baseline.json")
    shutil.copy(FOLDER / "checks.txt", "test_fw.py")

    def run(*options, **defines):
        """Gate a build with these macros, and return what is worse, by test."""
        elf = harness.build(FOLDER / "firmware.S", "cortex-m0plus", flags=[f"-D{k}={v}" for k, v in defines.items()])
        result = project.run(f"--mcu-firmware={elf}", "--mcu-baseline=baseline.json", *options)
        run.text = result.stdout.str().partition("mcu-harness gate")[2].partition("\n===")[0]
        sections = re.findall(r"^test_fw.py::test_(\w+):.*\n((?:  .*\n?)+)", run.text, re.MULTILINE)
        worse = {test: re.findall(r"  worse +(.*?)(?:  |$)", text, re.MULTILINE) for test, text in sections}
        worse = {test: found for test, found in worse.items() if found}
        assert result.ret == bool(worse), result.stdout.str()
        return worse

    return run


@pytest.mark.parametrize("name", ["first.json", "baseline.json"])
def test_it_opens_whole_and_survives_as_format_2(name, tmp_path):
    written = json.loads((FOLDER / name).read_text())
    record = storage.load(FOLDER / name, "baseline")
    (tmp_path / name).write_text(storage.dump(record))
    assert storage.load(tmp_path / name, "baseline") == record
    again = json.loads((tmp_path / name).read_text())
    assert again["images"] == written["images"]
    for old, new in zip(written["entries"], again["entries"], strict=True):
        for field in ("test", "check", "image", "seed", "timing_version", "histogram", "function_cycles", "cases"):
            assert new.get(field) == old[field]
        assert new["sets"]["fixed"]["digests"]["outputs"] == old["digests"]["outputs"]
        assert new["sets"]["tried"]["figures"]["worst cycles"][""] == old["worst"]["cycles"]


def test_facts_are_taken_from_its_sentences(tmp_path):
    document = json.loads((FOLDER / "first.json").read_text())
    document["entries"][0]["cycle_source"] = "modelled for cortex-m4 at 5 wait states with prefetch, on a virtual board"
    (tmp_path / "v1.json").write_text(json.dumps(document))
    facts = storage.load(tmp_path / "v1.json", "baseline").entries[0].facts
    assert (facts["place"], facts["flash wait states"], facts["flash prefetch"]) == ("virtual", 5, True)
    document["entries"][0]["cases"] = []
    (tmp_path / "v1.json").write_text(json.dumps(document))
    with pytest.raises(harness.HarnessError, match="damaged"):
        storage.load(tmp_path / "v1.json", "baseline")


def test_unchanged_image_passes_with_any_search(gate):
    assert not gate("--mcu-seed=77", "--mcu-limit=outputs=identical,cycles=0")
    assert "PASSED: 8 checks compared" in gate.text
    assert "format 1" in gate.text
    assert not re.search("better|allowed", gate.text)


def test_faster_image_passes(gate):
    assert not gate("--mcu-limit=outputs=identical", TURNS=90)


def test_errors_decisions_and_outputs_are_compared(gate):
    worse = gate(OFFSET=2)
    assert set(worse) == SEEDED | {"search_that_sweeps", "data", "statistics", "run"}
    assert "mean error on the recorded inputs" in worse["stream"]
    assert "worst error" in worse["statistics"]
    assert worse["run"][0].startswith("outputs changed on")


def test_decision_that_only_the_digest_shows(gate):
    assert gate("-k", "data", "--mcu-limit=error=99", OFFSET=9)["data"] == [
        "the decision changed on some of 1,075 inputs"
    ]
    assert not gate("-k", "data", "--mcu-limit=error=99,decisions=5", OFFSET=9)
    assert gate("-k", "data", "--mcu-limit=error=99,decisions=1", OFFSET=9)


def test_mean_cycles_are_bounded_by_the_histogram(gate):
    assert gate("-k", "budget", LOW_TURNS=10) == {"budget": ["mean cycles"]}


def test_other_data_fails(gate):
    Path("test_fw.py").write_text(Path("test_fw.py").read_text().replace("65536, 61", "65536, 60"))
    assert set(gate("-k", "data or statistics")) == {"data", "statistics"}


def test_search_that_finds_more_is_undecided_until_the_old_image_is_supplied(gate):
    document = json.loads(Path("baseline.json").read_text())
    (entry,) = (entry for entry in document["entries"] if entry["test"].endswith("test_search"))
    entry["cases"] = [case for case in entry["cases"] if case["error"] < 0.5]
    entry["worst"]["error"] = 0.5
    Path("baseline.json").write_text(json.dumps(document))
    only = "test_fw.py::test_search"
    assert not gate(only)
    (finding,) = gate(only, STAMP=1)["search"]
    place = Path(re.search(r"undecided.* is not at (\S+); put it there", finding)[1])
    place.parent.mkdir()
    shutil.copy(harness.build(FOLDER / "firmware.S", "cortex-m0plus"), place)
    assert not gate(only, STAMP=1)


def test_moving_it_gives_format_2_and_keeps_the_best(gate):
    move = "--mcu-save-baseline=baseline.json", "--mcu-limit=cycles=2%", "-k", "data"
    assert not gate(*move, TURNS=102)
    assert gate(*move, TURNS=104)
    assert not gate(*move)
    entries = storage.load(Path("baseline.json"), "baseline").entries
    assert [entry.test for entry in entries if not entry.from_format_1] == ["test_fw.py::test_data"]
    assert len(entries) == 8
