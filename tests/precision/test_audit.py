"""The precision audit, on small made-up models with the faults of real ones."""

import math
import sys
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import f16, f32, refused
from subprocesses import run_python

import pynative as pn
from ops import Array, In, Input


def audited(fn, *args, dtype=pn.float16, level="all"):
    with pn.autocast(dtype, level=level):
        return pn.audit(fn, *args)


def verdicts(report):
    return [(each.kind, each.op_name, each.harmful) for each in report.findings]


def written_out_gelu(x):
    return 0.5 * x * (1 + pn.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


def naive_norm(x):
    return x / pn.sqrt(pn.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def test_an_overflow_is_placed_counted_and_measured():
    def model(x):
        with pn.scope("wo"):
            return pn.linear(x, f32([[1, 0], [300, 0], [400, 0]]))

    culprit = audited(model, f32([[1, 1], [300, 1]]), level="auto").culprit
    assert (culprit.kind, culprit.op_name, culprit.scope) == ("overflow", "linear", "wo")
    assert (culprit.index, culprit.count, culprit.magnitude) == ((1, 2), 2, 120_000)
    assert culprit.location == (__file__, model.__code__.co_firstlineno + 2)


def test_an_inf_that_a_tanh_absorbs_is_harmless():
    report = audited(written_out_gelu, f32([1, 50, -60]))
    assert verdicts(report) == [("overflow", "multiply", False)]
    assert report.culprit is None


@pytest.mark.parametrize("masked", [-65504.0, -1e9])
def test_a_mask_that_a_softmax_absorbs_is_harmless(masked):
    report = audited(lambda s: pn.softmax(s + f32([0, 0, masked])), f32([1, 2, -20]))
    assert verdicts(report) == [("overflow", "add", False)]


def test_an_inf_that_float32_has_too_is_no_finding():
    assert not audited(pn.log, f32([0, 1])).findings


def test_one_row_of_many_that_collapses_to_zeros_is_harmful():
    x = np.ones((20_000, 2), "f4")
    x[7] = 300
    report = audited(naive_norm, f32(x))
    assert report.result[7].tolist() == [0, 0]
    assert (report.culprit.op_name, report.culprit.index) == ("multiply", (7, 0))


def test_harmless_faults_before_and_after_a_harmful_one_stay_harmless():
    def model(x):
        for _ in range(8):
            x = written_out_gelu(x)
        return naive_norm(x * 6) + written_out_gelu(x)

    harmful = [each for each in audited(model, f32([1, 50])).findings if each.harmful]
    assert [each.magnitude for each in harmful] == [90_000]


def test_an_underflow_is_harmful_only_if_something_magnifies_it():
    x = f32([0, -20])
    assert verdicts(audited(pn.softmax, x)) == [("underflow to zero", "softmax", False)]
    assert audited(lambda x: pn.log(pn.softmax(x)), x).culprit.op_name == "softmax"
    culprit = audited(lambda x: 1e-4 / x, f32([1e-8, 1])).culprit
    assert (culprit.kind, culprit.arg) == ("underflow to zero", "x2")


def test_cancellation_and_a_stalled_sum_are_losses_of_accuracy():
    culprit = audited(lambda a, b: a - b, f32([1000.2]), f32([1000])).culprit
    assert (culprit.kind, culprit.op_name) == ("loss of accuracy", "subtract")

    def count(total):
        for _ in range(100):
            total = total + 1
        return total

    assert pn.audit(count, f16([2000])).culprit.kind == "loss of accuracy"


def test_bfloat16_has_the_range_and_not_the_digits():
    pytest.importorskip("ml_dtypes")
    assert not audited(naive_norm, f32([300, 1]), dtype=pn.bfloat16).findings
    assert audited(lambda x: x - 256, f32([257]), dtype=pn.bfloat16).culprit is not None


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: (1, [y]),
        lambda y: {"y": y},
        lambda y: float(y[0]),
        lambda y: pn.asarray(y.numpy().copy()),
        lambda y: (each for each in [y]),
        lambda y: None,
    ],
)
def test_every_kind_of_result_is_seen(pack):
    assert audited(lambda x: pack(x * x), f32([300])).culprit.op_name == "multiply"


def test_what_is_sliced_away_or_never_used_is_harmless():
    assert audited(lambda x: [x * x, (x * x)[1:]][1], f32([300, 1])).culprit is None


@pn.op
def squared_norm(x: In) -> Array:
    with np.errstate(all="ignore"):
        return x / np.sqrt(np.mean(x * x))


@pn.op
def double(x: Annotated[Any, Input(write=True)]) -> None:
    x *= 2


def test_a_users_op_is_held_against_itself_in_float32():
    assert audited(squared_norm, f32([300, 1])).culprit.op_name.endswith("squared_norm")


def test_writes_happen_once_and_count_as_results():
    def step(w, x):
        double(x)
        w[0] += 20_000
        return x

    w, x = pn.Parameter(f16([50_000, 1])), f16([1])
    assert pn.audit(step, w, x).culprit.op_name == "assign_add"
    assert (w.tolist(), x.tolist()) == ([math.inf, 1], [2])


