"""Small arrays for samples. Values are near 1..5, so they suit every dtype and most domains."""

import math

import numpy as np


def ints(*shape):
    return (np.arange(math.prod(shape), dtype=np.int32) * 3 % 5 + 1).reshape(shape)


def floats(*shape):
    return np.array(ints(*shape) + 0.25, np.float32)


def bools(*shape):
    return np.array(ints(*shape) % 2 == 1)


def complexes(*shape):
    return np.array(floats(*shape) + 1j * (3 - floats(*shape)), np.complex64)


def definite(*shape):
    """Matrices that stay symmetric and positive definite when they are truncated to ints."""
    x = floats(*shape, shape[-1])
    return x + x.mT + 20 * np.eye(shape[-1], dtype=np.float32)
