"""The examples that need no download run as scripts, from any directory."""

import numpy as np
import pytest
from subprocesses import ROOT, run_python


def output_of(name, cwd):
    result = run_python(ROOT / "examples" / name, cwd=cwd)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_quickstart(tmp_path):
    output = output_of("quickstart.py", tmp_path)
    assert "6.125" in output  # 6 + 0.125
    assert "mixed_precision: Parameter 'w'" in output
    assert "w is still float32" in output
    assert "6.25" in output  # 2 * 0.125 + 6
    assert "axpy at " in output
    assert "quickstart.py:" in output


def test_custom_op(tmp_path):
    lines = output_of("custom_op.py", tmp_path).splitlines()
    assert "running_max: [1, 3, 3, 5, 5]" in lines
    assert "radius: [5.0, 2.0]" in lines
    assert "weight: [0.0, 0.5]" in lines
    assert "scale: [2.0, 1.0]" in lines
    assert any(line.startswith("refused:") and "complex64" in line for line in lines)
    assert lines[-1] == "check_op found no mismatch"


def test_fractal_matmul(tmp_path):
    output = output_of("fractal_matmul.py", tmp_path)
    assert "-> FRACTAL_NZ[3, 2, 16, 16]" in output
    assert "DT_FLOAT16[35, 50] FORMAT_FRACTAL_NZ[4, 3, 16, 16]" in output
    assert "product: float16[17, 50] FRACTAL_NZ[4, 2, 16, 16]" in output
    assert output.endswith("it agrees with matmul\n")


def test_stray_float64(tmp_path):
    source = (ROOT / "examples" / "stray_float64.py").read_text().splitlines()
    line = 1 + source.index("        h = h + positions")
    result, why, casts, *_, fixed = output_of("stray_float64.py", tmp_path).split("\n\n")
    assert result == "The result is float64."
    assert f"stray_float64.py:{line}" in why
    assert casts.count("stray_float64.py:") == 3  # The add, and each weight after it.
    assert fixed == "With float32 positions the result is float32, after 0 casts.\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_record_pca(tmp_path, monkeypatch):
    datasets = pytest.importorskip("sklearn.datasets")
    monkeypatch.delenv("SCIPY_ARRAY_API", raising=False)  # The example must set it itself.
    variances = np.linalg.eigvalsh(np.cov(datasets.load_iris().data.T))
    *_, second, first = variances / variances.sum()
    output = output_of("record_pca.py", tmp_path)
    assert any("linalg.svd" in line and "_pca.py:" in line for line in output.splitlines())
    assert "a Tensor of float32, with shape (150, 2)" in output
    assert f"explain {first:.1%} and {second:.1%} of" in output


def test_llama_on_meta(tmp_path):
    output = output_of("llama_on_meta.py", tmp_path)
    assert output.startswith("6,738,415,616 parameters give float16[2048, 32000] on meta")
    weights = [line.split() for line in output.splitlines() if " weight " in line]
    assert sum(int(row[6]) for row in weights) == 32 * 7 + 1  # Each dense layer's is cast.
