"""The migration hints: code for PyTorch, MindSpore or NumPy, and its equivalent in pynative.

Errors take their hints from this table, and docs/porting.md is made from it.
"""

from typing import NamedTuple


class Hint(NamedTuple):
    """Two spellings of one thing. ``x`` and ``y`` are float matrices, and ``i`` holds indices."""

    theirs: str
    ours: str
    note: str = ""

    @property
    def name(self) -> str:
        """The attribute or keyword that the hint is for: ``cat`` for ``torch.cat([x, y])``."""
        return self.theirs.partition("(")[0].partition("=")[0].rpartition(".")[2]

    def __str__(self) -> str:
        hint = f"For {self.theirs}, write {self.ours}." if self.ours else ""
        return f"{hint} {self.note}".strip()


_NO_GRAPH = "You differentiate functions, so a tensor stores no gradient."
_NO_LAYERS = "There are no layers or optimizers. A model is a function of Parameters."
_GENERATOR = "rng = pn.random.default_rng(0)"
_ONE_GENERATOR = f"Create {_GENERATOR} once."
_ONE_RESULT = "pynative returns only the first of MindSpore's results."
_LAST_AXIS = f"It normalizes only the last axis. {_ONE_RESULT}"
_STRIDE = "The default stride is the window's size, where MindSpore's is 1."

PRIMITIVES = (
    Hint("ops.GeLU()(x)", 'pn.gelu(x, approximate="tanh")'),
    Hint("nn.LeakyReLU()(x)", "pn.leaky_relu(x, 0.2)", "The default slope is 0.01."),
    Hint("ops.Argmax()(x)", "pn.argmax(x, axis=-1)", "The default is to search all axes."),
    Hint("ops.Argmin()(x)", "pn.argmin(x, axis=-1)", "The default is to search all axes."),
    Hint("ops.Sort()(x)", "(pn.sort(x), pn.argsort(x))"),
    Hint("ops.Unique()(w)", "pn.unique_inverse(w)", "It sorts the values, and MindSpore does not."),
    Hint("ops.NonZero()(x)", "pn.stack(pn.nonzero(x), axis=1)"),
    Hint("ops.Std()(x)", "pn.std(x, correction=1)"),
    Hint("ops.Var()(x)", "pn.var(x, correction=1)"),
    Hint("ops.Split(1, 3)(x)", "pn.split(x, 3, axis=1)"),
    Hint("ops.Squeeze()(image)", "image.squeeze()"),
    Hint("ops.GatherD()(x, 1, i)", "pn.take_along_axis(x, i, axis=1)"),
    Hint("ops.OneHot()(i, 3, on, off)", "pn.where(pn.one_hot(i, 3) == 1, on, off)"),
    Hint("ops.Meshgrid()((w, b))", "pn.meshgrid(w, b)"),
    Hint("ops.PadV3()(x, (1, 2), on)", "pn.pad(x, (1, 2), value=on)"),
    Hint("ops.Einsum('ij,kj')((x, y))", "pn.einsum('ij,kj', x, y)"),
    Hint(
        "ops.Cross()(x, y)",
        "pn.linalg.cross(x, y, axis=1)",
        "The default is the last axis, where MindSpore's is the first axis of size 3.",
    ),
    Hint("ops.Eig(compute_v=True)(x @ y.T)", "pn.linalg.eig(x @ y.T)"),
    Hint(
        "ops.Svd()(x)",
        "pn.linalg.svd(x, full_matrices=False)",
        "It returns (u, s, v.mT), where MindSpore returns (s, u, v).",
    ),
    Hint(
        "ops.NextAfter()(x, y)",
        "pn.nextafter(x, y)",
        "MindSpore's CPU kernel returns a float32 input unchanged.",
    ),
    Hint("ops.LayerNorm(-1, -1)(x, w, b)[0]", "pn.layer_norm(x, w, b, eps=1e-7)", _LAST_AXIS),
    Hint("ops.RmsNorm()(x, w)[0]", "pn.rms_norm(x, w, eps=1e-6)", _LAST_AXIS),
    Hint("ops.GroupNorm()(x, 1)[0]", "pn.group_norm(x, 1)", _ONE_RESULT),
    Hint(
        "ops.BatchNorm()(x, w, b, mean, var)[0]", "pn.batch_norm(x, mean, var, w, b)", _ONE_RESULT
    ),
    Hint("ops.L2Normalize()(x)", "pn.normalize(x, axis=0, eps=0.01)"),
    Hint("ops.NLLLoss()(x, i[0], w)[0]", "pn.nll_loss(x, i[0], w)", _ONE_RESULT),
    Hint("ops.CrossEntropyLoss()(x, i[0])[0]", "pn.cross_entropy(x, i[0])", _ONE_RESULT),
    Hint("ops.MaxPool(2)(image)", "pn.max_pool2d(image, 2, stride=1)", _STRIDE),
    Hint("ops.AvgPool(2)(image)", "pn.avg_pool2d(image, 2, stride=1)", _STRIDE),
    Hint(
        "ops.Conv2DTranspose(1, 2)(image, kernel, (1, 1, 3, 4))",
        "pn.conv_transpose2d(image, kernel)",
        "It takes output_padding in place of the result's shape.",
    ),
    # MindSpore 2.10 has no Python primitives with these names.
    Hint("Conv1D", "pn.conv1d(image[0], kernel[0])"),
    Hint("ClipByValue", "pn.clip(x, 0, 1)"),
    Hint("RepeatInterleave", "pn.repeat(x, 2, axis=0)"),
    Hint("TransData", 'pn.to_format(x, "FRACTAL_NZ")'),
)
"""MindSpore's primitives that are not aliases, because our op would give another result."""

