"""pn.torch.custom_op under opcheck, torch.compile and torch.export."""

import enum
import warnings

import exported_ops
import numpy as np
import pytest
import torch
from subprocesses import run_python
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

import pynative as pn
from ops import Array, In, broadcast
from ops.attributes import DType

export = pn.torch.custom_op
wave, peak, scale_by, project, total, negate_all, jitter = (
    export(getattr(exported_ops, name))
    for name in ("wave", "peak", "scale_by", "project", "total", "negate_all", "jitter")
)
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        # Torch's own code raises these, while it traces.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        yield
    torch.compiler.reset()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same_with_gradients(ours, theirs, *inputs):
    results = ours(*inputs), theirs(*inputs)
    close(*results)
    close(*(torch.autograd.grad(each.square().sum(), inputs) for each in results))


OPCHECKS = {
    "one output": lambda: (wave, (leaf(3, 2).T.detach().requires_grad_(), leaf(3)), {"alpha": 2.0}),
    "two outputs": lambda: (peak, (leaf(3, 4),)),
    "a written input": lambda: (scale_by, (torch.randn(2, 3), torch.randn(3))),
    "a write with a gradient": lambda: (scale_by, (torch.randn(2, 3), leaf(3))),
    "bfloat16": lambda: (project, tuple(leaf(3, 3, dtype=torch.bfloat16) for _ in range(2))),
    "sequences": lambda: (negate_all, ([leaf(2), leaf(3)],)),
    "a built-in": lambda: (export("sum"), (leaf(2, 3),), {"axis": (0,)}),
}


@pytest.mark.parametrize("case", OPCHECKS)
def test_opcheck(case):
    assert set(torch.library.opcheck(*OPCHECKS[case]()).values()) == {"SUCCESS"}


def test_one_output_two_outputs_and_a_written_input_compile():
    def ours(x, y):
        hidden = wave(x, y, alpha=2)
        scale_by(hidden, y)
        result = peak(hidden)
        return result.value * result.position

    def theirs(x, y):
        value, position = (2 * x.sin() * y * y).max(1)
        return value * position

    assert_same_with_gradients(compiled(ours), theirs, leaf(3, 4), leaf(4))


def test_a_compiled_write_reaches_the_callers_tensor():
    x = torch.ones(2, 4)
    compiled(lambda x: scale_by(x[0], 3))(x)
    assert x.sum(1).tolist() == [12, 4]


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


def test_numbers_sequences_and_attributes_compile():
    @pn.op(infer=broadcast, grad={"x": lambda g, mode, gain: g * mode.value * gain})
    def signed(x: In, mode: Mode = Mode.UP, *, gain=1, kind: DType = "int8") -> Array:
        return x * mode.value * gain

    op, add_up = export(signed), export("sum")

    def ours(x, y):
        x = op(op(x), Mode.DOWN, gain=2.0, kind=pn.float16)
        return add_up(total(*negate_all([x, y]), 0.5, gain=1), axis=[0], dtype=torch.float64)

    def theirs(x, y):
        return (2 * x - y + 1.5).sum(0, dtype=torch.float64)

    assert_same_with_gradients(compiled(ours), theirs, leaf(2, 3), leaf(3))


def test_autocast_compiles():
    with torch.autocast("cpu", torch.bfloat16):
        ours = compiled(lambda x, w: project(x, w))
        assert_same_with_gradients(ours, torch.matmul, leaf(2, 3), leaf(3, 4))


def test_one_graph_serves_every_size():
    ours = compiled(lambda x, w: peak(wave(project(x, w), 2.0)).value, dynamic=True)
    for rows, inner, columns in [(2, 3, 4), (5, 7, 6)]:
        x, w = leaf(rows, inner), leaf(inner, columns)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_with_gradients(ours, lambda x, w: (2 * (x @ w).sin()).amax(1), x, w)


def test_an_int_that_infer_does_not_read_may_vary_in_one_graph():
    @pn.op(infer=lambda x, count: x.with_shape([count]))
    def head(x: In, count: int, step: int) -> Array:
        return x[:count] + step

    op, counter = export(head), CompileCounterWithBackend("aot_eager")
    ours = compiled(lambda x, count, step: op(x, count, step).shape[0] * x, counter, dynamic=True)
    for count, step in [(2, 5), (2, 6), (3, 6)]:
        assert ours(torch.ones(9), count, step)[0] == count
    assert counter.frame_count == 2


