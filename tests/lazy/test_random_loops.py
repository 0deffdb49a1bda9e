"""Eager against replayed, on random loops and on the compiler's random programs."""

import os

import numpy as np
import pytest
from hypothesis import given, settings

from tests.compiler.programs import EXACT, ROUNDED, programs
from tests.lazy.loops import loop, replaying, story

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIRST, COUNT = (
    int(os.environ.get(f"REPLAY_{name}", n)) for name, n in [("FIRST", 0), ("LOOPS", 12)]
)


@pytest.mark.parametrize(
    "seed",
    [
        *range(FIRST, FIRST + COUNT),
        *[pytest.param(-seed, marks=pytest.mark.slow) for seed in range(1000, 1060)],
    ],
)
def test_a_loop_with_reads_writes_branches_and_errors(seed):
    lines = loop(seed)
    expected = story(lines, 12)
    with replaying(patience=seed % 2) as replayer:
        found = story(lines, 12)
    assert replayer._programs
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-7, 1e-9, err_msg="\n".join(lines), strict=True)


def check(program, tolerance):
    function = program.function()
    expected = function(*program.arguments())
    with replaying():
        for _ in range(2):  # the second time, nothing runs on NumPy first
            for ours, theirs in zip(function(*program.arguments()), expected, strict=True):
                assert ours.is_contiguous() == theirs.is_contiguous()
                np.testing.assert_allclose(ours.tolist(), theirs.tolist(), tolerance, tolerance)


@settings(max_examples=COUNT)
@given(programs(EXACT, special=True))
def test_exact_ops_give_the_same_values_and_layouts(program):
    check(program, 0)


@settings(max_examples=COUNT)
@given(programs(ROUNDED))
def test_other_ops_agree_to_rounding(program):
    check(program, 2e-4 if program.inputs[0].dtype == np.float32 else 1e-11)