_REDUCTIONS = (
    *("ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceAll", "ReduceAny"),
    *("SumExt", "CountNonZero", "LogSumExp"),
)
BY_POSITION = {
    **dict.fromkeys(_REDUCTIONS, ("axis", "keepdims")),
    **dict.fromkeys(("CumSum", "CumProd", "ArgSort", "Gather", "ReverseV2", "Roll"), ("axis",)),
    **dict.fromkeys(("Concat", "Stack", "Unstack"), ("axis",)),
    **dict.fromkeys(
        ("Zeros", "Ones", "Eye", "Arange", "Empty", "EmptyLike", "FullLike"), ("dtype",)
    ),
}
"""For an alias, our op's keywords that MindSpore takes by position, in MindSpore's order."""

ATTRIBUTES = {
    "Dtypes and devices": (
        Hint("x.float()", "x.astype(pn.float32)"),
        Hint("x.half()", "x.astype(pn.float16)"),
        Hint("x.double()", "x.astype(pn.float64)"),
        Hint("x.bfloat16()", "x.astype(pn.bfloat16)"),
        Hint("x.int()", "x.astype(pn.int32)"),
        Hint("x.long()", "x.astype(pn.int64)"),
        Hint("x.bool()", "x.astype(pn.bool)"),
        Hint("ms.bool_", "pn.bool"),
        Hint("x.to(torch.float16)", "x.astype(pn.float16)", "For a device, use x.to_device."),
        Hint("x.type(torch.float16)", "x.astype(pn.float16)"),
        Hint("x.type_as(y)", "x.astype(y.dtype)"),
        Hint("ops.cast(x, ms.float16)", "x.astype(pn.float16)"),
        Hint("x.is_floating_point()", 'pn.isdtype(x.dtype, "real floating")'),
        Hint("x.cpu()", 'x.to_device("cpu")'),
        Hint("x.cuda()", "", "A GPU needs a backend: see pn.register_backend."),
    ),
    "Making and reading tensors": (
        Hint("torch.tensor([1.0, 2.0])", "pn.Tensor([1.0, 2.0])"),
        Hint("np.array([1, 2])", "pn.Tensor([1, 2])"),
        Hint("torch.as_tensor([1, 2])", "pn.asarray([1, 2])"),
        Hint("torch.from_numpy(np.ones(2))", "pn.asarray(np.ones(2))"),
        Hint("x.new_zeros((2, 2))", "pn.zeros((2, 2), dtype=x.dtype)"),
        Hint("x.new_ones((2, 2))", "pn.ones((2, 2), dtype=x.dtype)"),
        Hint("torch.randn(2, 3)", "rng.normal(size=(2, 3))", _ONE_GENERATOR),
        Hint("torch.rand(2, 3)", "rng.uniform(size=(2, 3))", _ONE_GENERATOR),
        Hint("torch.randint(9, (3,))", "rng.integers(9, size=3)", _ONE_GENERATOR),
        Hint("torch.randperm(3)", "rng.permutation(3)", _ONE_GENERATOR),
        Hint(
            "torch.multinomial(x[0] / 8, 2)",
            "rng.choice(3, 2, replace=False, p=x[0] / 8)",
            _ONE_GENERATOR,
        ),
        Hint("np.random.choice(9, 3)", "rng.choice(9, 3)", _ONE_GENERATOR),
        Hint("np.random.permutation(3)", "rng.permutation(3)", _ONE_GENERATOR),
        Hint("np.random.standard_normal(3)", "rng.standard_normal(3)", _ONE_GENERATOR),
        Hint("np.random.random(3)", "rng.random(3)", _ONE_GENERATOR),
        Hint("np.random.normal(size=3)", "rng.normal(size=3)", _ONE_GENERATOR),
        Hint("np.random.uniform(size=3)", "rng.uniform(size=3)", _ONE_GENERATOR),
        Hint("torch.manual_seed(0)", _GENERATOR, "Each generator has its own seed."),
        Hint("np.random.seed(0)", _GENERATOR),
        Hint("ms.set_seed(0)", _GENERATOR),
        Hint("x.asnumpy()", "x.numpy()"),
        Hint("x.data", "pn.stop_gradient(x)", "To write into x, use x[...] = y."),
        Hint("x.clone()", "x.copy()"),
        Hint("x.contiguous()", "x.copy()", "No op needs a contiguous input."),
        Hint("x.numel()", "x.size", "For x.size(0), write x.shape[0]."),
        Hint("x.dim()", "x.ndim"),
        Hint("x.itemsize", "x.dtype.nbits // 8"),
        Hint("x.element_size()", "x.dtype.nbits // 8"),
        Hint("x.nbytes", "x.size * x.dtype.nbits // 8"),
    ),
    "Shapes and indices": (
        Hint("x.view(3, 2)", "x.reshape(3, 2)", "To reinterpret bits, use x.numpy().view(dtype)."),
        Hint("x.view_as(y)", "x.reshape(y.shape)"),
        Hint("x.reshape_as(y)", "x.reshape(y.shape)"),
        Hint("x.ravel()", "x.reshape(-1)"),
        Hint("x.flatten(1)", "x.reshape(x.shape[0], -1)", "x.flatten takes no axes here."),
        Hint("x.unsqueeze(0)", "pn.expand_dims(x, axis=0)"),
        Hint("x.permute(1, 0)", "pn.permute_dims(x, (1, 0))"),
        Hint("x.transpose(0, 1)", "pn.swapaxes(x, 0, 1)", "Here transpose permutes all axes."),
        Hint("x.t()", "x.T"),
        Hint("x.movedim(0, 1)", "pn.moveaxis(x, 0, 1)"),
        Hint("x.expand(4, 2, 3)", "pn.broadcast_to(x, (4, 2, 3))"),
        Hint("x.expand_as(y)", "pn.broadcast_to(x, y.shape)"),
        Hint("x.repeat(2, 1)", "pn.tile(x, (2, 1))", "NumPy's repeat is pn.repeat."),
        Hint("x.repeat_interleave(2, dim=0)", "pn.repeat(x, 2, axis=0)"),
        Hint("torch.cat([x, y], dim=1)", "pn.concat([x, y], axis=1)"),
        Hint("np.concatenate([x, y], axis=1)", "pn.concat([x, y], axis=1)"),
        Hint("torch.hstack([x, y])", "pn.concat([x, y], axis=1)"),
        Hint("torch.vstack([x, y])", "pn.concat([x, y], axis=0)"),
        Hint("x.chunk(3, dim=1)", "pn.split(x, 3, axis=1)"),
        Hint("x.split([1, 2], dim=1)", "pn.split(x, [1, 2], axis=1)", "An int counts the parts."),
        Hint("x.unbind(0)", "pn.unstack(x, axis=0)"),
        Hint("x.narrow(1, 1, 2)", "x[:, 1:3]"),
        Hint("x.gather(1, i)", "pn.take_along_axis(x, i, axis=1)"),
        Hint("x.index_select(1, i[0])", "pn.take(x, i[0], axis=1)"),
        Hint("x.masked_select(x > y)", "x[x > y]"),
    ),
    "Arithmetic": (
        Hint("x.sub(y)", "x - y"),
        Hint("x.mul(y)", "x * y"),
        Hint("x.div(y)", "x / y"),
        Hint("x.neg()", "-x"),
        Hint("np.power(x, 2)", "x**2"),
        Hint("x.eq(y)", "x == y"),
        Hint("x.ne(y)", "x != y"),
        Hint("x.lt(y)", "x < y"),
        Hint("x.le(y)", "x <= y"),
        Hint("x.gt(y)", "x > y"),
        Hint("x.ge(y)", "x >= y"),
        Hint("x.equal(y)", "bool(pn.all(x == y))", "pn.equal compares each element."),
        Hint("x.mm(y.T)", "x @ y.T"),
        Hint("x[None].bmm(y.T[None])", "x[None] @ y.T[None]"),
        Hint("x[0].dot(y[0])", "x[0] @ y[0]"),
        Hint("x.clamp(0, 1)", "x.clip(0, 1)"),
        Hint("x.amax(1)", "x.max(1)"),
        Hint("x.amin(1)", "x.min(1)"),
        Hint("ops.reduce_sum(x, 1)", "x.sum(1)"),
        Hint("ops.reduce_mean(x, 1)", "x.mean(1)"),
        Hint("x.cumsum(1)", "pn.cumulative_sum(x, axis=1)"),
        Hint("x.cumprod(1)", "pn.cumulative_prod(x, axis=1)"),
        Hint("x.norm(dim=1)", "pn.linalg.vector_norm(x, axis=1)", "See also matrix_norm."),
        Hint("x.diagonal()", "pn.linalg.diagonal(x)", "It uses the last two axes."),
        Hint("x[:, :2].inverse()", "pn.linalg.inv(x[:, :2])"),
        Hint("x.topk(2)", "pn.top_k(x, 2)"),
        Hint("x.unique()", "pn.unique_values(x)"),
    ),
    "Writes": (
        Hint("x.add_(y)", "x += y"),
        Hint("x.sub_(y)", "x -= y"),
        Hint("x.mul_(y)", "x *= y"),
        Hint("x.div_(y)", "x /= y"),
        Hint("x.clamp_(0, 1)", "x[...] = x.clip(0, 1)"),
        Hint("x.copy_(y)", "x[...] = y"),
        Hint("x.fill_(1)", "x[...] = 1"),
        Hint("x.zero_()", "x[...] = 0"),
        Hint("x.masked_fill_(x > y, 0)", "x[x > y] = 0"),
        Hint("x.set_data(y)", "x[...] = y"),
    ),
    "Gradients and models": (
        Hint("x.backward()", "pn.grad(fn)(x)", _NO_GRAPH),
        Hint("x.grad", "pn.grad(fn)(x)", _NO_GRAPH),
        Hint("x.requires_grad", "", f"{_NO_GRAPH} See pn.grad."),
        Hint("x.requires_grad_()", "", f"{_NO_GRAPH} See pn.grad."),
        Hint("x.detach()", "pn.stop_gradient(x)", "Outside pn.grad, you can use x itself."),
        Hint("torch.no_grad()", "", "Leave it out: nothing is differentiated outside pn.grad."),
        Hint("torch.amp.GradScaler()", "pn.LossScaler()"),
        Hint("torch.amp", "", "See pn.autocast and pn.LossScaler."),
        Hint("torch.nn", "", f"{_NO_LAYERS} For torch.nn.functional.gelu, write pn.gelu."),
        Hint("torch.optim", "", _NO_LAYERS),
        Hint("ms.ops", "", "Each op is a function of pynative itself, as in pn.add."),
        Hint("ms.load_checkpoint(path)", "pn.load(path)", "The file must be a safetensors file."),
    ),
    "MindSpore's primitives": PRIMITIVES,
}

