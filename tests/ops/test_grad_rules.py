"""Every built-in's gradient rule, held to finite differences in float64."""

from itertools import combinations

import numpy as np
import pytest
from samples import SAMPLES, split_sample
from samples.arrays import bools, definite, floats

import ops
import pynative as pn

NO_RULE = {
    "linalg.eig": "its vectors have an arbitrary phase, and no fixed order",
    "linalg.eigvals": "it would need the rule of eig",
    "update_running_stats": "running statistics are not differentiated, as in PyTorch",
}
CONSTANT = {"stop_gradient"}
"""Their rule is None though their result changes with their input."""
STRAIGHT_THROUGH = {"quantize"}
"""Their rule passes the gradient on, though their result is a step function."""

MORE_SAMPLES = {
    "matmul": [
        (floats(2, 2, 3), floats(3)),
        (floats(2, 2, 3), floats(3, 2)),
        (floats(3), floats(3, 2)),
    ],
    "tensordot": [(floats(2, 3, 4), floats(4, 5, 2), {"axes": ((2, 0), (0, 2))})],
    "vecdot": [(floats(2, 3, 2), floats(3, 1), {"axis": 1})],
    "linalg.cross": [(floats(2, 3, 2), floats(3, 1), {"axis": 1})],
    "einsum": [
        ("iji,jk->k", floats(2, 3, 2), floats(1, 2)),
        ("...ab,...b->...", floats(2, 1, 2, 3), floats(4, 3)),
        ("a,a->", floats(3), floats(1)),
    ],
    "setitem": [
        (floats(3, 2), np.array([0, 2, 0]), floats(3, 2)),
        (floats(2, 3), 0, floats(1, 1, 3)),
    ],
    "scatter_add": [(floats(3, 3), -1, np.array([[0, 0], [2, 1]]), floats(3, 3))],
    "cumulative_prod": [(floats(7, 2), {"axis": 0}), (floats(),)],
    "cumulative_sum": [(floats(), {"include_initial": True})],
    "diff": [(floats(2), {"n": 3}), (floats(3, 2), {"axis": 0, "n": 2, "prepend": floats()})],
    "relu": [(floats(2, 3) - 3,)],
    "leaky_relu": [(floats(2, 3) - 3,)],
    "gelu": [(floats(5) - 3,), (floats(5) - 3, "tanh")],
    "clip": [(floats(5), floats(5)[::-1], floats(1) + 2), (floats(5), floats(1) + 2)],
    "copysign": [(floats(5) - 3, 3 - floats(5)[::-1])],
    "pad": [(floats(2, 3), (1, -1, 0, 1), {"value": floats()})],
    "full": [((2, 3), floats())],
    "full_like": [(floats(2), floats())],
    "conv2d": [
        (floats(1, 2, 5, 4), floats(4, 1, 2, 3), floats(4), 1, "same", (2, 1), 2),
        (floats(1, 1, 2), floats(1, 1, 1, 1), None, 7, 3),
    ],
    "conv_transpose2d": [(floats(1, 2, 2), floats(1, 2, 2, 2), None, 1, 0, 2, 1, 3)],
    "avg_pool2d": [(floats(1, 5, 5), 2, {"ceil_mode": True, "divisor_override": 3})],
    "max_pool2d": [(floats(1, 5, 5), 2, 1, 1, 2)],
    "scaled_dot_product_attention": [
        (floats(2, 1, 2, 3), floats(2, 3, 3), floats(3, 2), ~bools(2, 1))
    ],
    "cross_entropy": [
        (floats(3), np.array(1), floats(3)),
        (floats(2, 3, 2), np.array([[0, -100], [2, 1]]), floats(3), {"label_smoothing": 0.2}),
        (floats(2, 3, 2), np.array([[0, -100], [2, 1]]), {"reduction": "none"}),
        (floats(2, 3, 2), floats(2, 3, 2), floats(3), {"label_smoothing": 0.2}),
    ],
    "linalg.qr": [(floats(2, 3),), (definite(3), {"mode": "complete"})],
    "linalg.svd": [(floats(3, 2), {"full_matrices": False}), (floats(2, 2),)],
    "linalg.pinv": [(floats(3, 3), {"rtol": 0.3}), (floats(3, 2),)],
    "linalg.vector_norm": [(floats(2, 3) - 3, {"ord": 3, "axis": -1})],
    "fft.rfftn": [(floats(3, 4), {"s": (2, 3)})],
    "fft.irfft": [(floats(2, 4), {"n": n}) for n in (3, 4, 9)],
    "fft.hfft": [(floats(2, 4), {"n": 4, "norm": "forward"})],
}
STEP = 1e-5


