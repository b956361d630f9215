"""Checks that ``infer`` gives consistent specs when sizes or ranks are unknown."""

from collections.abc import Iterator

from ops.spec import Shape, TensorSpec
from pynative.backend.outputs import shape_fits
from pynative.debug.check.case import Case
from pynative.pipeline.predict import infer_specs
from pynative.run_info import map_operands


def inference_problems(case: Case) -> Iterator[str]:
    """Describe the first unknown size or rank for which ``infer`` fails or contradicts itself."""
    info = case.predicted
    if case.op.infer is None or info.out_specs is None:
        return
    for what, shapes in _unknowns(case):
        specs = {each: each.spec for each in info.operands}
        for i, shape in shapes.items():
            known = info.operands[i].spec
            specs[info.operands[i]] = TensorSpec(shape, known.dtype, known.format)
        inputs = map_operands(info.bound, specs.__getitem__)
        try:
            _, found = infer_specs(case.op, inputs, info.attrs, info.result_dtype, info.device)
        except Exception as error:
            yield f"with {what} unknown, infer raised {error!r}"
            return
        if found is not None and not _agree(found, info.out_specs):
            yield f"with {what} unknown, infer gives {found}, and not {info.out_specs}"
            return


def _unknowns(case: Case) -> Iterator[tuple[str, dict[int, Shape | None]]]:
    """Each way to hide a part of the inputs' shapes, with a description."""
    shapes = {i: array.shape for i, array in case.arrays.items()}
    yield "all sizes", {i: (None,) * len(shape) for i, shape in shapes.items()}
    yield "all ranks", dict.fromkeys(shapes)
    for i, shape in shapes.items():
        name = case.operands[i].name
        yield f"the rank of {name}", {i: None}
        for axis in range(len(shape)):
            yield f"axis {axis} of {name}", {i: (*shape[:axis], None, *shape[axis + 1 :])}


def _agree(loose: tuple[TensorSpec, ...], exact: tuple[TensorSpec, ...]) -> bool:
    return len(loose) == len(exact) and all(
        a.dtype is b.dtype and (b.size is None or shape_fits(b.shape or (), a.shape))
        for a, b in zip(loose, exact, strict=True)
    )