KEYWORDS = (
    Hint("dim=1", "axis=1"),
    Hint("dim=(0, 1)", "axes=(0, 1)"),
    Hint("dims=(0, 1)", "axes=(0, 1)"),
    Hint("dims=1", "axis=1"),
    Hint("keepdim=True", "keepdims=True"),
    Hint("keep_dims=True", "keepdims=True"),
    Hint("unbiased=True", "correction=1", "The default is 0, as in NumPy."),
    Hint("ddof=1", "correction=1"),
    Hint("diagonal=1", "k=1"),
    Hint("size=(2, 3)", "shape=(2, 3)"),
    Hint("steps=5", "num=5"),
    Hint("p=2", "ord=2"),
    Hint("input=x", "x=x"),
    Hint("decimals=2", "", "Scale first, as in pn.round(x * 100) / 100."),
    Hint("out=y", "", "Write the result with y[...] = result."),
    Hint("inplace=True", "", "Write the result with x[...] = result."),
    Hint(
        "training=True",
        "",
        "Only the functions pn.batch_norm and pn.dropout take it. In pn.run_op and pn.explain, "
        "batch_norm trains if its running statistics are None.",
    ),
    Hint("requires_grad=True", "", f"{_NO_GRAPH} See pn.grad."),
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

BY_NAME = {hint.name: hint for group in ATTRIBUTES.values() for hint in group}
