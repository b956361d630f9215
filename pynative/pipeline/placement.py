"""The last step of ``signature_cast``: choose the call's device, and move the inputs to it."""

from ops.device import CPU, Device
from ops.errors import DispatchValueError
from ops.spec import TensorSpec
from pynative.run_info import Cast, FrontendOpRunInfo, Operand
from pynative.tensor import Tensor


def place(info: FrontendOpRunInfo) -> None:
    """A ``device`` attribute decides, and else the inputs do. Only CPU inputs move unasked."""
    asked = info.attrs["device"] if info.op_def.takes_device else None
    elsewhere = [each for each in info.operands if each.spec.device is not CPU]
    if asked is not None:
        info.device, reason = asked, f"the result is to be on {asked}"
    elif elsewhere:
        leader = elsewhere[0]
        info.device, reason = leader.spec.device, f"{leader.name} is on {leader.spec.device}"
        for other in elsewhere:
            if other.spec.device is not info.device:
                raise DispatchValueError(
                    f"{reason}, but {other.name} is on {other.spec.device}.\n"
                    f"Move one of them first, as in {other.name}.to_device({info.device!r})."
                )
    else:
        return
    for operand in info.operands:
        is_number = not isinstance(operand.value, Tensor | TensorSpec)
        if operand.spec.device is not info.device and not is_number:
            _move(info, operand, info.device, reason)


def _move(info: FrontendOpRunInfo, operand: Operand, device: Device, reason: str) -> None:
    name, source = operand.name, operand.spec.device
    if operand.input_rule.write:
        raise DispatchValueError(
            f"cannot write into {name}, which is on {source}: {reason}.\n"
            f"Move the other side first, with to_device({source!r}), or make a new tensor."
        )
    # Where None means "if it must", False means "never". For astype, False means "if it must".
    if info.attrs.get("copy") is False and info.op_def.by_name["copy"].default is None:
        raise DispatchValueError(f"copy is False, but {source} to {device} needs a copy.")
    if operand.input_rule.reads != "shape":
        info.casts.append(Cast("signature_cast", name, source, device, reason))
    operand.spec = operand.spec.with_device(device)
