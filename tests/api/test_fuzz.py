"""Wrong values and calls past the limits, in processes whose memory and time are capped."""

import sys

import numpy as np
import pytest
from subprocesses import SUPPORT, run_python

import pynative as pn

capped = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


@capped
@pytest.mark.slow
def test_a_wrong_value_gives_a_result_or_an_error(tmp_path):
    done = run_python(SUPPORT / "fuzzing.py", 6, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@capped
def test_a_call_past_a_limit_is_refused_quickly(tmp_path):
    done = run_python(SUPPORT / "limit_cases.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.usefixtures("twice")
@pytest.mark.parametrize("rank", [33, 64])
def test_ops_go_past_the_ranks_at_which_numpys_routines_stop(rank):
    def deep(values):
        return np.array(values, np.int64, ndmin=rank)

    def check(result, expected):
        assert (result.shape, result.tolist()) == (expected.shape, expected.tolist())

    x = deep([[3, 1, 2], [0, 5, 4]])
    check(pn.sort(x, axis=-2), deep([[0, 1, 2], [3, 5, 4]]))
    check(pn.argsort(x, descending=True), deep([[0, 2, 1], [1, 2, 0]]))
    check(pn.top_k(x, 2).values, deep([[3, 2], [5, 4]]))
    check(pn.take_along_axis(x, deep([[1, 0, 1]]), axis=-2), deep([[0, 1, 4]]))
    check(pn.one_hot(deep([2, 0])[0]), deep([[0, 0, 1], [1, 0, 0]]))
    check(pn.linalg.cross(deep([1, 0, 0]), deep([0, 1, 0])), deep([0, 0, 1]))
    check(pn.broadcast_arrays(x, deep([7]))[1], deep([[7] * 3] * 2))
