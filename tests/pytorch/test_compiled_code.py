"""Code that torch would compile runs eagerly in a wrapped call, where each of its ops is seen."""

import pytest
import torch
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


def test_a_compiler_that_is_imported_inside_the_call_compiles_nothing(tmp_path):
    code = """
import sys, torch, pynative as pn

def program():
    assert "torch._dynamo" not in sys.modules
    return torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))

print(pn.torch.wrap(None, program)().item())
"""
    result = run_python("-c", code, cwd=tmp_path)
    assert result.stdout == "2.0\n", result.stderr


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


def test_a_branch_under_vmap_is_an_error():
    def branch(x):
        return torch.cond(x > 1, lambda x: x * 10, lambda x: -x, (x,))

    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        pn.torch.wrap(None, torch.vmap(branch))(X)
