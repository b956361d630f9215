"""pn.torch.custom_op in eager mode: values, arguments, gradients and autocast."""

import copy
import enum
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import exported_ops
import numpy as np
import pytest
import torch
from exported_ops import RUNS, Written
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import pynative as pn
from ops import Array, In, Input, broadcast
from ops.attributes import DType
from ops.errors import DefinitionError

export = pn.torch.custom_op
wave, peak, scale_by, project, total, negate_all, jitter = (
    export(getattr(exported_ops, name))
    for name in ("wave", "peak", "scale_by", "project", "total", "negate_all", "jitter")
)
close = torch.testing.assert_close


def leaves(*shapes, dtype=torch.float32):
    source = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(x, generator=source).to(dtype)) for x in shapes]


def assert_same_with_gradients(ours, theirs, inputs):
    results = ours(*inputs), theirs(*inputs)
    close(*results)
    (seed,) = leaves(results[0].shape, dtype=results[0].dtype)
    close(*(torch.autograd.grad(each, inputs, seed) for each in results))


def define(kernel, **options):
    return export(pn.op(kernel, replace=True, **options))


def test_the_schema_comes_from_the_definition():
    schemas = [str(each.overload._schema).partition("(")[2] for each in (wave, peak, project)]
    assert schemas == [
        "Tensor x, Tensor y, *, float alpha=1., str? _cache_key=None) -> Tensor",
        "Tensor x, *, str? _cache_key=None) -> (Tensor, Tensor)",
        "Tensor x, Tensor w, Tensor? bias=None, *, str? _cache_key=None) -> Tensor",
    ]
    assert [x.name for x in scale_by.overload._schema.arguments if x.is_write] == ["x"]
    x, y = leaves(3, 3)
    close(torch.ops.pynative.exported_ops__wave(x, y, alpha=2.0), 2 * x.sin() * y)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_parameters_of_each_float_dtype_broadcast(dtype):
    def reference(x, y):
        return (3 * x.double().sin() * y.double()).to(dtype)

    inputs = leaves((2, 3), 3, dtype=dtype)
    assert_same_with_gradients(lambda x, y: wave(x, y=y, alpha=3), reference, inputs)


def test_mixed_dtypes_are_promoted_and_each_gradient_has_its_inputs_dtype():
    inputs = [*leaves(3, dtype=torch.bfloat16), *leaves(3)]
    assert_same_with_gradients(wave, lambda x, y: x.float().sin() * y, inputs)
    close(wave(torch.arange(3), torch.tensor(2)), 2 * torch.arange(3).sin())


def test_a_python_number_is_a_weak_scalar():
    (x,) = leaves(3, dtype=torch.float16)
    x.data *= 1e-3  # The product fits float16, and the number does not.
    close(wave(x, 7e4), (x.float().sin() * 7e4).half())
    assert_same_with_gradients(lambda y: wave(0.5, y), lambda y: math.sin(0.5) * y, leaves(3))
    assert wave(x, torch.tensor(2.0, dtype=torch.float64)).dtype is torch.float64


def test_a_named_result_with_an_integer_output():
    (x,) = leaves((3, 4))
    result = peak(x)
    assert type(result) is exported_ops.Peak
    close(result.position, x.argmax(1))
    assert_same_with_gradients(lambda x: peak(x).value, lambda x: x.amax(1), [x])


def test_sequences_and_a_keyword_only_input():
    a, b, gain = leaves(3, (2, 3), ())
    assert_same_with_gradients(
        lambda a, b: total(a, 1, b, gain=gain), lambda a, b: a + 1 + b + gain, [a, b]
    )
    assert torch.autograd.grad(total(a, gain=gain).sum(), gain)[0] == 0  # Its rule is None.
    assert type(negate_all((a, b))) is list
    close(torch.autograd.grad(negate_all([a, b])[1].sum(), [a, b]), (0 * a, 0 * b - 1))


def test_a_joint_rule_runs_once_and_the_kernel_does_not_run_again():
    x, w, bias = leaves((2, 3), (3, 4), 4)
    RUNS.clear()
    assert_same_with_gradients(project, lambda x, w, bias: x @ w + bias, [x, w, bias])
    assert_same_with_gradients(lambda w: project(x.detach(), w), lambda w: x @ w, [w])
    assert RUNS == {"kernel": 2, ("rule", (True,) * 3): 1, ("rule", (False, True, False)): 1}


