import re

from folders import ROOT

README = ROOT.joinpath("README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_example_prints_what_the_readme_shows(pytester):
    pytester.makefile(".c", neuron=blocks("c")[0])
    pytester.makepyfile(test_neuron=blocks("python")[0])
    result = pytester.runpytest_subprocess("-q")
    result.assert_outcomes(passed=1)
    assert [line for line in blocks("text")[0].splitlines() if line.startswith("neuron")] == [
        line for line in result.outlines if line.startswith("neuron")
    ]

    pytester.makefile(".c", neuron=blocks("c")[0].replace("int32_t", "int16_t"))
    result = pytester.runpytest_subprocess("-q")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*neuron is off by 65536; 0.5 is allowed"])
