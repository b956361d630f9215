"""A write has the effect that it has on a plain CPU tensor, or it raises an error."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import check, f32, refused
from random_writes import KINDS, NUMPY_WRITES, OP_WRITES, VIEWS, pick, random_key, tiled

import pynative as pn
from ops import Input
from pynative.backend.writeback import COPIES


def as_numpy_does(name, write, array, key, value):
    """NumPy is the reference. Its array has all that these writes need, but for our own ops."""
    if name == "numpy()":
        array[key] = value
    elif name == "np.putmask":
        array[array > 4] = value
    elif name in ("asarray(numpy())", "assign", "np.copyto a view", "x[k][...] = v"):
        array[key if name in ("np.copyto a view", "x[k][...] = v") else ...] = value
    elif name == "row += v":
        array[-1 if array.ndim else False] += value
    elif name == "x[...] = flip(x)":
        array[...] = np.flip(array).copy()
    elif name == "a user's write":
        array *= 2
    else:
        write(array, key, value)


def run_chain(seed, make):
    """Return how many of the ops' writes were tried, and how many succeeded."""
    rng = np.random.default_rng(seed)
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    live, steps, tried, done = [(make(values), f32(values))], [], 0, 0
    for _ in range(8):
        x, plain = live[rng.integers(len(live))]
        key, value, action = random_key(rng, x.shape), float(rng.integers(2, 9)), rng.random()
        if action < 0.3:
            name, view = pick(rng, VIEWS)
            live.append((view(x, key), view(plain, key)))
        elif action < 0.45 and len(live) > 1:
            name = "del"
            del live[rng.integers(len(live))]
        else:
            name, write = pick(rng, OP_WRITES if action < 0.75 else NUMPY_WRITES)
            tried += name in OP_WRITES
            try:
                write(x, key, value)
            except (ValueError, BufferError):
                name += " (refused)"
            else:
                done += name in OP_WRITES
                as_numpy_does(name, write, plain.numpy(), key, value)
        steps.append((name, key))
        del x, plain
        for x, plain in live:
            assert x.tolist() == plain.tolist(), (seed, steps)
        del x, plain
    return tried, done


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_random_chains_of_views_and_writes(kind):
    make, least_share = KINDS[kind]
    gc.freeze()  # A refused write collects garbage, which is slow among all the tests' objects.
    try:
        counts = [run_chain(seed, make) for seed in range(25 if kind == "dask" else 100)]
    finally:
        gc.unfreeze()
    tried, done = np.sum(counts, axis=0)
    assert done >= least_share * tried


@pytest.mark.parametrize("kind", KINDS)
def test_threads_that_write_other_elements_lose_no_write(kind):
    x = KINDS[kind][0](np.zeros((4, 2), np.float32))
    count = 2 if kind == "dask" else 20

    def fill(row):
        for step in range(1, count + 1):
            x[row] = step
            if x.device == "cpu":
                x[row][1] = -step

    interval = sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert x.tolist() == [[count, -count if x.device == "cpu" else count]] * 4


def test_a_write_through_a_view_of_a_tiled_tensor_arrives(twice):
    x = tiled([[1, 2], [3, 4]])
    x[0][1] = 5
    for row in x:
        row += 1
    check(x, "float32", [[2, 6], [4, 5]])
    assert x.device_array()[0, 0, :2, :2].tolist() == [[2, 6], [4, 5]]


def test_a_write_through_a_view_drops_the_cached_cast_of_a_tiled_parameter():
    w = pn.Parameter(tiled([[1.0]]))
    with pn.autocast(pn.float16):
        before = w @ f32([1])
        w[0][0] = 3
        assert (before.item(), (w @ f32([1])).item()) == (1, 3)


def test_the_copy_that_views_share_is_freed_with_the_last_view():
    x = tiled([[1, 2]])
    row, data, before = x[0], weakref.ref(x._data), len(COPIES)
    assert np.shares_memory(row._data, x.T._data)
    assert not x.device_array().flags.writeable
    del row
    assert len(COPIES) == before - 1
    assert x.device_array().flags.writeable
    del x
    assert data() is None


def test_a_view_does_not_undo_what_numpy_wrote_into_the_buffer():
    buffer = np.zeros((1, 1, 16, 16), np.float32)
    x = pn.from_format(buffer, "FRACTAL_NZ", (2, 2))
    row = x[0]
    buffer[0, 0, 1, 0] = 7
    assert x[1].tolist() == [7, 0]
    buffer[0, 0, 1, 1] = 8
    row += 1
    assert buffer[0, 0, :2, :2].tolist() == [[1, 1], [7, 8]]
    buffer[0, 0, 0, 0] = 9
    x[1] = row
    assert x.tolist() == [[9, 1], [9, 1]]


def test_a_write_into_the_buffer_by_an_op_reaches_the_views():
    buffer = pn.zeros(256)
    row = pn.from_format(buffer, "FRACTAL_NZ", (2, 2))[1]
    buffer[16] = 3
    assert row.tolist() == [3, 0]


@pytest.mark.parametrize("view", [VIEWS["T"], VIEWS["a user's view"]])
def test_the_views_of_a_read_only_buffer_are_read_only(view):
    x = pn.from_format(np.frombuffer(bytes(1024), np.float32), "FRACTAL_NZ", (2, 2))
    with refused(ValueError, "read-only"):
        view(x, None)[0] = 1


def test_one_call_cannot_write_a_tiled_tensor_and_its_view():
    Written = Annotated[Any, Input(write=True)]

    @pn.op(replace=True)
    def bump_both(x: Written, y: Written) -> None:
        x += 1
        y += 1

    x = tiled([[1, 2]])
    with refused(ValueError, "one write would undo the other"):
        bump_both(x, x[0])
    check(x, "float32", [[1, 2]])


class Copying:
    def __array__(self, dtype=None, copy=None):
        return np.zeros(2, np.float32)


def test_an_array_that_only_gives_copies_cannot_be_written(twice):
    with refused(TypeError, "shares its memory"):
        pn.assign(Copying(), 1.0)
