"""What a release pickled opens, whole. Each file in data/pickles/ is named for its release."""

import base64
import json
import pickle
from pathlib import Path

import pytest
from stored_objects import stored_objects

import pynative as pn

STORED = [
    pytest.param(name, base64.b64decode(text), id=f"{file.stem} {name}")
    for file in sorted((Path(__file__).parent / "data" / "pickles").glob("*.json"))
    for name, text in json.loads(file.read_text()).items()
]
EXPECTED = stored_objects()


def contents(value):
    """A value's type and all that is in it, in a form that == compares."""
    if isinstance(value, pn.Tensor):
        return type(value), value.spec, value.tolist(), getattr(value, "name", None)
    if isinstance(value, list | tuple):
        return type(value), [contents(each) for each in value]
    if isinstance(value, pn.DispatchError):  # A later release may word it better.
        return type(value), str(value).split()[0]
    return type(value), repr(value) if isinstance(value, pn.autocast) else value


@pytest.mark.parametrize(("name", "stored"), STORED)
def test_a_pickle_of_a_release_opens(name, stored):
    assert contents(pickle.loads(stored)) == contents(EXPECTED[name])


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pickle_of_today_opens(name):
    assert contents(pickle.loads(pickle.dumps(EXPECTED[name]))) == contents(EXPECTED[name])


@pytest.mark.parametrize(
    "stored",
    [  # Python's versions pickle an enum's member by value or by name.
        b"cops.attributes\nDevice\n(Vcpu\ntR.",
        b"cbuiltins\ngetattr\n(cops.attributes\nDevice\nVCPU\ntR.",
    ],
)
def test_a_device_opens_from_either_form_of_an_enum(stored):
    assert pickle.loads(stored) is pn.ones(1).device
