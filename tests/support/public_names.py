"""The public surface as text. `python tests/support/public_names.py` writes data/public.txt."""

import enum
import inspect
from importlib.util import find_spec
from pathlib import Path

import ops
import pynative as pn
from pynative.debug.cast_summary import CastRow
from pynative.debug.compare import Difference
from pynative.debug.recording import Recording
from pynative.debug.why import Why
from pynative.precision.comparing.report import Divergence, RunComparison
from pynative.precision.findings import Finding, Gap
from pynative.precision.report import Report
from pynative.run_info import Cast, OpGradInfo

FILE = Path(__file__).parents[1] / "data" / "public.txt"
MODULES = {"pn": pn, "pn.linalg": pn.linalg, "pn.fft": pn.fft, "pn.random": pn.random}
MODULES |= {"ops": ops, "ops.ge": ops.ge}
if HAS_TORCH := find_spec("torch") is not None:
    MODULES["pn.torch"] = pn.torch

# Of these classes, only the members that the docs name are public.
DOCUMENTED = {
    pn.Number: "name label dump_text nbits type_id generic_type_id",
    pn.TensorSpec: "shape dtype format c0 groups device device_shape ndim size with_shape",
    pn.FrontendOpRunInfo: (
        "op_name op_def args kwargs inputs attrs casts out_type out_specs outputs stage scope "
        "location render op_grad_info result rules operands cast"
    ),
    ops.OpDef: (
        "name aliases args returns kernel infer promote dtypes autocast widen view doc random grad "
        "whole_axes"
    ),
    Cast: "stage arg source target reason",
    Recording: "filter why casts save dropped",
    Why: "dtype call location rule argument",
    CastRow: "location op_name arg source target count bytes note",
    Difference: "location op_name outcomes",
    Report: "findings culprit result save ok gaps loss_scale",
    Finding: (
        "kind op_name scope location arg index count magnitude harmful true_value value "
        "op_grad_info"
    ),
    OpGradInfo: "op_name arg scope location",
    Gap: "location reason",
    RunComparison: "verdict ok error resolution culprit",
    Divergence: "scope op_name location reference",
}
OPEN = (pn.Backend, pn.LossScaler, pn.Tensor, pn.Parameter, pn.random.Generator)
NOT_CALLED_BY_USERS = (pn.FrontendOpRunInfo, pn.Backend)


def described(name, value):
    """A name with its parameters, their kinds and their defaults. Annotations may improve."""
    is_ours = getattr(value, "__module__", "").startswith(("ops", "pynative"))
    is_function = inspect.isfunction(value) or hasattr(value, "python_replay")
    if not (is_function or (inspect.isclass(value) and is_ours)):
        return name
    if inspect.isclass(value) and (
        issubclass(value, Exception | enum.Enum) or value in NOT_CALLED_BY_USERS
    ):
        return name
    parameters = inspect.signature(value).parameters.values()
    return (
        f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"
    )


def surface():
    lines = []
    for prefix, module in MODULES.items():
        for name in module.__all__:
            value = getattr(module, name)
            lines.append(described(f"{prefix}.{name}", value))
            if isinstance(value, enum.EnumType):
                lines.append(f"{prefix}.{name}: {' '.join(f'{x.name}={x.value}' for x in value)}")
    members = {kind: [name for name in vars(kind) if name[0] != "_"] for kind in OPEN}
    members |= {kind: names.split() for kind, names in DOCUMENTED.items()}
    for kind, names in members.items():
        for name in names:
            assert hasattr(kind, name) or name in kind.__annotations__, f"{kind} has no {name}"
            lines.append(described(f"{kind.__name__}.{name}", vars(kind).get(name)))
    return sorted(lines)


if __name__ == "__main__":
    assert HAS_TORCH, "Install the torch extra, whose names are listed too."
    FILE.write_text("\n".join(surface()) + "\n", encoding="utf-8")
