"""Helpers for the tests of check_op."""

import itertools
import re

import numpy as np
import pytest

import pynative as pn
from ops import broadcast

_serials = itertools.count()


def define(kernel, **options):
    """A new op on floats whose result has the inputs' common shape, unless the options differ."""
    options = {"infer": broadcast, "dtypes": pn.Float()} | options
    return pn.op(kernel, name=f"checked{next(_serials)}", **options)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def problems(op, *samples, **options):
    """The lines of check_op's error, without its heading."""
    with pytest.raises(AssertionError) as caught:
        pn.check_op(op, *samples, **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def assert_fails(check, words, op, *samples, **options):
    """Only the named check fails, and its first line has these words."""
    found = problems(op, *samples, **options)
    assert {re.match(r"\[(\w+)\]", line)[1] for line in found} == {check}, found
    assert words in found[0]
