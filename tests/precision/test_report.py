"""A report's numbers, its advice and its JSON form."""

import json
import math
import runpy
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import f16, f32, refused
from subprocesses import run_python

import pynative as pn


def rounded(value):
    return f32(value).astype(pn.float16)


@dataclass
class Output:
    logits: pn.Tensor
    states: list


def test_errors_are_given_by_each_outputs_path():
    # float16 rounds each of these numbers to 1,000.
    report = pn.audit(lambda: Output(rounded(1000.125), [rounded(1000), {"k": rounded(1000.25)}]))
    expected = {"logits": 0.125 / 1000.125, "states[0]": 0, "states[1].k": 0.25 / 1000.25}
    assert report.errors == pytest.approx(expected)
    assert report.ok
    assert "Worst measured error: 0.025%, in states[1].k." in str(report)


def test_a_single_result_and_a_returned_number_have_errors():
    assert pn.audit(rounded, 1000.25).errors == {"result": pytest.approx(0.25 / 1000.25)}
    report = pn.audit(lambda: [rounded(1000.25).item()])
    assert report.errors == {"[0]": pytest.approx(0.25 / 1000.25)}


def test_rtol_replaces_the_tolerance_in_both_directions():
    assert not pn.audit(rounded, 1000.25, rtol=1e-4).ok
    assert pn.audit(rounded, 1000.25, rtol=1e-3).ok

    def off_by_20_percent():
        return rounded(1000.25).astype(pn.float32) - 999

    assert not pn.audit(off_by_20_percent).ok
    assert pn.audit(off_by_20_percent, rtol=0.25).ok


@pytest.mark.parametrize(
    ("rtol", "kind"), [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]
)
def test_a_bad_rtol_is_an_error(rtol, kind):
    with refused(kind, "audit", "rtol"):
        pn.audit(rounded, 1, rtol=rtol)


def test_a_loss_of_accuracy_shows_the_harmful_element_with_enough_digits():
    def log_survival():  # 100.03 has the larger rounding error, but 0.9999 becomes 1.
        return pn.log(pn.abs(1 - rounded([100.03, 0.9999]).astype(pn.float32)))

    report = pn.audit(log_survival)
    assert "Element [1] should be 0.9999, but it became 1." in str(report)
    assert "So the result has -inf at [1], and should have -9.21." in str(report)


def test_a_culprit_comes_with_its_line_of_source():
    report = pn.audit(lambda x: x * x, f16([300]))
    assert report.culprit.source == "report = pn.audit(lambda x: x * x, f16([300]))"
    assert f"  > {report.culprit.source}\n" in str(report)


def test_a_line_in_a_package_comes_with_the_packages_name(tmp_path):
    inner = tmp_path / "models" / "layers"
    inner.mkdir(parents=True)
    (inner.parent / "__init__.py").touch()
    (inner / "__init__.py").write_text("def square(x):\n    return x * x\n")
    report = pn.audit(runpy.run_path(str(inner / "__init__.py"))["square"], f16([300]))
    assert "  > return x * x  (in the package models)\n" in str(report)


def test_an_epsilon_that_vanishes_is_the_fix():
    report = pn.audit(lambda x: x / (x + 1e-8), f16([0, 1]))
    assert "Fix: raise the epsilon from 1e-08 to 6.1e-05 or more" in str(report)


def test_relus_are_blamed_only_in_a_run_that_has_them():
    def step(activation):
        return str(pn.audit(lambda: gradient(activation)))

    def gradient(activation):  # It should be 1.25, and is 1.2.
        factor = (rounded([1000.25]).astype(pn.float32) - 1000) * 0.2 + 1.2
        return pn.grad(lambda w: pn.sum(activation(w) * factor))(f32([1]))

    assert "gradient is 4% from float32's" in step(pn.abs)
    assert "ReLU" not in step(pn.abs)
    assert "ReLU" in step(pn.relu)


def test_the_json_form_holds_the_report_in_strict_json(tmp_path):
    with pn.scope("head"):
        report = pn.audit(lambda x: {"y": x * x}, f16([1, 300]))
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["format"], saved["version"]) == ("pynative-audit-report", 1)
    assert (saved["ok"], saved["verdict"], saved["failed"]) == (False, "culprit", ["accurate"])
    assert (saved["errors"], saved["text"]) == ({"y": "inf"}, str(report))
    culprit = saved["culprit"]
    assert [culprit] == saved["findings"]
    assert (culprit["kind"], culprit["scope"], culprit["index"]) == ("overflow", "head", [1])
    assert (culprit["true_value"], culprit["value"]) == (90_000, "inf")
    assert culprit["location"] == {"file": __file__, "line": report.culprit.location.line}
    assert saved["headroom"][0]["ratio"] == 65_504 / 90_000


def test_the_json_form_has_the_gaps(tmp_path):
    pn.audit(pn.exp, f32([1])).save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["verdict"], saved["dtype"], saved["culprit"]) == ("inconclusive", None, None)
    assert [each["condition"] for each in saved["gaps"]] == ["tested"]


def run_command(tmp_path, *words):
    script = "import pynative as pn\nprint(pn.asarray([1000.25]) @ pn.ones(1))\n"
    (tmp_path / "job.py").write_text(script)
    return run_python("-m", "pynative", "audit", *words, cwd=tmp_path)


@pytest.mark.slow
def test_the_command_takes_rtol_and_writes_json(tmp_path):
    options = ["--check", "--autocast", "float16", "-o", "out.json"]
    for rtol, code in [("1e-3", 0), ("1e-4", 1)]:
        assert run_command(tmp_path, *options, "--rtol", rtol, "job.py").returncode == code
        saved = json.loads((tmp_path / "out.json").read_text())
        assert list(saved["errors"].values()) == [pytest.approx(0.25 / 1000.25)]
    assert run_command(tmp_path, "--rtol", "-1", "job.py").returncode == 2


@pytest.mark.slow
def test_the_command_fails_a_check_of_nothing_and_names_misplaced_options(tmp_path):
    assert run_command(tmp_path, "--check", "job.py").returncode == 1
    result = run_command(tmp_path, "job.py", "--autocast", "float16", "--check")
    assert "--autocast" in result.stderr and "--check" in result.stderr
    assert "nothing was tested" in result.stdout


def test_a_gradient_that_should_be_zero_is_measured_against_the_others():
    rng = np.random.default_rng(0)
    x, w, b = (pn.asarray(rng.normal(size=s), dtype=pn.float32) for s in [(64, 16), (8, 16), 8])

    def loss(w, b):  # Centring cancels the bias.
        h = pn.linear(x, w, b).astype(pn.float32)
        return pn.mean(pn.sin((h - pn.mean(h, axis=0)) / 4))

    with pn.autocast(pn.float16):
        report = pn.audit(pn.grad(loss, (0, 1)), w, b)
    assert report.ok
    assert 0 < max(report.errors.values()) < 0.01
