"""The op reference is current, and the library's definitions would pass as a user's."""

import re
import runpy

import attrs
import pytest
from subprocesses import ROOT

import ops

BUILTINS = [op for op in map(ops.get_op_def, ops.list_ops()) if op.builtin]


def test_the_reference_is_current_and_lists_each_op_once():
    pytest.importorskip("dask")
    page = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    generate = runpy.run_path(ROOT / "docs" / "make_reference.py")["reference"]
    assert page == generate(), "Run python docs/make_reference.py"
    assert sorted(re.findall(r"^\| `([\w.]+)\(", page, re.MULTILINE)) == [
        op.name for op in BUILTINS
    ]


def test_the_spellings_on_the_porting_page_are_current():
    pytest.importorskip("dask")
    page = (ROOT / "docs" / "porting.md").read_text(encoding="utf-8")
    generate = runpy.run_path(ROOT / "docs" / "make_reference.py")["porting"]
    assert page == generate(), "Run python docs/make_reference.py"


@pytest.mark.parametrize("op", BUILTINS, ids=lambda op: op.name)
def test_a_builtin_passes_the_checks_that_import_skips(op):
    assert attrs.evolve(op, builtin=False).signature == op.signature
    assert op.doc
    assert op.infer
    assert [ops.get_op_def(alias) for alias in op.aliases] == [op] * len(op.aliases)