class Case:
    """A sample as a function from its floating arrays, in float64 or complex128, to one number."""

    def __init__(self, name, sample, as_complex):
        self.name, self.as_complex, self.arrays = name, as_complex, []
        self.rng = np.random.default_rng(0)
        self.args, self.kwargs = self.with_slots(split_sample(sample))

    def with_slots(self, value):
        """Replace each float array by a Slot. Added noise moves it off ties and kinks."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.with_slots, value))
        if isinstance(value, dict):
            return {key: self.with_slots(each) for key, each in value.items()}
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fc":
            return value
        array = value + self.rng.uniform(0.02, 0.2, value.shape)
        self.arrays.append(
            array + 1j * self.rng.normal(size=value.shape) if self.as_complex else array
        )
        return Slot(len(self.arrays) - 1)

    def outputs(self, tensors):
        def filled(value):
            if isinstance(value, Slot):
                return tensors[value.index].copy()  # The op may write it.
            if isinstance(value, dict):
                return {key: filled(each) for key, each in value.items()}
            return type(value)(map(filled, value)) if isinstance(value, list | tuple) else value

        args, kwargs = filled(self.args), filled(self.kwargs)
        if "dtype" in kwargs:
            kwargs["dtype"] = "complex128"
        if self.name == "astype":
            args = (args[0], "complex128")
        result = pn.run_op(self.name, *args, **kwargs)
        if result is None:  # The op wrote its first input.
            result = args[0]
        outputs = result if isinstance(result, list | tuple) else [result]
        if self.name in ("linalg.eigh", "linalg.svd", "linalg.qr"):
            outputs = well_defined(self.name, outputs, min(args[0].shape[-2:]))
        return [x for x in outputs if pn.isdtype(x.dtype, ("real floating", "complex floating"))]

    def __call__(self, *tensors):
        return weighted_sum([x + 0.1 * x * x for x in self.outputs(tensors)])


class Slot:
    """Stands for one of a Case's arrays among its arguments."""

    def __init__(self, index):
        self.index = index


def well_defined(name, outputs, k):
    """Without the vectors' arbitrary phases, and those that only complete a basis."""
    if name == "linalg.eigh":
        values, vectors = outputs
        return [values, (vectors * pn.arange(k)) @ vectors.conj().mT]
    if name == "linalg.qr":
        return [outputs[0][..., :k], outputs[1]]
    u, s, vh = outputs
    return [s, (u[..., :k] * pn.arange(1, k + 1)) @ vh[..., :k, :]]


def directions(tensors, seed):
    rng = np.random.default_rng(seed)
    draws = [rng.normal(size=(2, *x.shape)) for x in tensors]
    return [
        a + 1j * b if "complex" in str(x.dtype) else a
        for x, (a, b) in zip(tensors, draws, strict=True)
    ]


def weighted_sum(tensors):
    pairs = zip(tensors, directions(tensors, 1), strict=True)
    return sum(pn.sum(pn.real(x * np.asarray(weight))) for x, weight in pairs)


def assert_matches_differences(function, arrays):
    """Along a random direction for each input. A complex gradient points uphill, as in PyTorch."""
    tensors = [pn.asarray(each) for each in arrays]
    gradients = pn.grad(function, tuple(range(len(tensors))))(*tensors)
    for i, direction in enumerate(directions(tensors, 2)):
        assert gradients[i].spec == tensors[i].spec
        ends = [
            function(
                *tensors[:i], pn.asarray(arrays[i] + step * direction), *tensors[i + 1 :]
            ).item()
            for step in (STEP, -STEP)
        ]
        slope = np.sum(gradients[i].numpy().conj() * direction).real
        noise = 1e-9 * max(abs(ends[0]), 1)
        assert slope == pytest.approx((ends[0] - ends[1]) / (2 * STEP), rel=2e-5, abs=noise), (
            f"input {i}"
        )