def test_only_what_a_rule_names_is_saved():
    x, y = leaves(3, 3)
    hidden = y * 1
    result = wave(x.detach(), hidden)
    hidden.zero_()
    result.mul_(2).sum().backward()
    close(y.grad, 2 * x.sin())
    result = wave(x, hidden)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_write_reaches_a_view_and_is_differentiated():
    def through(write):
        def function(x, y):
            x = x * 1
            write(x[:, ::2], y)
            return x

        return function

    inputs = leaves((2, 4), 2)
    assert_same_with_gradients(through(scale_by), through(torch.Tensor.mul_), inputs)


def test_a_write_to_a_parameter_is_as_torchs_own():
    (w,) = leaves(3)
    before, square = w.detach().clone(), w * w
    with pytest.raises(RuntimeError, match="leaf Variable"):
        scale_by(w, 2.0)
    with torch.no_grad():
        assert scale_by(w, 2.0) is None
    close(w.detach(), 2 * before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


def test_a_rule_gets_the_value_that_was_written():
    def exp_(x: Written) -> None:
        np.exp(x, out=x)

    write = define(exp_, grad={"x": lambda g, out: g * out})
    assert_same_with_gradients(lambda x: (write(y := x * 1), y)[1], torch.exp, leaves(3))


def test_the_gradient_of_a_random_op_belongs_to_the_forward_pass_that_ran():
    x = torch.ones(5, requires_grad=True)
    first, _ = jitter(x), jitter(x)
    close(torch.autograd.grad(first.sum(), x)[0], first)
    x.register_hook(jitter)  # A backward pass may draw, unless it repeats the forward pass.
    x.sum().backward()
    for use_reentrant in (False, True):
        with pytest.raises(ValueError, match="a checkpoint is running this random op again"):
            checkpoint(jitter, x, use_reentrant=use_reentrant).sum().backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")  # Forward mode calls it.
def test_derivatives_that_are_not_there_raise_errors():
    x, y = leaves(3, 3)
    (gradient,) = torch.autograd.grad(wave(x, y).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="wave: an exported op has no second derivative"):
        (gradient.sum() + x.sum()).backward()
    x, y = x.detach(), y.detach()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward mode"):
        wave(forward_ad.make_dual(x, y), y)
    with pytest.raises(ValueError, match="forward mode"):
        torch.func.jvp(wave, (x, y), (x, y))
    with pytest.raises(ValueError, match="torch.func cannot differentiate it"):
        torch.func.grad(lambda x: wave(x, y).sum())(x)
    result = define(lambda x: x * 2, name="no_rule")(x.requires_grad_())
    with pytest.raises(TypeError, match="no_rule: it has no gradient rule for x"):
        result.sum().backward()
    with pytest.raises(DefinitionError, match="grad= rules"):
        wave.register_autograd(lambda ctx, g: g)


def test_outputs_are_contiguous_and_own_their_memory():
    (x,) = leaves((2, 3), dtype=torch.bfloat16)
    for result, expected in [
        (wave(x.T, 1), x.T.sin()),
        (export(pn.matrix_transpose)(x), x.T),
        (export("flip")(x, axis=0), x.flip(0)),
        (export("broadcast_to")(x[:1], (4, 3)), x[:1].expand(4, 3)),
    ]:
        close(result, expected)
        assert result.is_contiguous()
        before = x.detach().clone()
        result.zero_()
        close(x.detach(), before)


def test_built_in_ops():
    softmax, add_ = export("softmax"), export("assign_add")
    assert_same_with_gradients(lambda x: softmax(x, axis=0), lambda x: x.softmax(0), leaves((2, 3)))
    close(export("sum")(torch.ones(2, 3), axis=np.int64(1)), torch.full((2,), 3.0))
    x = torch.ones(2)
    assert add_(x, 2) is x
    assert x.tolist() == [3, 3]
    close(export("conj")(torch.tensor([1j]).conj()), torch.tensor([1j]))
    for dtype in (torch.int8, pn.int8, "int8", np.int8):
        close(export("ones")(2, dtype=dtype), torch.ones(2, dtype=torch.int8))


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


ATTRIBUTES = [
    (bool, [True, False]),
    (int, [3, -1]),
    (float, [1e-5, math.inf]),
    (complex, [1j, 2 + 0j]),
    (str, ['a"b\\', "é\n"]),
    (int | float, [1, 1.5]),
    (int | None, [2, None]),
    (Literal["a", "b"], ["a", "b"]),
    (Literal["same"] | int, ["same", 1]),
    (Mode, [Mode.FAST, Mode.EXACT]),
    (tuple[Mode, ...], [(Mode.FAST,), ()]),
    (pn.Format, [pn.Format.NC1HWC0]),
    (DType, [pn.float16, pn.int8]),
    (DType | None, [pn.float16, None]),
    (np.dtype, [np.dtype("int8")]),
    (tuple[int, ...], [(1, 2), ()]),
    (tuple[int, ...] | None, [(1, 2), None]),
    (list[float], [[0.5], []]),
    (Sequence[str], [("a", "b")]),
    (tuple[int, float], [(1, 2.0)]),
    (int | list[int], [1, [1], []]),
    (Any, [1.0, 1, True, None, "a", (1, (2.0, None)), [1, 2]]),
]


@pytest.mark.parametrize(("annotation", "values"), ATTRIBUTES, ids=str)
def test_an_attribute_reaches_the_kernel_and_the_rule(annotation, values):
    seen = []

    def kernel(x: In, *, option: annotation = values[0]) -> Array:
        seen.append(option)
        return x + 1

    op = define(kernel, infer=broadcast, grad={"x": lambda g, option: seen.append(option) or g})
    (x,) = leaves(1)
    op(x).backward()
    for value in values:
        op(x, option=value).backward()
    assert list(map(repr, seen)) == [repr(each) for each in (values[0], *values) for _ in range(2)]


def test_defaults_that_the_schema_cannot_write():
    def shifted(x: In, by: complex = 0.5, tiny: float = 5e-324, limit: float = math.inf) -> Array:
        return x + by.real + tiny + 1 / limit

    op, x = define(shifted), torch.zeros(())
    assert (op(x).item(), op(x, 0j).item()) == (0.5, 0)


def test_a_write_may_return_its_target_but_no_other_view_of_it():
    def double(x: Written, count: int) -> Array:
        x *= 2
        return x[:count]

    op, x = define(double, view=True), torch.ones(2)
    assert op(x, 2) is x
    with pytest.raises(DefinitionError, match="returned another view of it"):
        op(x, 1)


def test_a_default_may_come_before_a_keyword_only_input():
    def shifted(x: In, by: float = 2.0, floor: In = 0.0, *, mask: In) -> Array:
        return np.maximum(x + by, floor) * mask

    close(define(shifted)(torch.tensor([-3.0, 1.0]), mask=torch.ones(2)), torch.tensor([0.0, 3.0]))


@pytest.mark.parametrize(
    "annotation",
    [
        Callable[..., Any],
        np.random.Generator,
        dict[str, int],
        list[slice],
        DType | int,
        list[DType],
    ],
    ids=str,
)
def test_an_attribute_that_torch_cannot_carry_is_refused_at_export(annotation):
    def kernel(x: In, *, option: annotation) -> Array: ...

    with pytest.raises(DefinitionError, match="kernel: torch cannot carry the attribute option"):
        define(kernel)


def test_other_definitions_that_torch_cannot_express():
    def number(x: In) -> float: ...
    def anything(x: In) -> Any: ...
    def greek(x: In, *, λ: float) -> Array: ...

    for kernel, message in [
        (number, "which tensors it returns"),
        (anything, "which tensors it returns"),
        (greek, "only ASCII names"),
        (lambda x, *, act=np.tanh: x, "the default of act"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            define(kernel)
    with pytest.raises(DefinitionError, match="key is an index"):
        export("getitem")
    with pytest.raises(TypeError, match="custom_op: .* is not an op"):
        export(np.sin)


def test_bad_arguments():
    x = torch.ones(2)
    loose = define(lambda x, *, option=None: x, name="loose")
    for call, message in [
        (lambda: wave(x, [1.0]), "y must be a torch tensor or a Python number"),
        (lambda: wave(x, pn.ones(2)), "torch.from_dlpack"),
        (lambda: scale_by(1.0, x), "x must be a torch tensor, not 1.0"),
        (lambda: scale_by(x[0].expand(2), x), "x is written, but it is expanded"),
        (lambda: wave(x, x, alpha=leaves(())[0]), "alpha is an attribute, so this tensor"),
        (lambda: negate_all(x), "xs must be a list or tuple"),
        (lambda: wave(x), "the argument y is missing"),
        (lambda: wave(x, torch.ones(3)), "cannot broadcast"),
        (lambda: wave(x, x.to("meta")), "one device, not on cpu and meta"),
        (lambda: wave(x, x.to_sparse()), "cannot read a torch.sparse_coo tensor"),
        (lambda: wave(*[torch.empty(2, dtype=torch.bits8, device="meta")] * 2), "x is torch.bits8"),
        (lambda: export("ones")(2, device="meta"), "in torch it takes no device"),
        *[
            (lambda value=value: loose(x, option=value), "torch cannot carry")
            for value in (torch.float16, Mode.FAST, x, {"a": [x]})
        ],
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_each_definition_is_exported_once_under_a_name_of_its_own():
    assert export(exported_ops.wave) is export("exported_ops.wave") is wave
    names = ["one.twin", "two.twin", "one.twin", "one.twin_backward", "1.é"]
    exported = [define(lambda x, *, by=i: x + by, name=name) for i, name in enumerate(names)]
    assert [each(torch.zeros(())).item() for each in exported] == [0, 1, 2, 3, 4]


def test_a_module_that_holds_the_op_can_be_copied_and_pickled():
    module = torch.nn.Module()
    module.op = wave
    assert copy.deepcopy(module).op is pickle.loads(pickle.dumps(module)).op is wave
    old, _ = (define(lambda x: x, name="replaced") for _ in range(2))
    assert copy.deepcopy(old) is old
    with pytest.raises(pickle.PicklingError, match="not of the op that is registered"):
        pickle.dumps(old)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_the_rule_in_its_own_dtype(dtype):
    x, w = leaves((2, 3), (3, 4))
    with torch.autocast("cpu", dtype):
        assert_same_with_gradients(project, torch.matmul, [x, w])
        assert project(x, w, 1.0).dtype is dtype
        assert project(x.double(), w.double()).dtype is torch.float64
        assert wave(x, x).dtype is torch.float32
        assert wave(x.to(dtype), 1).dtype is dtype
        assert export("exp")(x.to(dtype)).dtype is torch.float32
    assert project(x, w).dtype is torch.float32


def test_an_inputs_own_autocast_rule():
    def three(
        x: In,
        kept: Annotated[Any, Input(group=None, autocast=False)],
        wide: Annotated[Any, Input(group=None, autocast="float32")],
    ) -> tuple[Array, Array, Array]:
        return x, kept, wide

    op, x = define(three, autocast="low"), torch.ones(1)
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = [each.dtype for each in op(x, x.half(), x.half())]
    assert dtypes == [torch.bfloat16, torch.float16, torch.float32]


def test_cudas_autocast():
    x, w = leaves((2, 3), (3, 4))
    with pn.torch.emulate_cuda():
        with torch.autocast("cuda", torch.bfloat16):
            result = project(x.cuda(), w.cuda())
            assert (result.dtype, result.device.type) == (torch.bfloat16, "cuda")
            assert project(x, w).dtype is torch.float32
        with torch.autocast("cpu"):
            assert project(x.cuda(), w.cuda()).dtype is torch.float32
        result.sum().backward()
    close(w.grad, (x.bfloat16().T @ torch.ones(2, 4).bfloat16()).float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_tensors_on_a_gpu_make_a_round_trip():
    x, w = (each.detach().cuda().requires_grad_() for each in leaves((2, 3), (3, 4)))
    assert_same_with_gradients(lambda x, w: project(x, w, 1.0), lambda x, w: x @ w + 1, [x, w])
    with torch.autocast("cuda"):
        assert_same_with_gradients(project, torch.matmul, [x, w])
    written = x.detach().clone()
    scale_by(written, 2.0)
    close(written, 2 * x.detach())


def test_our_scopes_do_not_apply():
    x, w = leaves((2, 3), (3, 4))
    ints = torch.arange(3)
    with pn.autocast(pn.float16), pn.promotion("numpy"), pn.device("meta"), pn.record() as calls:
        assert_same_with_gradients(project, torch.matmul, [x, w])
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = project(x, w), wave(ints, ints)
        assert {each.dtype for each in (*fakes, wave(ints, ints))} == {torch.float32}
    assert not calls


def test_a_wrapped_call_records_the_op_once_and_applies_our_autocast():
    x, w = leaves((2, 3), (3, 4))
    step = pn.torch.wrap(None, lambda: project(x, w).sum().backward())
    with pn.autocast(pn.float16), pn.record() as calls:
        step()
    (call,) = calls.filter(exported_ops.project)
    assert call.out_specs[0].dtype is pn.float16
    assert "pynative.exported_ops__project_backward" in [each.op_name for each in calls]
    close(w.grad, (x.half().T @ torch.ones(2, 4).half()).float())
    with pn.autocast(pn.float16, rules={"exported_ops.wave": "low"}):
        assert pn.torch.wrap(None, wave)(x, x).dtype is torch.float16


def test_an_audit_finds_an_overflow_in_the_op_and_passes_a_healthy_step():
    x, w = leaves((2, 3), (3, 4))
    with pn.autocast(pn.float16):
        step = pn.torch.wrap(None, lambda: torch.autograd.grad(project(x, w).float().sum(), w))
        assert pn.audit(step).ok
        report = pn.audit(pn.torch.wrap(None, project), x * 1e3, w * 1e3)
    assert report.culprit.op_name == "pynative.exported_ops__project"