def test_a_symbolic_number_in_an_attribute_of_no_one_type():
    reshape = export("reshape")
    scaled = export(pn.op(lambda x, *, by=1: x * by, name="scaled", infer=broadcast))
    ours = compiled(lambda x, by: scaled(reshape(x, (len(x), -1)), by=by), dynamic=True)
    for size, by in [(2, 1.5), (5, 2.5)]:
        close(ours(torch.ones(size, 3, 4), by), torch.full((size, 12), by))


def test_symbolic_trace():
    x = torch.ones(2)
    close(torch.fx.symbolic_trace(lambda x: wave(x, x))(x), x.sin())


INFERS = {
    "a comparison": lambda x: x.with_shape([min(x.shape[0], 4)]),
    "a hash": lambda x: x.with_shape([{3: 3}.get(x.shape[0], 4)]),
    "a test of the type": lambda x: x.with_shape(
        [min(n, 4) if type(n) is int else 4 for n in x.shape]
    ),
}


@pytest.mark.parametrize("case", INFERS)
def test_an_infer_that_branches_on_a_size_stays_right(case):
    op = export(pn.op(lambda x: x[:4], name="first_four", infer=INFERS[case], replace=True))
    ours = compiled(lambda x: torch.zeros(op(x).shape), dynamic=True)
    assert [len(ours(torch.ones(size))) for size in (3, 6)] == [3, 4]


def test_a_size_that_depends_on_values():
    unique = export("unique_values")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(lambda x: wave(unique(x), 2))
        for values in ([1.0, 1.0, 2.0], [1.0, 2.0, 3.0]):
            close(ours(torch.tensor(values)), 2 * torch.tensor(values).unique().sin())


def test_what_cannot_be_traced_says_why():
    bare = export(pn.op(lambda x: np.ravel(x), name="without_infer"))
    rankless = pn.op(lambda x: x, name="rankless", infer=lambda x: x.with_shape(None))
    assert bare(torch.ones(2, 2)).shape == (4,)
    with FakeTensorMode(shape_env=ShapeEnv()):
        with pytest.raises(ValueError, match="without_infer: it has no infer"):
            bare(torch.ones(2))
        with pytest.raises(ValueError, match="the rank of one, unknown"):
            export(rankless)(torch.ones(2))
        with pytest.raises(ValueError, match="inner sizes must be equal, not 3 and 2"):
            project(torch.ones(2, 3), torch.ones(2, 3))


def test_two_equal_calls_of_a_random_op_are_not_merged():
    x = torch.ones(5, requires_grad=True)
    difference = compiled(lambda x: jitter(x) - jitter(x))(x)
    assert difference.all()
    close(torch.autograd.grad(difference.sum(), x)[0], difference)


def test_a_compiled_checkpoint_cannot_repeat_a_random_op():
    ours = compiled(lambda x: checkpoint(lambda x: jitter(x).sin(), x, use_reentrant=False))
    with pytest.raises(ValueError, match="a checkpoint is running this random op again"):
        ours(leaf(3)).sum().backward()


def test_torch_export_keeps_a_dynamic_batch():
    class Model(torch.nn.Module):
        def forward(self, x):
            return wave(x, x)

    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(Model(), (torch.ones(2, 3),), dynamic_shapes=batch)
    x = torch.randn(5, 3)
    close(program.module()(x), x.sin() * x)


def test_no_cuda_graph_captures_a_numpy_kernel():
    for op in (
        torch.ops.pynative.exported_ops__wave,
        torch.ops.pynative.exported_ops__wave_backward,
    ):
        assert torch.Tag.cudagraph_unsafe in op.default.tags


PRINTS_GRAPHS = """
import torch
from torch._dynamo.backends.common import aot_autograd
import pynative as pn

op = pn.torch.custom_op("exp")

def show(graph, inputs):
    print(graph.code)
    return graph

def backend(graph, inputs):
    return aot_autograd(fw_compiler=show)(show(graph, inputs), inputs)

torch.compile(lambda x: op(x), backend=backend, fullgraph=True)(torch.ones(2))
"""


def test_no_graph_is_that_of_an_earlier_process(tmp_path):
    """Torch keys its disk caches by the code of both graphs, and the op may have been edited."""
    printed = [run_python("-c", PRINTS_GRAPHS, cwd=tmp_path).stdout for _ in range(2)]
    first, second = (each.split("def forward")[1:] for each in printed)
    assert [ours == theirs for ours, theirs in zip(first, second, strict=True)] == [False, False]