def test_an_explicit_cast_is_audited_and_an_error_carries_the_diagnosis():
    def model(x):
        assert pn.all(pn.isfinite(x.astype(pn.float16)))

    with pytest.raises(AssertionError) as caught:
        pn.audit(model, f32([1e5]))
    assert "overflow in astype" in caught.value.__notes__[0]
    assert "Nothing was computed in 16 bits" in str(pn.audit(pn.exp, f32([1])))


def test_the_page_keeps_a_scopes_name_as_text(tmp_path):
    report = audited(pn.scope("<script>")(naive_norm), f32([300, 1]))
    report.save(tmp_path / "audit.html")
    for page in ((tmp_path / "audit.html").read_text(encoding="utf-8"), report._repr_html_()):
        assert "<script" not in page.partition("<script>\n")[0]
        assert "&lt;script&gt;" in page
        assert "<rect" in page
    with refused(ValueError, ".html"):
        report.save(tmp_path / "audit.txt")


def test_nonfinite_stops_at_each_new_inf_or_nan_alone(monkeypatch):
    stops = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals["info"])
    )
    with pn.break_on(when=pn.nonfinite):
        y = pn.where(f16([1]) > 0, f16([300]) ** 2, -math.inf) + 1
        y - y
    assert [info.op_name for info in stops] == ["pow", "subtract"]


def test_the_command_audits_a_script_as_it_stands(tmp_path):
    script = "import pynative as pn\nx = pn.full(1, 300.0)\nprint(pn.tanh(x @ x))\ny = x @ x\n"
    (tmp_path / "run.py").write_text(script)
    words = ("audit", "--autocast", "fp16", "-o", "a.html", "run.py")
    result = run_python("-m", "pynative", *words, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Culprit: overflow in matmul at run.py:4" in result.stdout
    assert "Harmless: 1 overflow" in result.stdout
    assert "run.py:4" in (tmp_path / "a.html").read_text(encoding="utf-8")


def overflowing():
    return pn.linear(f32([300, 1]), f32([[300, 1], [1, 1]]))


def test_a_write_reaches_every_view_of_its_memory():
    def through_a_view():
        cache = pn.zeros((2, 2, 2))
        layer = cache[0]
        layer[1] = overflowing()
        return pn.softmax(cache[0][1])

    def into_an_older_view(row):
        cache = pn.zeros((2, 2))
        view = cache[row]
        cache[0] = overflowing()
        return view * 1

    def soundly():
        cache = pn.zeros((2, 2))
        view = cache[0]
        view[:] = cache[1] = f32([1, 2]) @ pn.eye(2)
        view += 1
        return cache @ pn.eye(2)

    assert audited(through_a_view, level="auto").culprit.op_name == "linear"
    assert audited(into_an_older_view, 0, level="auto").culprit.op_name == "linear"
    assert audited(into_an_older_view, 1, level="auto").culprit is None
    assert not audited(soundly, level="auto").findings


def test_a_proven_fault_outranks_those_that_were_not_followed():
    def model():
        h = pn.ones((2, 2))
        for i in range(9):
            with pn.scope(f"m{i}"):
                x = f32([[300, 1], [1, 1]])
                h = h + pn.linear(x[::-1] if i == 6 else x, f32([[300, 1], [1, 1]]))
        return h[1]

    assert audited(model, level="auto").culprit.scope == "m6"


def test_nonfinite_sees_an_overflow_beside_a_mask():
    seen = []
    with pn.observe(lambda info: seen.append(pn.nonfinite(info))):
        pn.linear(f16([300]), f16([[300], [1]]), f16([0, -np.inf]))
        pn.asarray([1e5], dtype=pn.float16)
    assert seen.count(True) == 2


def write_through_a_view(x, value):
    x[0][1] = value
    return x


def write_under_a_view(x, value):
    row = x[0]
    x[0, 1] = value
    return row


def write_beside_a_fault(x, value):
    x[0, 1] = value
    x[1] *= 2
    return x


@pytest.mark.parametrize("write", [write_through_a_view, write_under_a_view, write_beside_a_fault])
@pytest.mark.parametrize(("size", "culprit"), [(3, None), (300, "multiply")])
def test_a_fault_is_followed_between_a_tiled_tensor_and_its_views(write, size, culprit):
    def run():
        x, value = pn.zeros((2, 2), dtype=pn.float16), pn.full((), size, dtype=pn.float16)
        return write(pn.to_format(x, "FRACTAL_NZ"), 1 / (value * value))

    report = pn.audit(run)
    assert (report.culprit and report.culprit.op_name, report.ok) == (culprit, culprit is None)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("value", "kind"), [(1e5, "overflow"), (1e-9, "underflow to zero")])
def test_the_scan_of_a_large_cast_finds_elements_in_every_chunk(order, value, kind):
    weight = np.ones((300, 700), np.float32, order)
    weight[0, 1], weight[150, 350], weight[299, 698] = value, -2 * value, value
    with pn.autocast(pn.float16):
        report = pn.audit(pn.matmul, pn.full((1, 300), 0.01), pn.asarray(weight))
    (finding,) = [each for each in report.findings if each.arg == "x2"]
    assert (finding.kind, finding.count, finding.index) == (kind, 3, (150, 350))
