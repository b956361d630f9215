"""Ops that installed packages list under the entry-point group `pynative.ops`."""

import json

import pytest
from subprocesses import run_python

GOOD = """
import pynative as pn
print("importing")

@pn.op(infer=lambda x: x)
def double(x):
    return x * 2
"""
HALF_DEFINED = GOOD.replace("double", "triple") + "import a_missing_library\n"


@pytest.fixture
def run(tmp_path):
    def run_with(plugins, *args):
        for module, source in plugins.items():
            (tmp_path / f"{module}.py").write_text(source)
            metadata = tmp_path / f"{module}_package-1.0.dist-info"
            metadata.mkdir(exist_ok=True)
            (metadata / "METADATA").write_text(f"Name: {module}-package\nVersion: 1.0\n")
            (metadata / "entry_points.txt").write_text(f"[pynative.ops]\nkernels = {module}\n")
        return run_python(*args, cwd=tmp_path, path=[tmp_path])

    return run_with


def test_only_an_unknown_name_loads_the_plugins(run):
    code = """
import sys, pynative as pn
pn.run_op("Add", 1, 2), hasattr(pn, "double"), hasattr(pn.ones(1), "double_it")
print("good" in sys.modules, "importlib.metadata" in sys.modules)
print(pn.run_op("double", 2).item(), pn.run_op("good.double", 3).item())
"""
    done = run({"good": GOOD}, "-c", code)
    assert done.stdout == "False False\nimporting\n4 6\n", done.stderr


def test_the_command_line_lists_them_and_keeps_their_prints_apart(run):
    done = run({"good": GOOD}, "-m", "pynative", "ops")
    assert "\ngood.double " in done.stdout and done.stderr == "importing\n"
    done = run({}, "-m", "pynative", "explain", "double", "f32[2]", "--json")
    assert "good.double" in json.dumps(json.loads(done.stdout))


def test_a_broken_plugin_is_named_and_hides_no_other(run):
    code = """
import ops, pynative as pn
print(pn.run_op("double", 2).item())
for call in (lambda: pn.run_op("triple", 2), lambda: pn.predict_out_type("triple"), ops.list_ops):
    try:
        call()
    except pn.DispatchError as error:
        print(str(error).splitlines()[-1], type(error.__cause__).__name__)
"""
    done = run({"bad": HALF_DEFINED, "good": GOOD}, "-c", code)
    message = (
        "The plug-in kernels = 'bad', of the package bad-package, cannot be imported: "
        "ModuleNotFoundError(\"No module named 'a_missing_library'\"). Fix that package, or "
        "uninstall it. ModuleNotFoundError"
    )
    assert done.stdout.splitlines()[2:] == ["4", *[message] * 3], done.stderr


def test_the_command_line_lists_the_rest_and_fails(run):
    done = run({"bad": "raise SystemExit(0)", "good": GOOD}, "-m", "pynative", "ops")
    assert done.returncode == 2 and "good.double" in done.stdout
    assert "bad-package" in done.stderr and "Traceback" not in done.stderr


def test_a_plugin_may_use_the_ops_of_another_while_it_loads(run):
    uses = "import pynative as pn\nprint(pn.run_op('double', 4).item())\n"
    done = run({"a": uses, "good": GOOD, "z": uses}, "-c", "import ops; ops.list_ops()")
    assert done.stdout == "importing\n8\n8\n", done.stderr
