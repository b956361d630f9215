"""Time per call of every built-in op on tiny inputs, beside PyTorch's nearest call on one thread.

Run as `python benchmarks/every_op.py [OP ...]`, with the `bench` extra installed. Each op is timed
on its first sample in tests/support/samples/. An OP may be a pattern, such as "linalg.*".
"""

import argparse
import fnmatch
import operator
import sys
from pathlib import Path
from statistics import geometric_mean
from timeit import Timer

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import ops
import pynative as pn
from pynative.replay.function import function_by_name

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from samples import SAMPLES, split_sample

NOT_IN_PYTORCH = ["from_format", "label_residuals", "quantize", "to_format", "update_running_stats"]
# PyTorch's counterparts take what its forward call saved.
NOT_IN_PYTORCH += ["attention_backward", "max_pool2d_backward", "norm_backward"]

# In the statements below, a, b and c are the sample's arguments.
OPERATORS = {
    "getitem": "a[b]",
    "setitem": "a[b] = c",
    "assign_add": "a += b",
    "assign_subtract": "a -= b",
    "assign_multiply": "a *= b",
    "assign_divide": "a /= b",
    "assign_floor_divide": "a //= b",
    "assign_remainder": "a %= b",
    "assign_pow": "a **= b",
    "assign_matmul": "a @= b",
    "assign_bitwise_and": "a &= b",
    "assign_bitwise_or": "a |= b",
    "assign_bitwise_xor": "a ^= b",
    "assign_bitwise_left_shift": "a <<= b",
    "assign_bitwise_right_shift": "a >>= b",
}
# PyTorch's function of the same name takes the same arguments, except for these ops.
IN_PYTORCH = OPERATORS | {
    "adaptive_avg_pool2d_backward": (
        "torch.ops.aten._adaptive_avg_pool2d_backward(a, a.new_empty(2, 3, 5))"
    ),
    "add_at": "torch.select_scatter(torch.zeros(c), a, 0, b)",
    "argsort": "torch.argsort(a, stable=True)",
    "assign": "a.copy_(b)",
    "assign_matmul": "a.copy_(a @ b)",  # PyTorch's @= makes a new tensor.
    "astype": "a.to(torch.complex64)",
    "avg_pool2d_backward": (
        "torch.ops.aten.avg_pool2d_backward(a, a.new_empty(2, 5, 4), c, d, e, False, True, None)"
    ),
    "bitwise_invert": "torch.bitwise_not(a)",
    "broadcast_arrays": "torch.broadcast_tensors(a, b)",
    "cumulative_prod": "torch.cumprod(a, 0)",
    "cumulative_sum": "torch.cumsum(a, 0)",
    "equal": "torch.eq(a, b)",
    "conv2d_weight_backward": (
        "torch.nn.grad.conv2d_weight(b, (4, 1, 2, 2), a, (2, 1), (1, 0), (1, 2), d)"
    ),
    "expand_dims": "torch.unsqueeze(a, b)",
    "flip": "torch.flip(a, (0, 1))",
    "fold_windows": "F.fold(a.view(8, 3), c, 2, (1, 2), (1, 0), (2, 1))",
    "gelu_backward": "torch.ops.aten.gelu_backward.default(a, b)",
    "huber_loss": "F.huber_loss(a, b.expand_as(a))",  # PyTorch warns if it has to broadcast.
    "imag": "torch.zeros_like(a)",  # PyTorch's imag refuses a real tensor.
    "l1_loss": "F.l1_loss(a, b.expand_as(a))",
    "layer_norm": "F.layer_norm(a, (3,))",
    "linalg.cross": "torch.linalg.cross(a, b[None])",
    "linalg.outer": "torch.outer(a, b)",
    "linalg.trace": "torch.trace(a)",
    "log_softmax": "torch.log_softmax(a, -1)",
    "log_softmax_backward": "torch._log_softmax_backward_data(a, b, c, torch.float32)",
    "logsumexp": "torch.logsumexp(a, (0, 1))",
    "matrix_transpose": "a.mT",
    "meshgrid": "torch.meshgrid(a, b, indexing='xy')",
    "nonzero": "torch.nonzero(a, as_tuple=True)",
    "permute_dims": "torch.permute(a, b)",
    "relu": "torch.relu(a)",
    "relu_backward": "torch.ops.aten.threshold_backward.default(a, b, 0)",
    "repeat": "torch.repeat_interleave(a, b)",
    "rms_norm": "F.rms_norm(a, (3,))",
    "sigmoid": "torch.sigmoid(a)",
    "sigmoid_backward": "torch.ops.aten.sigmoid_backward.default(a, b)",
    "silu_backward": "torch.ops.aten.silu_backward.default(a, b)",
    "softmax": "torch.softmax(a, -1)",
    "softmax_backward": "torch._softmax_backward_data(a, b, c, torch.float32)",
    "sort": "torch.sort(a, stable=True).values",
    "split": "torch.chunk(a, b)",
    "std": "torch.std(a, correction=0)",
    "stop_gradient": "a.detach()",
    "take_along_axis": "torch.take_along_dim(a, b, -1)",
    "tanh": "torch.tanh(a)",
    "top_k": "torch.topk(a, b)",
    "unfold_windows": "F.unfold(a, 2, (1, 2), (1, 0), (2, 1))",
    "unique_all": "torch.unique(a, return_inverse=True, return_counts=True)",
    "unique_counts": "torch.unique(a, return_counts=True)",
    "unique_inverse": "torch.unique(a, return_inverse=True)",
    "unique_values": "torch.unique(a)",
    "unstack": "torch.unbind(a)",
    "var": "torch.var(a, correction=0)",
    "vecdot": "torch.linalg.vecdot(a, b)",
}
# The part of a result that both libraries define alike, if that is not the whole result.
COMPARED = {
    "empty": lambda x: x.shape,
    "empty_like": lambda x: x.shape,
    "fold_windows": lambda x: [x.ravel()],
    "unfold_windows": lambda x: [x.ravel()],
    "linalg.eig": lambda values, vectors: [values, abs(vectors)],
    "linalg.eigh": lambda values, vectors: [values, abs(vectors)],
    "linalg.svd": lambda u, s, vh: [abs(u), s, abs(vh)],
    "top_k": lambda values, indices: [values],
    "unique_all": lambda values, *others: [values, *others[-2:]],
}


