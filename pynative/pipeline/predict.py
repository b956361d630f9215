"""Stage 4: predict the structure of the result, then infer the spec of each output."""

from collections.abc import Sequence
from typing import Any

from ops.device import Device
from ops.dtype import Number
from ops.errors import DefinitionError, as_dispatch_error, reraise_if_from_signal, reworded, shown
from ops.op_def import AnyOp
from ops.out_type import NO_OPTIONAL_OUTPUTS, TENSOR, OutType
from ops.spec import TensorSpec
from pynative.run_info import FrontendOpRunInfo
from pynative.settings import Settings

_SHOWN_INPUTS = 6


def predict(info: FrontendOpRunInfo, settings: Settings) -> None:
    """Ask the definition. With no ``infer``, the specs wait for the kernel's result.

    MindSpore's ``PredictOutType``, followed by its inference.
    """
    op = info.op_def
    try:
        info.out_type, info.out_specs = infer_specs(
            op, info.inputs, info.attrs, info.result_dtype, info.device
        )
    except Exception as error:
        reraise_if_from_signal(error)
        dispatch_error = as_dispatch_error(error)
        if dispatch_error is None:
            error.add_note(f"Raised by the infer function of {op.name}.{_inputs(info)}")
            raise
        reworded(dispatch_error, after=_inputs(info))
        raise dispatch_error from (None if dispatch_error is error else error)
    if op.writes and op.view and info.out_specs == (info.operands[0].spec,):
        info.out_specs = (info.operands[0].given,)  # The target itself, in its own format.


def infer_specs(
    op: AnyOp,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    result_dtype: Number | None,
    device: Device,
) -> tuple[OutType | None, tuple[TensorSpec, ...] | None]:
    """The structure of the result, and its specs on ``device``. The two must agree."""
    out_type = op.out_type_for(attributes)
    if op.infer_call is None:
        return out_type, None
    specs = op.infer_call.run(inputs, attributes, result_dtype)
    if isinstance(specs, TensorSpec):
        if out_type is TENSOR:
            return out_type, (specs if specs.device is device else specs.with_device(device),)
        specs = [specs]
    elif specs is None and (out_type is None or out_type.count is None):
        return out_type, None if out_type else ()  # How many there are depends on an unknown size.
    elif isinstance(specs, list | tuple) and None in specs:
        raise DefinitionError(f"infer gives None among its specs, but {NO_OPTIONAL_OUTPUTS}")
    elif not isinstance(specs, list | tuple) or not all(isinstance(x, TensorSpec) for x in specs):
        raise DefinitionError(f"infer must give a TensorSpec or several, not {shown(specs)}.")
    if (out_type.count if out_type else 0) not in (None, len(specs)):
        raise DefinitionError(f"infer gives {len(specs)} specs, but the op returns {out_type}.")
    return out_type, tuple([each.with_device(device) for each in specs])


def _inputs(info: FrontendOpRunInfo) -> str:
    """Shared rules do not know the arguments' names, so an error ends with them."""
    given = [f"{each.name} is {each.given}" for each in info.operands[:_SHOWN_INPUTS]]
    if len(info.operands) > _SHOWN_INPUTS:
        given.append("and more")
    return f"\nHere {', '.join(given)}." if given else ""
