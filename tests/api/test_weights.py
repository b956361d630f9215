"""``pn.load`` and ``pn.save``."""

import copy
import io
import json
import os
import pickle
import struct
import sys

import numpy as np
import pytest
from helpers import check, f32, peak_of, refused
from subprocesses import run_python

import pynative as pn

safetensors = pytest.importorskip("safetensors")

from safetensors.numpy import load_file, save_file  # noqa: E402

NOTES = {"format": "pt", "lora_alpha": "16", "née": "\n"}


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
@pytest.mark.parametrize(
    "data", [WHOLE[:-1], WHOLE[:20], b"", WHOLE + b"!", b"\x80\x02" + WHOLE[2:]]
)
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


@pytest.mark.parametrize("name", ["a.pt", "a.NPZ", "a.bin", "a.gguf", "a.safetensors.index.json"])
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
    with refused(ValueError, "pipe is not a regular file"):
        pn.load(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["w.safetensors", "w.SFT", "w"])
def test_the_library_reads_what_we_write(name, tmp_path):
    wide = np.arange(300_000.0).reshape(500, 600)  # Several chunks.
    arrays = {"a": np.array([True]), "b": np.ones(3, "f2"), "é": wide, "strided": wide.T[::-2]}
    pn.save(arrays, tmp_path / name, NOTES)
    np.testing.assert_equal(load_file(tmp_path / name), arrays)
    assert safetensors.safe_open(tmp_path / name, "numpy").metadata() == NOTES


@pytest.mark.parametrize("padding", range(8))
def test_every_tensor_is_aligned_in_the_file(padding, tmp_path):
    wide = np.array([1.5])
    pn.save({"a" + "x" * padding: np.ones(3, "i1"), "b": wide}, tmp_path / "w")
    assert (tmp_path / "w").read_bytes().index(wide.tobytes()) % 8 == 0


@pytest.mark.parametrize("name", ["w.bin", "w.json"])
def test_a_safetensors_file_loads_under_any_suffix(name, tmp_path):
    (tmp_path / name).write_bytes(WHOLE)
    check(pn.load(tmp_path / name)["w"], "float16", [[1, -2]])


def written_by(save):
    save(stream := io.BytesIO(), np.ones(2))
    return stream.getvalue()


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (written_by(np.savez), ".npz archive"),
        (written_by(np.save), ".npy file"),
        (b"PK\x03\x04" + bytes(26) + b"model/data.pkl", "PyTorch .bin"),
        (pickle.dumps({"w": [1.0]}, protocol=2), "a pickle"),
        (b"GGUF\x03\0\0\0", "GGUF file"),
        (b"\n<!DOCTYPE html>", "web page"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_format_is_named_as_what_it_is(name, data, words, tmp_path):
    (tmp_path / name).write_bytes(data)
    with refused(ValueError, name, words):
        pn.load(tmp_path)


def test_a_name_with_two_meanings_is_an_error(tmp_path):
    entries = [json.dumps({"dtype": x, "shape": [], "data_offsets": [0, 1]}) for x in ("U8", "I8")]
    text = f'{{"w": {entries[0]}, "w": {entries[1]}}}'.encode()
    (tmp_path / "w").write_bytes(struct.pack("<Q", len(text)) + text + b"\xff")
    with refused(ValueError, "'w' appears twice"):
        pn.load(tmp_path / "w")


def test_a_file_that_shrinks_during_the_load_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "w").write_bytes(WHOLE)
    safe_open = safetensors.safe_open

    def open_then_truncate(path, framework):
        opened = safe_open(path, framework)
        os.truncate(path, len(WHOLE) - 1)
        return opened

    monkeypatch.setattr(safetensors, "safe_open", open_then_truncate)
    with refused(ValueError, "cut short"):
        pn.load(tmp_path / "w")


@pytest.fixture
def lora(tmp_path):
    path = tmp_path / "lora.safetensors"
    save_file({"a": np.ones(2, "f4"), "b": np.zeros(1, "f4")}, path, NOTES)
    return path


def test_saving_over_the_loaded_file_keeps_its_metadata(lora):
    weights = pn.load(lora)
    assert weights.metadata == pn.load(lora, "meta").metadata == NOTES
    weights["a"] += 1
    del weights["b"]
    pn.save(weights, lora)
    assert safetensors.safe_open(lora, "numpy").metadata() == NOTES
    np.testing.assert_equal(load_file(lora), {"a": [2, 2]})
    pn.save(weights, lora, metadata={"rank": "4"})
    assert pn.load(lora).metadata == {"rank": "4"}


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        pn.Checkpoint,
        pn.Checkpoint.copy,
        lambda x: x | {},
        lambda x: {} | x,
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_a_copy_has_its_own_metadata(duplicate, lora):
    weights = pn.load(lora)
    other = duplicate(weights)
    assert (type(other), list(other), other.metadata) == (pn.Checkpoint, ["a", "b"], NOTES)
    other.metadata.clear()
    assert weights.metadata == NOTES


def test_a_union_prefers_its_right_side():
    left = pn.Checkpoint({"a": 1, "b": 1}, {"x": "1", "y": "1"})
    right = pn.Checkpoint({"b": 2}, {"y": "2"})
    assert {"b": 0} | right == {"b": 2}
    union = left | right
    left |= right
    for each in (union, left):
        assert (each, each.metadata) == ({"a": 1, "b": 2}, {"x": "1", "y": "2"})


