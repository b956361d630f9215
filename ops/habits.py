"""What people write in PyTorch, MindSpore and NumPy, beside our spelling of it.

Errors take their hints from this table, and docs/porting.md is made from it.
"""

from typing import NamedTuple


class Habit(NamedTuple):
    """Two spellings of one thing. ``x`` and ``y`` are float matrices, and ``i`` holds indices."""

    theirs: str
    ours: str
    note: str = ""

    @property
    def name(self) -> str:
        """The attribute or keyword that it is about: ``cat`` for ``torch.cat([x, y])``."""
        return self.theirs.partition("(")[0].partition("=")[0].rpartition(".")[2]

    def __str__(self) -> str:
        hint = f"For {self.theirs}, write {self.ours}." if self.ours else ""
        return f"{hint} {self.note}".strip()


_NO_GRAPH = "You differentiate functions, so a tensor stores no gradient."
_NO_LAYERS = "There are no layers or optimizers. A model is a function of Parameters."
_GENERATOR = "rng = pn.random.default_rng(0)"
_ONE_GENERATOR = f"Create {_GENERATOR} once."

ATTRIBUTES = {
    "Dtypes and devices": (
        Habit("x.float()", "x.astype(pn.float32)"),
        Habit("x.half()", "x.astype(pn.float16)"),
        Habit("x.double()", "x.astype(pn.float64)"),
        Habit("x.bfloat16()", "x.astype(pn.bfloat16)"),
        Habit("x.int()", "x.astype(pn.int32)"),
        Habit("x.long()", "x.astype(pn.int64)"),
        Habit("x.bool()", "x.astype(pn.bool)"),
        Habit("ms.bool_", "pn.bool"),
        Habit("x.to(torch.float16)", "x.astype(pn.float16)", "For a device, use x.to_device."),
        Habit("x.type(torch.float16)", "x.astype(pn.float16)"),
        Habit("x.type_as(y)", "x.astype(y.dtype)"),
        Habit("ops.cast(x, ms.float16)", "x.astype(pn.float16)"),
        Habit("x.is_floating_point()", 'pn.isdtype(x.dtype, "real floating")'),
        Habit("x.cpu()", 'x.to_device("cpu")'),
        Habit("x.cuda()", "", "A GPU needs a backend: see pn.register_backend."),
    ),
    "Making and reading tensors": (
        Habit("torch.tensor([1.0, 2.0])", "pn.Tensor([1.0, 2.0])"),
        Habit("np.array([1, 2])", "pn.Tensor([1, 2])"),
        Habit("torch.as_tensor([1, 2])", "pn.asarray([1, 2])"),
        Habit("torch.from_numpy(np.ones(2))", "pn.asarray(np.ones(2))"),
        Habit("x.new_zeros((2, 2))", "pn.zeros((2, 2), dtype=x.dtype)"),
        Habit("x.new_ones((2, 2))", "pn.ones((2, 2), dtype=x.dtype)"),
        Habit("torch.randn(2, 3)", "rng.normal(size=(2, 3))", _ONE_GENERATOR),
        Habit("torch.rand(2, 3)", "rng.uniform(size=(2, 3))", _ONE_GENERATOR),
        Habit("torch.randint(9, (3,))", "rng.integers(9, size=3)", _ONE_GENERATOR),
        Habit("np.random.normal(size=3)", "rng.normal(size=3)", _ONE_GENERATOR),
        Habit("np.random.uniform(size=3)", "rng.uniform(size=3)", _ONE_GENERATOR),
        Habit("torch.manual_seed(0)", _GENERATOR, "Each generator has its own seed."),
        Habit("np.random.seed(0)", _GENERATOR),
        Habit("ms.set_seed(0)", _GENERATOR),
        Habit("x.asnumpy()", "x.numpy()"),
        Habit("x.data", "pn.stop_gradient(x)", "To write into x, use x[...] = y."),
        Habit("x.clone()", "x.copy()"),
        Habit("x.contiguous()", "x.copy()", "No op needs a contiguous input."),
        Habit("x.numel()", "x.size", "For x.size(0), write x.shape[0]."),
        Habit("x.dim()", "x.ndim"),
        Habit("x.itemsize", "x.dtype.nbits // 8"),
        Habit("x.element_size()", "x.dtype.nbits // 8"),
        Habit("x.nbytes", "x.size * x.dtype.nbits // 8"),
    ),
    "Shapes and indices": (
        Habit("x.view(3, 2)", "x.reshape(3, 2)", "To reinterpret bits, use x.numpy().view(dtype)."),
        Habit("x.view_as(y)", "x.reshape(y.shape)"),
        Habit("x.reshape_as(y)", "x.reshape(y.shape)"),
        Habit("x.ravel()", "x.reshape(-1)"),
        Habit("x.flatten(1)", "x.reshape(x.shape[0], -1)", "x.flatten takes no axes here."),
        Habit("x.unsqueeze(0)", "pn.expand_dims(x, axis=0)"),
        Habit("x.permute(1, 0)", "pn.permute_dims(x, (1, 0))"),
        Habit("x.transpose(0, 1)", "pn.swapaxes(x, 0, 1)", "Here transpose permutes all axes."),
        Habit("x.t()", "x.T"),
        Habit("x.movedim(0, 1)", "pn.moveaxis(x, 0, 1)"),
        Habit("x.expand(4, 2, 3)", "pn.broadcast_to(x, (4, 2, 3))"),
        Habit("x.expand_as(y)", "pn.broadcast_to(x, y.shape)"),
        Habit("x.repeat(2, 1)", "pn.tile(x, (2, 1))", "NumPy's repeat is pn.repeat."),
        Habit("x.repeat_interleave(2, dim=0)", "pn.repeat(x, 2, axis=0)"),
        Habit("torch.cat([x, y], dim=1)", "pn.concat([x, y], axis=1)"),
        Habit("np.concatenate([x, y], axis=1)", "pn.concat([x, y], axis=1)"),
        Habit("torch.hstack([x, y])", "pn.concat([x, y], axis=1)"),
        Habit("torch.vstack([x, y])", "pn.concat([x, y], axis=0)"),
        Habit("x.chunk(3, dim=1)", "pn.split(x, 3, axis=1)"),
        Habit("x.split([1, 2], dim=1)", "pn.split(x, [1, 2], axis=1)", "An int counts the parts."),
        Habit("x.unbind(0)", "pn.unstack(x, axis=0)"),
        Habit("x.narrow(1, 1, 2)", "x[:, 1:3]"),
        Habit("x.gather(1, i)", "pn.take_along_axis(x, i, axis=1)"),
        Habit("x.index_select(1, i[0])", "pn.take(x, i[0], axis=1)"),
        Habit("x.masked_select(x > y)", "x[x > y]"),
    ),
    "Arithmetic": (
        Habit("x.sub(y)", "x - y"),
        Habit("x.mul(y)", "x * y"),
        Habit("x.div(y)", "x / y"),
        Habit("x.neg()", "-x"),
        Habit("np.power(x, 2)", "x**2"),
        Habit("x.eq(y)", "x == y"),
        Habit("x.ne(y)", "x != y"),
        Habit("x.lt(y)", "x < y"),
        Habit("x.le(y)", "x <= y"),
        Habit("x.gt(y)", "x > y"),
        Habit("x.ge(y)", "x >= y"),
        Habit("x.equal(y)", "bool(pn.all(x == y))", "pn.equal compares each element."),
        Habit("x.mm(y.T)", "x @ y.T"),
        Habit("x[None].bmm(y.T[None])", "x[None] @ y.T[None]"),
        Habit("x[0].dot(y[0])", "x[0] @ y[0]"),
        Habit("x.clamp(0, 1)", "x.clip(0, 1)"),
        Habit("x.amax(1)", "x.max(1)"),
        Habit("x.amin(1)", "x.min(1)"),
        Habit("ops.reduce_sum(x, 1)", "x.sum(1)"),
        Habit("ops.reduce_mean(x, 1)", "x.mean(1)"),
        Habit("x.cumsum(1)", "pn.cumulative_sum(x, axis=1)"),
        Habit("x.cumprod(1)", "pn.cumulative_prod(x, axis=1)"),
        Habit("x.norm(dim=1)", "pn.linalg.vector_norm(x, axis=1)", "See also matrix_norm."),
        Habit("x.diagonal()", "pn.linalg.diagonal(x)", "It uses the last two axes."),
        Habit("x[:, :2].inverse()", "pn.linalg.inv(x[:, :2])"),
        Habit("x.topk(2)", "pn.top_k(x, 2)"),
        Habit("x.unique()", "pn.unique_values(x)"),
    ),
    "Writes": (
        Habit("x.add_(y)", "x += y"),
        Habit("x.sub_(y)", "x -= y"),
        Habit("x.mul_(y)", "x *= y"),
        Habit("x.div_(y)", "x /= y"),
        Habit("x.clamp_(0, 1)", "x[...] = x.clip(0, 1)"),
        Habit("x.copy_(y)", "x[...] = y"),
        Habit("x.fill_(1)", "x[...] = 1"),
        Habit("x.zero_()", "x[...] = 0"),
        Habit("x.masked_fill_(x > y, 0)", "x[x > y] = 0"),
        Habit("x.set_data(y)", "x[...] = y"),
    ),
    "Gradients and models": (
        Habit("x.backward()", "pn.grad(fn)(x)", _NO_GRAPH),
        Habit("x.grad", "pn.grad(fn)(x)", _NO_GRAPH),
        Habit("x.requires_grad", "", f"{_NO_GRAPH} See pn.grad."),
        Habit("x.requires_grad_()", "", f"{_NO_GRAPH} See pn.grad."),
        Habit("x.detach()", "pn.stop_gradient(x)", "Outside pn.grad, you can use x itself."),
        Habit("torch.no_grad()", "", "Leave it out: nothing is differentiated outside pn.grad."),
        Habit("torch.amp.GradScaler()", "pn.LossScaler()"),
        Habit("torch.amp", "", "See pn.autocast and pn.LossScaler."),
        Habit("torch.nn", "", f"{_NO_LAYERS} For torch.nn.functional.gelu, write pn.gelu."),
        Habit("torch.optim", "", _NO_LAYERS),
        Habit("ms.ops", "", "Each op is a function of pynative itself, as in pn.add."),
        Habit("ms.load_checkpoint(path)", "pn.load(path)", "The file must be a safetensors file."),
    ),
}