def find(name: str, *modules):
    """The function in the first module that has it, or None."""
    for module in modules:
        try:
            return operator.attrgetter(name)(module)
        except AttributeError:
            pass
    return None


def with_tensors(value, library):
    if isinstance(value, np.ndarray):
        return library.asarray(value.copy())
    return [with_tensors(each, library) for each in value] if isinstance(value, list) else value


def call_of(name: str, library) -> tuple[str, dict[str, object]]:
    """The statement that calls an op in a library, and the names that the statement uses."""
    args, kwargs = split_sample(SAMPLES[name][0])
    space = dict(zip("abcde", (with_tensors(each, library) for each in args), strict=False))
    arguments = ", ".join([*space, *(f"{key}={value!r}" for key, value in kwargs.items())])
    space |= {"torch": torch, "F": torch.nn.functional, "pn": pn}
    if statement := (OPERATORS if library is pn else IN_PYTORCH).get(name):
        return statement, space
    for prefix in ["pn"] if library is pn else ["F", "torch"]:
        if find(name, space[prefix]):
            return f"{prefix}.{name}({arguments})", space
    if library is torch:
        sys.exit(f"Add {name} to IN_PYTORCH or to NOT_IN_PYTORCH.")
    return f"function({arguments})", space | {"function": function_by_name(ops.get_op_def(name))}


def result_of(name: str, library) -> list:
    statement, space = call_of(name, library)
    if name.startswith(("assign", "setitem")):
        exec(statement, space)
        result = space["a"]
    else:
        result = eval(statement, space)
    outputs = result if isinstance(result, tuple | list) else [result]
    arrays = [np.array(each if isinstance(each, bool) else each.tolist()) for each in outputs]
    return COMPARED[name](*arrays) if name in COMPARED else arrays


def timer_of(name: str, library) -> Timer:
    statement, space = call_of(name, library)
    # An augmented assignment makes `a` a local variable, so the setup must bind it.
    return Timer(statement, "a = first", globals=space | {"first": space.get("a")})


def time_op(name: str, rounds: int) -> dict[str, float]:
    for ours, theirs in zip(result_of(name, pn), result_of(name, torch), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=name)
    timers = {"PyTorch": timer_of(name, torch), "pynative": timer_of(name, pn)}
    return interleaved(timers, rounds=rounds, round_seconds=0.0005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="OP", help="the ops to time (default: all)")
    parser.add_argument("--worst", type=int, default=30, help="how many ops to print")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    names = [name for name in ops.list_ops() if name not in NOT_IN_PYTORCH]
    if missing := [name for name in names if name not in SAMPLES]:
        sys.exit(f"These ops have no sample: {', '.join(missing)}.")
    if unknown := [each for each in options.patterns if not fnmatch.filter(names, each)]:
        parser.error(f"no timed op matches {', '.join(unknown)}")
    if options.patterns:
        names = [name for each in options.patterns for name in fnmatch.filter(names, each)]

    torch.set_num_threads(1)
    with threadpool_limits(1), torch.inference_mode():
        times = {name: time_op(name, options.rounds) for name in names}
    ratios = {name: row["pynative"] / row["PyTorch"] for name, row in times.items()}
    worst = sorted(ratios, key=ratios.get, reverse=True)[: options.worst]

    header = ["Op", "PyTorch, µs", "pynative, µs", "pynative / PyTorch"]
    rows = [
        [
            f"`{name}`",
            *(f"{time * 1e6:.2f}" for time in times[name].values()),
            f"{ratios[name]:.2f}",
        ]
        for name in worst
    ]
    replay = "The compiled replay" if pn.accelerated else "The Python replay"
    print(
        f"{replay}. {machine('numpy', 'torch')}",
        table(header, rows),
        f"Not timed, because PyTorch has no such op: {', '.join(NOT_IN_PYTORCH)}.",
        f"Over {len(ratios)} ops, the geometric mean is {geometric_mean(ratios.values()):.2f}, "
        f"and the worst ratio is {max(ratios.values()):.1f}.",
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
