"""A saved run: a safetensors file of sketches, with the dataflow as compressed JSON."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from ops.casting import Array
from ops.device import CPU, META
from ops.errors import DispatchValueError
from pynative.api.safetensors_file import encoded, read_file
from pynative.precision.comparing.results import sketch_length
from pynative.precision.comparing.runs import Node, Result, Rows, Run, Site, Values, Weight
from pynative.precision.comparing.sketches import DIRECTIONS, folded
from pynative.tensor import wrap
from pynative.writing import write_whole

FORMAT, VERSION = "pynative.run", "1"
_RESULT_ELEMENTS = 2**15  # A distance from sketches of this length is right within about 1%.


class _Packer:
    """Joins arrays into one, and gives each one's range. Equal arrays share a range."""

    def __init__(self, empty: Array) -> None:
        self._arrays, self._length = [empty], 0
        self._ranges: dict[bytes, tuple[int, int]] = {}

    def add(self, array: Array) -> tuple[int, int]:
        array = array.astype(self._arrays[0].dtype, copy=False)
        if (key := array.tobytes()) not in self._ranges:
            self._arrays.append(array)
            self._ranges[key] = self._length, self._length + len(array)
            self._length += len(array)
        return self._ranges[key]

    def joined(self) -> Array:
        return np.concatenate(self._arrays)


def write_run(run: Run, path: str | os.PathLike[str]) -> None:
    """Write a run, whole or not at all."""
    rows, values = _Packer(np.empty((0, DIRECTIONS), np.float32)), _Packer(np.empty(0))
    length = sketch_length([x.real.sketch.size for x in run.results if x.real], _RESULT_ELEMENTS)

    def packed_node(node: Node) -> dict[str, Any]:
        spans = [(rows.add(each.sketch), *each[1:]) for each in node.rows]
        return attrs.asdict(node, recurse=False) | {"rows": spans}

    def packed_result(result: Result) -> dict[str, Any]:
        fields = attrs.asdict(result)
        for each in filter(None, (fields["real"], fields["shadow"])):
            each["sketch"] = values.add(folded(each["sketch"], length))
        return fields

    fields = attrs.asdict(run, recurse=False)
    fields["nodes"] = list(map(packed_node, run.nodes))
    fields["results"] = list(map(packed_result, run.results))
    graph = np.frombuffer(zlib.compress(json.dumps(fields).encode()), np.uint8)
    arrays = {"graph": graph, "rows": rows.joined(), "values": values.joined()}
    metadata = {"format": FORMAT, "version": VERSION, "checksum": _checksum(arrays)}
    write_whole(path, encoded({name: wrap(x) for name, x in arrays.items()}, metadata))


def _checksum(arrays: dict[str, Array]) -> str:
    return " ".join(str(zlib.crc32(arrays[name].tobytes())) for name in sorted(arrays))


def read_run(path: str | os.PathLike[str]) -> Run:
    """Read a run, or raise an error that says what is wrong with the file."""
    file = Path(path)
    if file.is_dir():
        raise DispatchValueError(f"{file} is a folder, and not a saved run.")
    _, metadata = read_file(file, META)
    if metadata.get("format") != FORMAT:
        raise DispatchValueError(
            f"{file} is a safetensors file, but not a saved run. To save a run, use "
            "pn.record(values=True) or pynative record --values."
        )
    if (version := metadata.get("version", VERSION)) != VERSION:
        raise DispatchValueError(f"{file} has version {version!r}, which needs a newer pynative.")
    arrays = {name: each._data for name, each in read_file(file, CPU)[0].items()}
    if _checksum(arrays) != metadata.get("checksum"):
        raise DispatchValueError(f"{file} is damaged: its checksum is wrong.")
    fields = json.loads(zlib.decompress(arrays["graph"]))
    nodes = [_node(each, arrays["rows"]) for each in fields["nodes"]]
    results = [_result(each, arrays["values"]) for each in fields["results"]]
    return Run(**fields | {"nodes": nodes, "results": results})


def _node(fields: dict[str, Any], rows: Array) -> Node:
    node = Node(**fields)
    node.site, node.weight = Site(*fields["site"]), fields["weight"] and Weight(*fields["weight"])
    node.rounded = fields["rounded"] and tuple(fields["rounded"])
    node.rows = [Rows(rows[slice(*span)], *rest) for span, *rest in fields["rows"]]
    return node


def _result(fields: dict[str, Any], values: Array) -> Result:
    for name in ("real", "shadow"):
        if (each := fields[name]) is not None:
            fields[name] = Values(**each | {"sketch": values[slice(*each["sketch"])]})
    fields["shape"] = tuple(fields["shape"])
    return Result(**fields)
