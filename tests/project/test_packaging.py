"""What a user meets on `import pynative`."""

import pytest
from subprocesses import run_python


@pytest.mark.parametrize("shadow", ["ops.py", "ops/__init__.py"])
def test_a_shadowed_ops_is_named(shadow, tmp_path):
    file = tmp_path / shadow
    file.parent.mkdir(exist_ok=True)
    file.write_text("def deploy(): ...\n")
    result = run_python("-c", "import pynative", cwd=tmp_path, path=[tmp_path])
    message = result.stderr.rpartition("\nImportError: ")[2]
    assert result.returncode == 1
    assert "Traceback" not in message
    assert str(file) in message


def test_ops_stands_alone(tmp_path):
    code = "import ops, sys; print(bool(ops.list_ops()), 'pynative' in sys.modules)"
    result = run_python("-c", code, cwd=tmp_path)
    assert result.stdout == "True False\n", result.stderr


WITHOUT_ML_DTYPES = """
import sys
sys.modules["ml_dtypes"] = None  # Makes its import fail.
import pynative as pn

print(pn.result_type(pn.bfloat16, pn.int8))
print(pn.explain(pn.exp, pn.TensorSpec((2,), pn.bfloat16)).out_specs[0].dtype)
pn.ones(2, dtype=pn.bfloat16)
"""


def test_bfloat16_without_its_extra_explains_but_holds_no_data(tmp_path):
    result = run_python("-c", WITHOUT_ML_DTYPES, cwd=tmp_path)
    assert result.stdout == "bfloat16\nbfloat16\n", result.stderr
    assert "bf16 extra" in result.stderr


@pytest.mark.parametrize(
    "use", ["pn.torch", "pynative.cli.main(['record', '--torch', '-m', 'this'])"]
)
def test_without_torch_the_extra_is_named(use, tmp_path):
    code = f"import sys; sys.modules['torch'] = None; import pynative.cli, pynative as pn; {use}"
    assert "Install the torch extra" in run_python("-c", code, cwd=tmp_path).stderr
