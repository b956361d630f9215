"""Code that torch would compile runs eagerly in a wrapped call, where each of its ops is seen."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from functorch.experimental import control_flow
from subprocesses import run_python

import pynative as pn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From the compiler's import.

X = torch.tensor([1.0, 2.0])


def test_a_function_that_is_already_compiled_runs_eagerly_and_then_compiled_again():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append("compiled") or graph(*args)

    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    compiled(X)
    pn.torch.wrap(None, compiled)(X)
    assert runs == ["compiled"]
    compiled(X)
    assert runs == ["compiled", "compiled"]


LATE_IMPORT = """
import sys, torch, pynative as pn
from torch import compile

assert "torch._dynamo" not in sys.modules
x = torch.ones(1)

def cond():
    return torch.cond(x.sum() > 0, lambda x: x * 3, lambda x: -x, (x,)).item()

def program():
    by_name = compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(x)
    whole = torch.compile(lambda x: x - 1, backend=lambda *_: 1 / 0, fullgraph=True)(x)
    return by_name.item(), whole.item(), cond()

print(*pn.torch.wrap(None, program)(), cond())
"""


def test_a_compiler_that_is_imported_inside_the_call_compiles_only_after_it(tmp_path):
    result = run_python("-c", LATE_IMPORT, cwd=tmp_path)
    assert result.stdout == "2.0 0.0 3.0 3.0\n", result.stderr


@pytest.mark.parametrize(("limit", "expected"), [(0, [1.0, 2.0]), (5, [-1.0, -1.0])])
def test_a_weight_in_a_branch_of_cond_gets_its_gradient(limit, expected):
    w = torch.ones(2, requires_grad=True)

    def branch(x):
        return torch.cond(x.sum() > limit, lambda x: x * w, lambda x: x - w, (x,))

    pn.torch.wrap(None, branch)(X).sum().backward()
    assert w.grad.tolist() == expected


def test_a_weight_in_the_body_of_while_loop_gets_its_gradient():
    w = torch.full((2,), 2.0, requires_grad=True)

    def cube(x):
        start = torch.tensor(0), x
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * w), start)[1]

    pn.torch.wrap(None, cube)(X).sum().backward()
    assert w.grad.tolist() == [12.0, 24.0]  # The derivative of x * w**3.


def test_an_overflow_in_a_branch_is_found():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x * 60_000, lambda x: -x, (x,))

    assert pn.audit(pn.torch.wrap(None, branch), X.half()).culprit.kind == "overflow"


def test_under_vmap_a_branch_is_an_error_but_not_in_another_thread():
    branches = torch.vmap(lambda x: torch.cond(x > 1, lambda x: x * 10, lambda x: -x, (x,)))
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        pn.torch.wrap(None, branches)(X)
    with ThreadPoolExecutor() as pool:
        result = pn.torch.wrap(None, lambda: pool.submit(branches, X).result())()
    assert result.tolist() == [-1.0, 20.0]


@pytest.mark.parametrize(("start", "expected"), [(0, [8.0, 16.0]), (3, [1.0, 2.0])])
def test_while_loop_carries_nested_tensors(start, expected):
    def body(state):
        return ({"i": state["i"] + 1, "x": state["x"] * 2},)

    def loop():
        first = {"i": torch.tensor(start), "x": X}
        return torch.while_loop(lambda state: state["i"] < 3, body, (first,))

    (last,) = pn.torch.wrap(None, loop)()
    assert last["x"].tolist() == expected


def test_another_op_refuses_a_weight_that_it_would_give_no_gradient():
    w = torch.full((2,), 2.0, requires_grad=True)
    scaled = pn.torch.wrap(None, lambda: control_flow.map(lambda x: x * w, X[None]))
    with pytest.raises(pn.DispatchError, match="closes over cannot get a gradient"):
        scaled()
    with torch.no_grad():
        assert scaled().tolist() == [[2.0, 4.0]]
    w = w.detach()
    assert scaled().tolist() == [[2.0, 4.0]]
