"""A plan for new shapes, from the plan of an earlier call with the same dtypes.

A decoding loop meets a new shape at every step. The casts do not depend on shapes, so such a call
needs inference alone, which costs a third of the whole pipeline.
"""

from typing import Any, NamedTuple, Self

from ops.dtype import Number
from ops.op_def import AnyOp
from ops.spec import TensorSpec, spec_of
from pynative.backend.blocks import BLOCK, is_large
from pynative.pipeline.execute import check_room
from pynative.pipeline.predict import infer_specs
from pynative.plan import BACKEND
from pynative.plan.plan import Plan
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor

_SIZES = (int, float, tuple, list)


def family_key(mode_key: str, values: tuple[Any, ...], planned: tuple[Any, ...]) -> object:
    """A plan's key, less the shapes, and less the attributes that may hold sizes."""
    key: list[object] = [mode_key]
    for value in values:
        if isinstance(value, Tensor):
            spec = value._spec
            # Torch's rules tell 0-d from n-d, and the backend casts large tensors in blocks.
            key += (spec.dtype, not spec.shape, (spec.size or 0) > BLOCK, spec.layout)
        else:
            key.append(family_key("", value, ()) if type(value) in (tuple, list) else type(value))
    for value in planned:
        key.append(type(value) if type(value) in _SIZES else (type(value), value))
    return tuple(key)


class Family(NamedTuple):
    """What the stages before ``predict`` decided for a call, and its plan."""

    op: AnyOp
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    result_dtype: Number | None
    is_large: bool
    plan: Plan

    @classmethod
    def of(cls, info: FrontendOpRunInfo, plan: Plan) -> Self:
        """The family of a finished call."""
        attributes = dict(zip(info.op_def.planned, plan.attributes, strict=True))
        return cls(
            info.op_def, info.inputs, attributes, info.result_dtype, is_large(info.out_specs), plan
        )

    def plan_for(self, values: tuple[Any, ...], planned: tuple[Any, ...]) -> Plan | None:
        """The plan for another call of the family. It raises what the pipeline would refuse."""
        op, attributes = self.op, self.attributes
        for i, value in enumerate(planned):
            if type(value) in _SIZES:
                name = op.planned[i]
                attributes = {**attributes, name: op.by_name[name].check(name, value)}
        inputs = list(map(_reshaped, self.inputs, values))
        out_type, out_specs = infer_specs(op, inputs, attributes, self.result_dtype)
        if op.elementwise and is_large(out_specs) != self.is_large:
            return None  # Broadcasting has made it large, or has ceased to, so the casts differ.
        check_room(op, out_specs)
        return BACKEND.adapt(self.plan, op, tuple(attributes.values()), out_type, out_specs, values)


def _reshaped(spec: Any, value: Any) -> Any:
    """An earlier call's input after its casts, with the shape of this call's."""
    if isinstance(value, Tensor):
        own = value._spec
        return own if own.dtype is spec.dtype else spec_of(own.shape, spec.dtype)
    if type(spec) is tuple:
        return tuple(map(_reshaped, spec, value))
    return spec if isinstance(spec, TensorSpec) else value  # A number, or a part of an index.
