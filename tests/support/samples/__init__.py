"""Sample calls of every built-in op, one module a family.

A sample is a tuple of arguments; a dict as its last item holds the keyword arguments.
"""

from . import (
    creation,
    elementwise,
    formats,
    fourier,
    indexing,
    linear_algebra,
    manipulation,
    nn,
    ordering,
    reductions,
    writing,
)

FAMILIES = (
    creation,
    elementwise,
    formats,
    fourier,
    indexing,
    linear_algebra,
    manipulation,
    nn,
    ordering,
    reductions,
    writing,
)
SAMPLES = {name: samples for family in FAMILIES for name, samples in family.SAMPLES.items()}


def split_sample(sample):
    """A sample's positional and keyword arguments."""
    if sample and isinstance(sample[-1], dict):
        return sample[:-1], sample[-1]
    return sample, {}
