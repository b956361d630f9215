"""Running or loading the two sides of a comparison."""

import os
from importlib.util import find_spec
from typing import Any

from ops.casting import without_fp_warnings
from ops.errors import DispatchTypeError, MissingExtraError, errors_of, shown
from pynative.context import untraced
from pynative.debug.torch_objects import as_pynative, torch_bridge
from pynative.foreign import is_torch_instance
from pynative.host_arrays import is_native_array
from pynative.precision.auditor import OtherThreads, call_through
from pynative.precision.comparing.report import RunComparison
from pynative.precision.comparing.results import finish_run
from pynative.precision.comparing.run_file import read_run
from pynative.precision.comparing.runs import Run
from pynative.precision.comparing.shadows import is_floating
from pynative.precision.comparing.tracer import Tracer
from pynative.precision.comparing.weights import digest_of
from pynative.precision.escapes import leaves
from pynative.precision.repeating import copied_arguments, save_random_state
from pynative.run_info import Location
from pynative.scopes.base import intercepting
from pynative.tensor import Tensor, wrap


def compare_sides(
    reference: Any, candidate: Any, arguments: tuple[Any, Any], location: Location
) -> RunComparison:
    """Compare two functions or saved runs. ``arguments`` holds ``args`` and ``kwargs``."""
    sides = {"candidate": candidate, "reference": reference}
    with errors_of("compare"):
        _check(sides)
        runs = {name: read_run(x) for name, x in sides.items() if not callable(x)}
    from pynative.precision.comparing.verdict import judge  # It imports SciPy.

    # The side with the narrower weights goes first, so that the other can round its own likewise.
    order = sorted(sides, key=lambda name: _itemsize_of_weights(sides[name]))
    restore_random_state = save_random_state()
    for name in [each for each in order if each not in runs]:
        restore_random_state()
        other = next(iter(runs.values()), None)
        runs[name] = _trace(name, sides[name], arguments, other, location)
    return without_fp_warnings(judge, runs["reference"], runs["candidate"])


def _check(sides: dict[str, Any]) -> None:
    for name, side in sides.items():
        if not callable(side) and not isinstance(side, str | os.PathLike):
            raise DispatchTypeError(
                f"the {name} must be a function, a torch module or the path of a saved run, not "
                f"{shown(side)}."
            )
    needed = ["scipy"] + ["safetensors"] * (not all(map(callable, sides.values())))
    for package in needed:
        if find_spec(package) is None:
            raise MissingExtraError(
                f'it needs {package}. Install the compare extra: pip install ".[compare]" in the '
                "checkout."
            )


def _itemsize_of_weights(side: Any) -> int:
    """A function's weights are not known yet, so they count as between 16 and 32 bits."""
    owner = getattr(side, "__self__", side)
    weights = list(owner.parameters()) if is_torch_instance(owner, "nn.Module") else []
    return max(weights, key=lambda each: each.numel()).itemsize if weights else 3


def _digests_of(arguments: Any) -> set[int] | None:
    """Return the digests of the floating arguments, or None if no argument holds any data."""
    values = [as_pynative(each) for each in leaves(arguments)]
    tensors = [wrap(x) if is_native_array(x) else x for x in values]
    floats = [x._values() for x in tensors if isinstance(x, Tensor) and is_floating(x)]
    has_data = any(isinstance(each, Tensor) for each in tensors)
    return {digest_of(each) for each in floats} if has_data else None


def _trace(name: str, fn: Any, arguments: Any, other: Run | None, location: Location) -> Run:
    args, kwargs = arguments = untraced(copied_arguments, "compare", arguments)
    tracer = Tracer(without_fp_warnings(untraced, _digests_of, arguments), other)
    threads = OtherThreads()
    threads.sees_external_ops = False  # Torch's ops in another thread reach no interceptor.
    try:
        with intercepting(threads, is_process_wide=True), intercepting(tracer), torch_bridge():
            returned = call_through("compare", fn, args, kwargs)
        tracer.gaps |= {f"{x.reason}, at {x.location}": None for x in threads.gaps.values()}
        return tracer.untraced(finish_run, tracer, returned, location)
    except Exception as error:
        error.add_note(f"pn.compare has no verdict, since the {name} raised this error.")
        raise
    finally:
        tracer.close()
