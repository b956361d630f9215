"""``pn.load`` and ``pn.save``."""

import json
import os
import struct

import numpy as np
import pytest
from helpers import check, f32, refused

import pynative as pn

pytest.importorskip("safetensors")


def file_of(header, data):
    """A file as the format's specification describes it."""
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


WHOLE = file_of(
    {"w": {"dtype": "F16", "shape": [1, 2], "data_offsets": [0, 4]}}, b"\x00\x3c\x00\xc0"
)


def test_a_file_is_read_as_tensors_that_can_be_written(tmp_path):
    (tmp_path / "w").write_bytes(WHOLE)
    loaded = pn.load(tmp_path / "w")
    loaded["w"] += 1
    check(loaded["w"], "float16", [[2, -1]])
    assert pn.load(tmp_path / "w", "meta")["w"].spec == pn.TensorSpec(
        (1, 2), "float16", device="meta"
    )


def test_a_view_or_a_format_is_saved_by_its_values(tmp_path):
    x = f32([[1, 2], [3, 4]])
    tensors = {"t": x.T, "nz": pn.to_format(x, "FRACTAL_NZ"), "one": x[0, 1], "none": x[:0]}
    pn.save(tensors, tmp_path / "w")
    loaded = pn.load(tmp_path / "w")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        check(loaded[name], "float32", tensor.numpy())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("data", [WHOLE[:-1], WHOLE[:20], b"", b"PK\x03\x04 a pickle of torch's"])
def test_a_bad_file_is_named(data, device, tmp_path):
    (tmp_path / "bad.bin").write_bytes(data)
    with refused(ValueError, "load", "bad.bin", "cut short"):
        pn.load(tmp_path / "bad.bin", device)
    with pytest.raises(FileNotFoundError, match="missing"):
        pn.load(tmp_path / "missing", device)


def test_a_dtype_that_we_lack_is_named(tmp_path):
    header = {"s": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [0, 1]}}
    (tmp_path / "w").write_bytes(file_of(header, b"\x00"))
    with refused(TypeError, "'s' as F8_E8M0"):
        pn.load(tmp_path / "w")


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ([1.0], "dict"),
        ({1: [1.0]}, "name"),
        ({"z": np.ones(1, complex)}, "'z': safetensors has no complex128"),
        ({"m": pn.ones(1, device="meta")}, "no values"),
    ],
)
def test_an_error_leaves_the_old_file(tensors, words, tmp_path):
    (tmp_path / "w").write_bytes(WHOLE)
    with refused(Exception, "save", words):
        pn.save(tensors, tmp_path / "w")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [WHOLE]


@pytest.mark.parametrize("name", ["model.pt", "arrays.NPZ"])
def test_a_file_of_another_format_is_not_replaced(name, tmp_path):
    (tmp_path / name).write_bytes(b"theirs")
    with refused(ValueError, "save", name, ".safetensors"):
        pn.save({"w": [1.0]}, tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"theirs"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        pn.save({"w": [1.0]}, tmp_path / "pipe")
        assert reader.read().endswith(np.float32(1).tobytes())
    assert (tmp_path / "pipe").is_fifo()
