"""Stage 4: predict the structure of the result, then infer the spec of each output."""

from typing import Any

from ops.errors import DefinitionError, as_refusal, reworded, shown
from ops.out_type import ANY, settle
from ops.spec import TensorSpec
from pynative.mode import Mode
from pynative.run_info import FrontendOpRunInfo

_SHOWN_INPUTS = 6


def predict(info: FrontendOpRunInfo, mode: Mode) -> None:
    """Ask the definition. With no ``infer``, the specs wait for the kernel's result."""
    op = info.op_def
    info.out_type = settle(ANY, info.attrs) if op.out_type is ANY else op.out_type
    if op.infer_call is None:
        return
    try:
        inferred = op.infer_call(info.inputs, info.attrs, info.result_dtype)
    except Exception as error:
        refusal = as_refusal(error)
        if refusal is None:
            error.add_note(f"Raised by the infer function of {op.name}.{_inputs(info)}")
            raise
        reworded(refusal, after=_inputs(info))
        raise refusal from (None if refusal is error else error)
    info.out_specs = _as_specs(info, inferred)


def _inputs(info: FrontendOpRunInfo) -> str:
    """Shared rules do not know the arguments' names, so an error ends with them."""
    given = [f"{each.name} is {each.given}" for each in info.operands[:_SHOWN_INPUTS]]
    given += ["and more"] * (len(info.operands) > _SHOWN_INPUTS)
    return f"\nHere {', '.join(given)}." if given else ""


def _as_specs(info: FrontendOpRunInfo, inferred: Any) -> tuple[TensorSpec, ...]:
    if isinstance(inferred, TensorSpec):
        specs: tuple[TensorSpec, ...] = (inferred,)
    elif isinstance(inferred, list | tuple) and all(isinstance(x, TensorSpec) for x in inferred):
        specs = tuple(inferred)
    elif inferred is None and info.out_type is None:
        specs = ()
    else:
        raise DefinitionError(f"infer must give a TensorSpec or several, not {shown(inferred)}.")
    count = info.out_type.count if info.out_type else 0
    if count is not None and count != len(specs):
        raise DefinitionError(
            f"infer gives {len(specs)} specs, but the op returns {info.out_type}, which has {count}."
        )
    return specs
