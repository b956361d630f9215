"""Small arrays for samples. Values are near 1..5, so they suit every dtype and most domains."""

import math

import numpy as np


def ints(*shape):
    return (np.arange(math.prod(shape), dtype=np.int32) * 3 % 5 + 1).reshape(shape)


def floats(*shape):
    return np.array(ints(*shape) + 0.25, np.float32)


def bools(*shape):
    return np.array(ints(*shape) % 2 == 1)
