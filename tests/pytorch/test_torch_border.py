"""A tensor that is passed to the other library gets an error that names the way across."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional

import pynative as pn

X, INDEX = pn.ones((2, 2)), pn.asarray([0, 1])
TO_TORCH = {
    "a function": lambda t: torch.relu(X),
    "a list": lambda t: torch.cat([t, X]),
    "a keyword": lambda t: torch.add(t, other=X),
    "functional": lambda t: functional.mse_loss(t, X),
    "torch.ops": lambda t: torch.ops.aten.relu(X),
    "a method": lambda t: t.matmul(X),
    "a method that writes": lambda t: t.add_(X),
    "an index": lambda t: t[INDEX],
    "an assignment": lambda t: operator.setitem(t, 0, X[0]),
    "Linear": lambda t: nn.Linear(2, 2)(X),
    "Flatten": lambda t: nn.Flatten()(X),
}
READS_ATTRIBUTES = {
    "Parameter": nn.Parameter,
    "BatchNorm1d": nn.BatchNorm1d(2),
    "LSTM": nn.LSTM(2, 2),
    "Unflatten": nn.Unflatten(0, (1, 2)),
    "TransformerEncoder": nn.TransformerEncoder(
        nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 1
    ),
}
FROM_TORCH = {
    "a function": pn.exp,
    "a list": lambda t: pn.stack([t, t]),
    "the left of an operator": lambda t: t @ X,
    "the right of an operator": lambda t: X + t,
    "a comparison": lambda t: t < X,
    "a write": lambda t: pn.assign(t, X),
    "Tensor": pn.Tensor,
    "grad": pn.grad(pn.sum),
}
WAYS = r"torch\.from_dlpack\(x\).*pn\.torch\.custom_op\(op\)"


@pytest.mark.parametrize("case", TO_TORCH)
def test_torch_is_given_our_tensor(case):
    with pytest.raises(TypeError, match=WAYS):
        TO_TORCH[case](torch.ones(2, 2))


@pytest.mark.parametrize("case", READS_ATTRIBUTES)
def test_torch_reads_an_attribute_of_our_tensor(case):
    with pytest.raises(AttributeError, match=WAYS):
        READS_ATTRIBUTES[case](X)


def test_an_in_place_operator_does_not_rebind_the_name():
    t = torch.ones(2, 2)
    with pytest.raises(ValueError, match=WAYS):
        t += X
    with pytest.raises(ValueError, match=WAYS):
        t **= X


@pytest.mark.parametrize("case", FROM_TORCH)
def test_our_op_is_given_a_tensor_that_numpy_cannot_read(case):
    w = nn.Parameter(torch.ones(2, 2))
    for tensor, cause, steps in [
        (w, "Parameter requires grad", r"detach\(\)"),
        (w * 2, "Tensor requires grad", r"detach\(\)"),
        (w.bfloat16(), "Tensor requires grad", r"detach\(\)\.float\(\)"),
        (w.detach().bfloat16(), "Tensor is torch.bfloat16", r"float\(\)"),
    ]:
        with pytest.raises(TypeError, match=rf"{cause}.*\n.*custom_op.*from_dlpack\(t\.{steps}\)"):
            FROM_TORCH[case](tensor)


def test_from_dlpack_of_a_parameter():
    with pytest.raises(BufferError, match=r"custom_op.*t\.detach\(\)"):
        pn.from_dlpack(nn.Parameter(torch.ones(2)))


def test_what_crosses_without_loss_still_does():
    t = torch.ones(2, 2)
    for convert in (torch.from_dlpack, torch.as_tensor, torch.asarray, torch.tensor):
        assert torch.equal(convert(X), t)
    for result in (t + X, X + t, t @ X, 2 * pn.from_dlpack(nn.Parameter(t).detach())):
        assert isinstance(result, pn.Tensor)
        assert result.tolist() == [[2, 2], [2, 2]]
    with pytest.raises(AttributeError, match="write x.ndim"):
        X.dim()