def cases_of(name):
    for sample in [*SAMPLES[name], *MORE_SAMPLES.get(name, ())]:
        for as_complex in (False, True):
            case = Case(name, sample, as_complex)
            try:
                if case.arrays and case.outputs(list(map(pn.asarray, case.arrays))):
                    yield case
            except (TypeError, ValueError):
                if not as_complex:
                    raise


FLOATING = [name for name in SAMPLES if next(cases_of(name), None)]


@pytest.mark.parametrize("name", sorted(set(FLOATING) - set(NO_RULE) - CONSTANT - STRAIGHT_THROUGH))
def test_to_first_and_second_order(name):
    for case in cases_of(name):

        def of_gradients(*tensors, case=case):
            return weighted_sum(pn.grad(case, tuple(range(len(tensors))))(*tensors))

        assert_matches_differences(case, case.arrays)
        assert_matches_differences(of_gradients, case.arrays)


def has_joint_rule(name):
    return any(rule and rule.joint_inputs for rule in ops.get_op_def(name).grad_rules.values())


@pytest.mark.parametrize("name", list(filter(has_joint_rule, FLOATING)))
def test_a_joint_rule_gives_the_same_gradient_for_any_choice_of_inputs(name):
    """The test above holds the gradients of all inputs at once to finite differences."""
    for case in cases_of(name):
        tensors = list(map(pn.asarray, case.arrays))
        positions = tuple(range(len(tensors)))
        expected = pn.grad(case, positions)(*tensors)
        for chosen in [*combinations(positions, 1), *combinations(positions, 2)]:
            for i, found in zip(chosen, pn.grad(case, chosen)(*tensors), strict=True):
                np.testing.assert_allclose(found.numpy(), expected[i].numpy(), rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "chosen", "costly_op", "count"),
    [
        ("scaled_dot_product_attention", (0, 1, 2), "attention_backward", 1),
        ("layer_norm", (0, 1), "layer_norm", 1),
        ("layer_norm", (1,), "std", 0),
        ("batch_norm", (0,), "batch_norm", 1),
        ("linalg.solve", (0, 1), "linalg.solve", 1),
        ("linalg.solve", (1,), "matmul", 0),
    ],
)
def test_a_joint_rule_computes_only_what_is_needed_and_only_once(name, chosen, costly_op, count):
    case = Case(name, SAMPLES[name][1], as_complex=False)
    with pn.record() as calls:
        pn.grad(case, chosen)(*map(pn.asarray, case.arrays))
    backward = [x.op_name for x in calls if x.op_grad_info and x.op_grad_info.op_name == name]
    assert backward.count(costly_op) == count


def test_a_floating_op_has_a_rule_or_a_reason():
    def lacks_a_rule(op):
        return any(
            arg.name not in op.grad_rules and arg.input.reads in ("operand", "data", "bound")
            for arg in op.inputs
            if ops.dtype.accepts(arg.input.dtypes, pn.float32)
        )

    assert {name for name in FLOATING if lacks_a_rule(ops.get_op_def(name))} == set(NO_RULE)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("low", [None, "float16"])
@pytest.mark.slow
def test_in_narrower_dtypes_each_rule_stays_near_float64s(dtype, low):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    tolerance = 0.1 if dtype == "bfloat16" else 0.02 if low or dtype == "float16" else 1e-4
    inaccurate = []
    for name in sorted(set(FLOATING) - set(NO_RULE) - {"from_format"}):
        case = next(cases_of(name))
        narrow = [
            pn.asarray(x, dtype="complex64" if x.dtype.kind == "c" else dtype) for x in case.arrays
        ]
        if low and dtype == "float32":  # Rounding the inputs is no fault of a rule.
            narrow = [x.astype(low).astype(dtype) if x.dtype is pn.float32 else x for x in narrow]
        wide = [x.astype(array.dtype) for x, array in zip(narrow, case.arrays, strict=True)]
        gradient = pn.grad(lambda xs, case=case: weighted_sum(case.outputs(xs)))
        with pn.autocast(low):
            found = gradient(narrow)
        for x, ours, true in zip(narrow, found, gradient(wide), strict=True):
            assert ours.spec == x.spec
            if not pn.linalg.vector_norm(ours - true) <= tolerance * pn.linalg.vector_norm(true):
                inaccurate.append(name)
    assert inaccurate == []
