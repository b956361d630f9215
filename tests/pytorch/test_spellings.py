"""Each spelling that a hint gives has the result of the code that it replaces."""

import types

import numpy as np
import pytest
import torch

import pynative as pn
from ops.migration_hints import BY_NAME, PRIMITIVES

DATA = {
    "x": np.array([[1, 5, 2], [-0.5, 3, 9]], np.float32),
    "y": np.array([[4, 5, 1], [2, -3, 8]], np.float32),
    "i": np.array([[2, 0], [1, 1]]),
}
# These have no value in torch to compare with.
NOT_COMPARED = (
    *("randn", "rand", "randint", "normal", "uniform", "manual_seed", "seed", "GradScaler"),
    *("randperm", "multinomial", "choice", "permutation", "standard_normal", "random"),
    *("backward", "grad", "set_seed", "bool_", "load_checkpoint", "asnumpy", "set_data"),
)
MINDSPORE = {
    "ms": torch,
    "ops": types.SimpleNamespace(
        cast=torch.Tensor.to, reduce_sum=torch.sum, reduce_mean=torch.mean
    ),
}


def outcome(code, convert, **names):
    """An expression's value, or x after a statement."""
    names |= {name: convert(values.copy()) for name, values in DATA.items()}
    try:
        expression = compile(code, "hint", "eval")
    except SyntaxError:
        exec(code, names)
        return names["x"]
    return eval(expression, names)


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if not hasattr(value, "dtype"):
        return value
    dtype, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
    return dtype, shape, np.round(np.array(value.tolist(), float), 4).tolist()


@pytest.mark.parametrize(
    "name", [name for name, hint in BY_NAME.items() if hint.ours and hint not in PRIMITIVES]
)
def test_our_spelling_gives_what_theirs_does(name, tmp_path):
    hint, path = BY_NAME[name], tmp_path / "weights.safetensors"
    pn.save(DATA, path)
    names = {"fn": pn.sum, "path": path, "rng": pn.random.default_rng(0)}
    ours = outcome(hint.ours, pn.asarray, pn=pn, np=np, **names)
    if name not in NOT_COMPARED:
        convert = np.asarray if hint.theirs.startswith("np.") else torch.from_numpy
        theirs = outcome(hint.theirs, convert, torch=torch, np=np, **MINDSPORE)
        assert plain(ours) == plain(theirs)


@pytest.mark.parametrize(("part", "expected"), [(torch.imag, [-2]), (lambda x: x, [1 - 2j])])
def test_from_dlpack_applies_a_lazy_negation_or_conjugation(part, expected):
    lazy = part(torch.tensor([1 + 2j]).conj())
    x = pn.from_dlpack(lazy)
    assert x.tolist() == expected
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 0
    pn.from_dlpack(lazy, copy=True)[0] = 0
    with pytest.raises(BufferError, match="copy is False"):
        pn.from_dlpack(lazy, copy=False)


def test_from_dlpack_reads_lazy_zeros():
    x = torch.ones(3, requires_grad=True)
    (zeros,) = torch.autograd.grad(torch.sgn(x).sum(), x)
    assert zeros.data_ptr() == 0
    assert pn.from_dlpack(zeros).tolist() == [0, 0, 0]


@pytest.mark.parametrize("equation", ["...,...->", "...i,...i->i", "...i,...i->...i"])
def test_the_torch_rules_refuse_the_sums_over_an_ellipsis_that_torch_refuses(equation):
    def is_refused(einsum, *operands):
        try:
            einsum(equation, *operands)
        except (RuntimeError, TypeError):
            return True
        return False

    operands = torch.ones(2, 2, dtype=torch.float16), torch.ones(2, 2)
    with pn.promotion("torch"):
        ours = is_refused(pn.einsum, *map(pn.from_dlpack, operands))
    assert ours == is_refused(torch.einsum, *operands)
