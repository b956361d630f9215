"""``report.headroom``: how near each op and cast comes to the limit of its dtype."""

import pickle

import pytest

import pynative as pn
from pynative.precision.ranges import RangeLog

LIMIT = 65504


def audited(fn, *args, dtype=pn.float16):
    with pn.autocast(dtype):
        return pn.audit(fn, *args)


def halves(*values):
    return pn.asarray(values, dtype=pn.float16)


def test_a_row_has_the_limit_over_the_greatest_magnitude_of_any_step():
    weight = pn.Parameter([[100.0]])

    def steps():
        for size in (3.0, 600.0, 20.0):
            with pn.scope("first"):
                x = pn.linear(pn.asarray([size]), pn.asarray([[2.0]]))
            with pn.scope("second"):
                yield pn.linear(x / 2, weight)

    rows = audited(steps).headroom
    assert [(row.scope, row.op_name, row.ratio) for row in rows] == [
        ("second", "linear", LIMIT / 60_000),
        ("first", "linear", LIMIT / 1200),
        ("second", "divide", LIMIT / 600),
    ]
    assert rows[0][4:] == (60_000, pn.float16, None, "forward", None)
    assert rows[0].location.file == __file__
    assert pickle.loads(pickle.dumps(rows)) == rows


@pytest.mark.parametrize("size", [60_000.0, 90_000.0])
@pytest.mark.parametrize("arg", ["x", "weight"])
def test_a_cast_counts_whether_or_not_it_overflows(arg, size):
    x, weight = (size, 0.001) if arg == "x" else (0.001, size)
    (row,) = audited(pn.linear, pn.asarray([x]), pn.Parameter([[weight]])).headroom
    assert (row.arg, row.ratio) == (arg, LIMIT / size)


def test_a_cast_is_measured_in_the_reference_run():
    def fn(x):
        return pn.linear(pn.astype(x * 4, pn.float32), pn.asarray([[0.001]]))

    ratios = {row.op_name: row.ratio for row in audited(fn, halves(30_000)).headroom}
    assert ratios == {"multiply": LIMIT / 120_000, "linear": LIMIT / 120_000}


def test_a_weight_is_scanned_once_for_each_version(monkeypatch):
    weight, shapes, extent_of = pn.Parameter([[5.0, 1.0]]), [], RangeLog.extent_of
    monkeypatch.setattr(
        RangeLog, "extent_of", lambda log, x, *rest: shapes.append(x.shape) or extent_of(log, x)
    )

    def fn(x):
        for scope in "abc":
            with pn.scope(scope):
                yield pn.linear(x, weight)
            if scope == "b":
                weight[0, 0] = 50.0

    rows = audited(fn, pn.asarray([0.01, 0.01])).headroom
    assert [(row.scope, row.magnitude) for row in rows] == [("c", 50), ("a", 5), ("b", 5)]
    assert shapes.count(weight.shape) == 2


@pytest.mark.parametrize(
    ("value", "counts"),
    [
        (-LIMIT, False),
        (-LIMIT + 60, False),
        (-LIMIT - 60, False),
        (-1e9, False),
        (pn.finfo(pn.float32).min, False),
        (-LIMIT + 70, True),
        (-LIMIT - 70, True),
        (-60_000, True),
        (-1e7, True),
        (LIMIT, True),
        (1e9, True),
    ],
)
def test_masks_do_not_count(value, counts):
    (row,) = pn.audit(pn.astype, pn.asarray([float(value), 2.0]), pn.float16).headroom
    assert row.magnitude == (abs(value) if counts else 2)


def test_a_python_number_counts_only_if_it_does_not_fit():
    x = halves(1, 2)
    assert pn.audit(pn.minimum, x, 65_000.0).headroom[0].magnitude == 2
    assert pn.audit(pn.minimum, x, 70_000.0).headroom[0].magnitude == 70_000
    assert pn.audit(pn.maximum, x, -1e9).headroom[0].magnitude == 2


def test_a_float32_op_that_reads_16_bits_has_no_row():
    report = pn.audit(lambda x: pn.astype(x, pn.float32) + x, halves(60_000))
    assert report.headroom == () and not any(each.is_low for each in report.ranges)


def test_a_kernel_that_rounds_inside_is_drawn_as_low_precision():
    @pn.op
    def rounded_inside(x):
        return pn.astype(pn.astype(pn.asarray(x), pn.float16), pn.float32).numpy()

    report = pn.audit(rounded_inside, pn.asarray([0.1]))
    assert [(each.is_low, each.dtype) for each in report.ranges] == [(True, None)]


def test_each_op_has_the_limit_of_its_own_dtype():
    pytest.importorskip("ml_dtypes")
    x = pn.asarray([256.0])
    rows = pn.audit(lambda: (
        pn.astype(x, pn.bfloat16),
        pn.astype(x, pn.float8_e4m3fn),
    )).headroom  # fmt: skip
    assert [row.ratio for row in rows] == [448 / 256, pn.finfo(pn.bfloat16).max / 256]


def test_the_calls_from_a_backward_pass_to_a_write_of_a_weight_are_the_optimizer():
    weight, statistic = pn.Parameter([[2.0]]), pn.Parameter([1.0])

    def loss():
        with pn.scope("model"):
            y = pn.linear(pn.asarray([0.1]) * 3, weight)
            statistic[...] = pn.stop_gradient(y)
            return pn.sum(y * y)

    def train():
        for _ in range(2):
            (gradient,) = pn.grad(loss, None, [weight])()
            with pn.scope("update"):
                weight[...] = weight - 0.1 * gradient

    phases = {(each.scope, each.phase) for each in audited(train).ranges if each.scope}
    assert phases == {("model", "forward"), ("model", "backward"), ("update", "optimizer")}
