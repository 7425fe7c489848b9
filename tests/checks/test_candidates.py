"""The values that a sweep lists and that a search makes up, without any firmware."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype

from harness import Input
from harness.checks.candidates import Candidates
from harness.checks.inputs import enumerate_inputs

pytestmark = pytest.mark.quick


def test_enumeration_has_each_input_once():
    specs = [Input(np.int8, 2, min_value=-2, max_value=1), Input(np.int64, min_value=-(2**63), max_value=2 - 2**63)]
    pairs, singles = enumerate_inputs(specs, 0, 48)
    expected = [([a, b], c - 2**63) for a in range(-2, 2) for b in range(-2, 2) for c in range(3)]
    assert list(zip(pairs.tolist(), singles.tolist(), strict=True)) == expected


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]))
def test_search_stays_within_bounds(data, dtype):
    values = from_dtype(np.dtype(dtype), allow_nan=False, allow_infinity=False)
    low, high = sorted(data.draw(st.tuples(values, values)))
    for spec in (Input(dtype, (2, 2), min_value=low, max_value=high), Input(dtype)):
        candidates = Candidates(spec, spec.shape, np.random.default_rng(0))
        with np.errstate(all="ignore"):
            rows = candidates.fresh(200)
            rows = np.vstack([rows, candidates.mutate(rows, rows[::-1])])
        assert (rows.dtype, rows.shape[1]) == (dtype, spec.size)
        assert (rows.min(), rows.max()) == (spec.min_value, spec.max_value)


@pytest.mark.parametrize(
    ("spec", "digest"),
    [
        (Input(np.int8), "67356fe57c19"),
        (Input(np.uint16, 12, max_value=4095), "ffcf52d5806e"),
        (Input(np.int8, (6, 5, 3)), "7a5ed0f16043"),
        (Input(np.int32, 2, min_value=[0, -5], max_value=[9, 10**6]), "b7b8364fde97"),
    ],
)
def test_fresh_rows_are_those_that_saved_baselines_were_measured_on(spec, digest):
    rows = Candidates(spec, spec.shape, np.random.default_rng(0)).fresh(300)
    assert hashlib.sha256(rows.tobytes()).hexdigest()[:12] == digest