def test_a_pickle_has_a_version():
    stored = b"\x80\x02cpynative\nCheckpoint\n)\x81K%c}Vmetadata\n}Va\nVb\nss\x86b."
    assert pickle.loads(stored % 1).metadata == {"a": "b"}
    with refused(ValueError, "newer"):
        pickle.loads(stored % 2)


def test_a_checkpoint_can_be_differentiated(lora):
    weights = pn.load(lora)
    of_argument = pn.grad(lambda w: pn.sum(w["a"] * 3))(weights)
    of_weights = pn.grad(lambda: pn.sum(weights["a"] * 3), None, weights)()
    for found in (of_argument, of_weights):
        assert {name: x.tolist() for name, x in found.items()} == {"a": [3, 3], "b": [0]}


def test_a_plain_dict_does_not_erase_metadata_unasked(lora):
    filtered = {name: x for name, x in pn.load(lora).items() if name == "a"}
    before = lora.read_bytes()
    with refused(ValueError, "erase", "lora_alpha", "metadata={}"):
        pn.save(filtered, lora)
    assert lora.read_bytes() == before
    pn.save(filtered, lora, metadata={})
    assert pn.load(lora).metadata == {}


@pytest.mark.parametrize(
    "old", [file_of({"__metadata__": {"format": "pt"}}, b""), WHOLE, WHOLE[:20], b""]
)
def test_a_plain_dict_replaces_a_file_with_no_metadata_to_lose(old, tmp_path):
    (tmp_path / "w").write_bytes(old)
    pn.save({"new": [1.0]}, tmp_path / "w")
    assert list(pn.load(tmp_path / "w")) == ["new"]


@pytest.mark.parametrize("metadata", [{"step": 1}, {1: "a"}, "text"])
def test_metadata_must_be_strings(metadata, tmp_path):
    with refused(TypeError, "save", "metadata", "strings"):
        pn.save({}, tmp_path / "w", metadata)


@pytest.mark.slow
def test_a_header_that_could_not_be_read_is_not_written(tmp_path):
    room = 100_000_000 - len('{"__metadata__":{"k":""}}')
    pn.save({}, tmp_path / "w", {"k": "x" * room})
    with refused(ValueError, "100,000,000"):
        pn.save({}, tmp_path / "w", {"k": "x" * (room + 1)})
    assert len(pn.load(tmp_path / "w").metadata["k"]) == room


def test_neither_call_holds_a_second_copy(tmp_path):
    x, size = pn.ones((1000, 2000)), 8_000_000
    pn.save({}, tmp_path / "w")
    assert peak_of(lambda: pn.save({"x": x, "view": x.T}, tmp_path / "w")) < size / 4
    assert peak_of(lambda: pn.load(tmp_path / "w")) < 2.1 * size
    assert peak_of(lambda: pn.load(tmp_path / "w", "meta")) < size / 10
    tiled = dict.fromkeys("abcdefgh", pn.to_format(x, "FRACTAL_NZ"))
    assert peak_of(lambda: pn.save(tiled, tmp_path / "w")) < 3 * size


CAPPED = """
import json, resource
from pathlib import Path
import pynative as pn

pn.save({}, "small"), pn.load("small")
x = pn.ones(5_000_000)  # 20 MB
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 30_000_000,) * 2)

pn.save({"a": x, "b": x}, "both")
pn.save({"a": x}, "a"), pn.save({"b": x}, "b")
Path("index.json").write_text(json.dumps({"weight_map": {"a": "a", "b": "b"}}))
for path in ("a", "both", "index.json"):
    try:
        print(*pn.load(path))
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="AddressSanitizer keeps freed memory")
def test_a_checkpoint_that_does_not_fit_is_a_memory_error(tmp_path):
    result = run_python("-c", CAPPED, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    fits, one_file, shards = result.stdout.splitlines()
    assert fits == "a"
    assert "not enough memory" in one_file and one_file.endswith("both.")
    assert "not enough memory" in shards


def test_a_tensor_that_cannot_be_allocated_names_its_file(lora, monkeypatch):
    def fail(*args):
        raise MemoryError

    monkeypatch.setattr(np, "empty", fail)
    with refused(MemoryError, "not enough memory", "lora.safetensors"):
        pn.load(lora)


def test_a_checkpoint_that_was_rebuilt_without_metadata_does_not_erase_it(tmp_path):
    path = tmp_path / "w.safetensors"
    pn.save({"w": pn.ones(1)}, path, {"rank": "8"})
    with refused(ValueError, "would erase the metadata"):
        pn.save(pn.Checkpoint(dict(pn.load(path))), path)


def test_an_index_to_which_notepad_added_a_suffix(tmp_path):
    pn.save({"w": pn.ones(1)}, tmp_path / "a.safetensors")
    index = tmp_path / "model.safetensors.index.json.txt"
    index.write_text('{"weight_map": {"w": "a.safetensors"}}')
    assert list(pn.load(index)) == ["w"]
    with refused(ValueError, index.name):
        pn.load(tmp_path)