KEYWORDS = (
    Habit("dim=1", "axis=1"),
    Habit("dim=(0, 1)", "axes=(0, 1)"),
    Habit("dims=(0, 1)", "axes=(0, 1)"),
    Habit("dims=1", "axis=1"),
    Habit("keepdim=True", "keepdims=True"),
    Habit("keep_dims=True", "keepdims=True"),
    Habit("unbiased=True", "correction=1", "The default is 0, as in NumPy."),
    Habit("ddof=1", "correction=1"),
    Habit("diagonal=1", "k=1"),
    Habit("size=(2, 3)", "shape=(2, 3)"),
    Habit("steps=5", "num=5"),
    Habit("p=2", "ord=2"),
    Habit("input=x", "x=x"),
    Habit("decimals=2", "", "Scale first, as in pn.round(x * 100) / 100."),
    Habit("out=y", "", "Write the result with y[...] = result."),
    Habit("inplace=True", "", "Write the result with x[...] = result."),
    Habit("requires_grad=True", "", f"{_NO_GRAPH} See pn.grad."),
)

CAVEATS = {
    "max": "It gives values alone: see pn.argmax, and for two tensors pn.maximum.",
    "min": "It gives values alone: see pn.argmin, and for two tensors pn.minimum.",
    "sort": "It gives values alone: see pn.argsort.",
    "split": "An int counts the parts, where PyTorch's is their size.",
    "var": "It divides by n. For PyTorch's default, pass correction=1.",
    "std": "It divides by n. For PyTorch's default, pass correction=1.",
}
"""What else differs, for a built-in op whose call would run once its arguments were respelled."""

BY_NAME = {habit.name: habit for habits in ATTRIBUTES.values() for habit in habits}
