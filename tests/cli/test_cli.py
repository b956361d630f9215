"""The command: explain, ops and table, and how it refuses."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
from subprocesses import ROOT, run_python

import ops
import pynative as pn
from pynative.cli import COMMANDS, main

REFERENCE = json.loads((ROOT / "tests/data/promotion.json").read_text())


@pytest.fixture
def output(capsys):
    def run(line):
        code = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert (code, err) == (0, "")
        return out

    return run


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("add int8[2,3] uint8[3]", "int16[2, 3]"),
        ("ADD Int8[2, 3] U8 [ 3 ]", "int16[2, 3]"),
        ("add --rules NumPy int32[?] --autocast half int8[1]", "int32[?]"),
        ("add i32[2] f32[2] --rules numpy", "float64[2]"),
        ("add f16[2] f64[] --rules torch", "float16[2]"),
        ("add f16 f64 --rules torch", "float64[...]"),
        ("MatMul f32[4,8] f32[8,2] --autocast BF16", "bfloat16[4, 2]"),
        ("multiply fp16[2] -1e-3", "float16[2]"),
        ("maximum half[2] -inf", "float16[2]"),
        ("add i8[2] [1.5, 2]", "float32[2]"),
        ("sum f32[2,3,4] Axis = (0, -1) keepdims=true dtype=double", "float64[1, 3, 1]"),
        ("astype f32[2] fp16", "float16[2]"),
        ("gelu f32[2] approximate=none", "float32[2]"),
        ("gelu f32[2] TANH", "float32[2]"),
        ("concat [f16[2,3], f32[1,3]]", "float32[3, 3]"),
        ("getitem f32[4,5,6] (1:3, ..., None, -1)", "float32[2, 5, 1]"),
        ("to_format f16[20,40] fractal_nz", "float16[20, 40] FRACTAL_NZ[3, 2, 16, 16]"),
        ("astype f16[1,9]@FRACTAL_NZ(c0=8) f32", "float32[1, 9] FRACTAL_NZ[2, 1, 16, 8] with c0=8"),
    ],
)
def test_explain(line, result, output):
    assert output(f"explain {line}").splitlines()[-1].split(maxsplit=2) == ["out", "Tensor", result]


def test_explain_in_graph_engine_terms(output):
    assert "DT_INT16" in output("explain add i8[2] u8[2] --ge")


def test_explain_as_json(output):
    document = json.loads(output("explain add int8[2,?] uint8[1] --json"))
    assert (document["version"], document["op"], document["out_type"]) == (1, "add", "Tensor")
    assert [(c["arg"], c["source"], c["target"]) for c in document["casts"]] == [
        ("x1", "int8", "int16"),
        ("x2", "uint8", "int16"),
    ]
    assert [(o["dtype"], o["shape"]) for o in document["outputs"]] == [("int16", [2, None])]


def test_json_holds_no_bare_infinity(output):
    assert json.loads(output("explain layer_norm f32[2] eps=inf --json"))["attrs"] == {"eps": "inf"}


def test_ops_lists_and_shows_every_op(output):
    assert [row.split()[0] for row in output("ops").splitlines()[1:]] == ops.list_ops()
    for name in ops.list_ops():
        assert output(f"ops {name}").startswith(f"{name}(")
    assert output("ops reducesum") == output("ops sum")


def test_a_table_is_the_reference(output):
    rows = [row.split() for row in output("table mindspore").splitlines()[1:16]]
    short = {name: getattr(pn, name).dump_text.lower() for name in REFERENCE["dtypes"]}
    tables = REFERENCE["mindspore"]
    assert {row[0]: row[1:] for row in rows} == {
        name: [
            short.get(x, "-") for x in tables["tensor_tensor"][name] + tables["tensor_scalar"][name]
        ]
        for name in short
    }


def test_a_diff_lists_only_what_differs(output):
    rows = [" ".join(row.split()) for row in output("table torch --diff numpy").splitlines()]
    assert "int32 float32 float32 float64" in rows
    assert "int8 Python float float32 float64" in rows
    assert "float16 0-d float64 float16 float64" in rows
    assert "int8 uint16 refused int32" in rows
    assert not any(row.startswith("int8 uint8 ") for row in rows)
    assert "alike" in output("table --diff default")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("explian add", "Did you mean 'explain'?"),
        ("--verison", "Did you mean '--version'?"),
        ("explain", "--help"),
        ("explain matmull f32[2] f32[2]", "Did you mean 'matmul'"),
        ("explain zzzzzz", "pynative ops"),
        ("explain add flaot32[2] 1", "Did you mean 'float32'"),
        ("explain add flaot32 [2] 1", "Did you mean 'float32'"),
        ("explain add float[2] 1", "float32 or float64"),
        ("explain astype f32[2] flaot16", "Did you mean 'float16'"),
        ("explain add 1 1 --rules troch", "Did you mean 'torch'?"),
        ("explain add 1 1 --autocast flaot16", "Did you mean 'float16'"),
        ("explain add 1 1 --autocast int8", "bfloat16"),
        ("explain add 1 1 --jsno", "Did you mean '--json'?"),
        ("explain sum f32[2] axsi=0", "Did you mean 'axis'?"),
        ("explain sum f32[2,2] axis=0,1", "(0,1)"),
        ("explain sum f32[2] axis=0 axis=0", "twice"),
        ("explain exp f32[2,2]@FRACTAL_NX", "'FRACTAL_NZ'"),
        ("explain exp f32[2", "expected ',' or ']'"),
        ("explain add u64[2] i64[2]", "Cast one of them first"),
        ("explain add i8[2] 300", "300"),
        ("explain add __import__('os').getcwd() 1", "expected"),
        ("ops sofmax", "Did you mean 'softmax'"),
        ("ops 'a\nb\x1b'", "no op named"),
        ("table nunpy", "Did you mean 'numpy'?"),
        ("table --diff jax", "mindspore"),
        ("record", "name a script"),
    ],
)
def test_an_error_is_one_line_with_a_way_out(line, hint, capsys):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("pynative")
    assert err.removesuffix("\n").isprintable()
    assert hint in err


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name, output, capsys):
    assert f"  {name} " in output("")
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: pynative {name}")


def test_python_m_gives_the_exit_code(tmp_path):
    result = run_python("-m", "pynative", "ops", "ad", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_the_console_script_is_main():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"pynative": f"{main.__module__}:{main.__name__}"}


def test_importing_the_package_leaves_the_command_out(tmp_path):
    code = "import pynative, sys; print('pynative.cli' in sys.modules)"
    assert run_python("-c", code, cwd=tmp_path).stdout == "False\n"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no EPIPE.")
@pytest.mark.parametrize("line", ["ops", "table numpy --diff strict", f"record {os.devnull}"])
def test_a_closed_pipe_ends_it_ignoring_fp_errors(line):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [sys.executable, "-m", "pynative", *line.split()]
        result = subprocess.run(command, cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (141, b"")


def test_the_manual_shows_real_output(output):
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    blocks = [part.partition("```")[0] for part in page.split("```console\n")[1:]]
    examples = [each for block in blocks for each in block.split("$ pynative ")[1:]]
    assert examples
    for example in examples:
        line, _, shown = example.partition("\n")
        assert output(line).startswith(shown.removesuffix("...\n"))


USERS_OPS = """
import pynative as pn
from ops import Array, In, broadcast

print("loading")

@pn.op(infer=broadcast, promote="to_float")
def halve(x: In) -> Array:
    '''Half of x.'''
    return x / 2
"""


@pytest.mark.parametrize(
    ("name", "file"),
    [("mine", "mine.py"), ("lib.mine", "lib/mine.py"), ("lib/mine.py", "lib/mine.py")],
)
def test_import_shows_a_users_ops(name, file, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / file).write_text(USERS_OPS)

    def run(*words):  # -P: like the installed command, it starts without the current folder.
        return run_python("-P", "-m", "pynative", *words, "--import", name, cwd=tmp_path).stdout

    assert (
        json.loads(run("explain", "halve", "i8[2]", "--json"))["outputs"][0]["dtype"] == "float32"
    )
    assert "mine.halve(x: Tensor) -> Tensor\n\nHalf of x." in run("ops", "halve")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent", "No module named 'absent'"),
        ("absent.py", "absent.py: No such file"),
        ("broken", "ZeroDivisionError('division by zero'), at "),
        ("json.py", "another module is named json"),
        ("json", "another module is named json"),
        ("ops", "another module is named ops"),
        ("argparse", "another module is named argparse"),
    ],
)
def test_an_import_that_fails_is_one_line(name, words, tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "json.py").write_text("")
    (tmp_path / f"argparse{EXTENSION_SUFFIXES[-1]}").touch()
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "__init__.py").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["ops", "--import", name]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
