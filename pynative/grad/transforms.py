"""``grad``, ``value_and_grad`` and ``vjp``."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

from ops.attributes import check_for
from ops.device import CPU
from ops.dtype import DTYPES, FLOAT8, Kind
from ops.errors import DispatchError, DispatchTypeError, DispatchValueError, errors_of, shown
from pynative.api.functions import asarray, ones_like
from pynative.call_site import caller
from pynative.cast_cache import CastCache
from pynative.context import current_context, emit, is_intercepted, run_in
from pynative.events import BackwardBegins, BackwardEnds
from pynative.foreign import why_torch_keeps
from pynative.grad.backward import Backward, laid_out_as, zeros_for
from pynative.grad.graph import Node, current_site, gradient_spec, reachable_from
from pynative.grad.saved import as_copy_of, copy_saved, saved_tensors
from pynative.grad.tape import Tape
from pynative.storage import Storage, owner_of
from pynative.tensor import Tensor
from pynative.tree import leaves_by_path, leaves_like, tree_map
from pynative.weak import WeakTable

_DIFFERENTIABLE = {each for each in DTYPES if each.category >= Kind.FLOAT}

Positions = int | tuple[int, ...] | None
_check_positions, _check_bool = check_for(Positions), check_for(bool)


def value_and_grad(
    fn: Callable[..., Any], grad_position: Positions = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives ``fn``'s result, which is a real scalar, and its gradients.

    The gradients are for the arguments at ``grad_position``, or for ``weights``, or a pair if both
    are given. Arguments and weights may be nested lists, tuples and dicts. With ``has_aux``, ``fn``
    returns ``(loss, aux)``.
    """
    return _differentiated("value_and_grad", fn, grad_position, weights, has_aux)


def grad(
    fn: Callable[..., Any], grad_position: Positions = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """Like ``value_and_grad``, for the gradients alone. With ``has_aux``, ``(gradients, aux)``."""
    value_and_gradients = _differentiated("grad", fn, grad_position, weights, has_aux)

    @functools.wraps(fn, updated=())
    def gradients_of(*args: Any, **kwargs: Any) -> Any:
        value, gradients = value_and_gradients(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradients_of


def vjp(fn: Callable[..., Any], *args: Any, weights: Any = None) -> tuple[Any, Callable[..., Any]]:
    """Return ``fn(*args)`` and a pullback, which maps the result's gradient to the arguments'.

    The pullback returns a tuple with one gradient for each argument. With ``weights``, it returns
    that tuple and the weights' gradients as a pair. It may be called many times.
    """
    _check_function("vjp", fn)
    run = _Differentiation("vjp", _as_tree(weights), cast_cache=None)
    out = run.forward(fn, args, {}, tuple(range(len(args))), run.tensors_in)
    nodes = reachable_from(node for _, node in run.outputs.values() if node is not None)
    edges = [edge for node in nodes for edge in node.edges]
    copy_saved(edges, lambda each: each._storage is None)  # The caller may write them meanwhile.
    saved = list(saved_tensors(edges))
    versions = {x._storage: x._storage.version for x in saved if x._storage is not None}
    used = [*saved, *run.sources.values()] if saved else []
    parameters = [each for each in used if each._storage is not None]
    outer_tapes: WeakTable[object, None] = WeakTable()
    for interceptor in current_context().stack.with_process_wide().interceptors:
        outer_tapes[interceptor] = None

    def pullback(gradient: Any) -> Any:
        _check_unwritten("pullback", versions)
        for tape in current_context().stack.with_process_wide().interceptors:
            is_new = isinstance(tape, Tape) and tape not in outer_tapes
            if is_new and any(map(cast(Tape, tape).requires_grad, parameters)):
                raise DispatchValueError(
                    f"pullback: at {caller()} it is differentiated for a Parameter, but its "
                    "forward pass was not. Call pn.vjp inside the function that is differentiated."
                )
        of_args, of_weights = run.backward(run.seeds_from(gradient), is_last_pass=False)
        return of_args if weights is None else (of_args, of_weights)

    return out, pullback


def _differentiated(
    tool: str, fn: Callable[..., Any], grad_position: Any, weights: Any, has_aux: bool
) -> Callable[..., tuple[Any, Any]]:
    _check_function(tool, fn)
    with errors_of(tool):
        grad_position = _check_positions("grad_position", grad_position)
        has_aux = _check_bool("has_aux", has_aux)
        if grad_position is None and weights is None:
            raise DispatchValueError("grad_position and weights are both None. Give one.")
    positions = (grad_position,) if isinstance(grad_position, int) else grad_position or ()
    weights = _as_tree(weights)

    @functools.wraps(fn, updated=())
    def value_and_gradients(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        cast_cache = CastCache()
        run = _Differentiation(tool, weights, cast_cache)
        try:
            value = run.forward(
                fn, args, kwargs, positions, functools.partial(run.loss_in, has_aux)
            )
            _check_unwritten(tool, run.versions)
            ((loss, node),) = run.outputs.values()
            seed = ones_like(loss)
            of_args, of_weights = run.backward([(node, seed)], is_last_pass=True)
        finally:
            cast_cache.release()
        if isinstance(grad_position, int):
            (of_args,) = of_args
        if grad_position is None:
            return value, of_weights
        return value, of_args if weights is None else (of_args, of_weights)

    return value_and_gradients


def _check_function(tool: str, fn: Any) -> None:
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise DispatchTypeError(f"{tool}: fn must be a plain function, not {shown(fn)}.")


def _as_tree(weights: Any) -> Any:
    """A generator or a dict's values become a list."""
    if isinstance(weights, Tensor | list | tuple | Mapping | str):
        return weights
    is_iterable = isinstance(weights, Iterator | Collection)
    return list(weights) if is_iterable and not hasattr(weights, "shape") else weights


def _check_unwritten(tool: str, versions: dict[Storage, int]) -> None:
    for storage, version in versions.items():
        if storage.version != version:
            name = "a Parameter" if storage.name is None else f"the Parameter {storage.name!r}"
            raise DispatchValueError(
                f"{tool}: {name} has been written since the forward pass, whose values the "
                f"gradient at {caller()} needs. Take the gradient before the update."
            )


class _Differentiation:
    """Runs one forward pass under a tape, and then its backward passes."""

    def __init__(self, tool: str, weights: Any, cast_cache: CastCache | None) -> None:
        self._tool, self._weights = tool, weights
        self._cast_cache = cast_cache
        """It keeps the Parameters' casts for the backward pass, if no outer autocast does."""
        self._tape = Tape(cast_cache)
        self.outputs: dict[str, tuple[Tensor, Node | None]] = {}
        self.versions: dict[Storage, int] = {}
        self.sources: dict[Node, Tensor] = {}
        self._structure: Any = None
        self._trees = {"weights": weights}
        self._nodes: Any = None
        """The nodes of the arguments and of the weights, in their structure."""

    def forward(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        positions: tuple[int, ...],
        outputs_of: Callable[[Any], dict[str, Tensor]],
    ) -> Any:
        """Call ``fn``, and find the node of each tensor that ``outputs_of(result)`` gives."""
        find, given = self._tape.tracker.find, list(args)
        of_weights = tree_map(self._watch_weight, self._weights, dicts=True, leaf=Tensor)
        for position in positions:
            if not -len(args) <= position < len(args):
                raise self._error(f"grad_position has {position}, but {len(args)} arguments came")
            if given[position] is args[position]:
                self._trees[f"argument {position}"] = args[position]
                given[position] = tree_map(self._watch_argument, args[position], dicts=True)
        self._nodes = [tree_map(find, given[each], dicts=True) for each in positions], of_weights
        with self._tape:
            result = fn(*given, **kwargs)
            for path, output in outputs_of(result).items():
                self.outputs[path] = output, find(output)
        if self._tape.escaped_weights is not None:
            with errors_of(self._tool):
                self._tape.escaped_weights.check([output for output, _ in self.outputs.values()])
        return result

    def _watch_weight(self, weight: Any) -> Node:
        if not isinstance(weight, Tensor) or weight._spec.dtype not in _DIFFERENTIABLE:
            raise self._not_floating(weight, weight)
        if storage := weight._storage:
            self.versions[storage] = storage.version
        node = self._tape.tracker.watch(weight, True)
        self.sources[node] = weight
        return node

    def _watch_argument(self, value: Any) -> Tensor:
        """``fn`` gets a Tensor of its own, since it may also reach the argument in another way."""
        try:
            tensor = value if isinstance(value, Tensor) else asarray(value)
        except DispatchError:
            raise self._not_floating(value, value) from None
        if tensor.dtype not in _DIFFERENTIABLE:
            raise self._not_floating(value, tensor)
        alias = as_copy_of(tensor, tensor._data, tensor._storage)
        if self._weights is not None:  # The argument may be a weight too.
            self._tape.note_copy(tensor, alias, current_site())
        self.sources[self._tape.tracker.watch(alias)] = tensor
        return alias

    def _not_floating(self, leaf: Any, read: Any) -> DispatchError:
        leaves = [
            pair for name, x in self._trees.items() for pair in leaves_by_path(x, name).items()
        ]
        path = next(path for path, each in leaves if each is leaf)
        if isinstance(read, Tensor) and read.dtype in FLOAT8:
            return self._error(f"{path} is {read.spec}, which is for storage", " Use pn.astype.")
        if isinstance(read, Tensor):
            return self._error(f"{path} is {read.spec}, and only floats have gradients")
        hint = f"\nHere {why}" if (why := why_torch_keeps(leaf)) else ""
        return self._error(f"{path} must be a tensor of floats, not {shown(leaf)}", hint)

    def loss_in(self, has_aux: bool, result: Any) -> dict[str, Tensor]:
        """The scalar in ``fn``'s result, as its only output."""
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise self._error(f"with has_aux, fn must return (loss, aux), not {shown(result)}")
        loss = result[0] if has_aux else result
        if not isinstance(loss, Tensor):
            hint = " To return more, pass has_aux=True." if isinstance(loss, tuple) else ""
            raise self._error(f"fn's result must be a Tensor, not {shown(loss)}", hint)
        if loss.shape or loss.dtype.category is not Kind.FLOAT:
            node, made = self._tape.tracker.find(loss), ""
            if node is not None and node.edges:
                made = f" from {node.op_name} at {node.location}"
            problem = f"fn's result must be a real scalar, not the {loss.spec}{made}"
            raise self._error(problem, " Reduce it first, or use pn.vjp.")
        return {"": loss}

    def tensors_in(self, result: Any) -> dict[str, Tensor]:
        """Every leaf of ``fn``'s result, by its path."""
        self._structure, leaves = tree_map(type, result, dicts=True), leaves_by_path(result)
        for path, leaf in leaves.items():
            if not isinstance(leaf, Tensor):
                raise self._error(f"fn's result{path} must be a Tensor, not {shown(leaf)}")
        return leaves

    def seeds_from(self, gradient: Any) -> list[tuple[Node | None, Tensor]]:
        """Pair the caller's gradient of the result with the result's nodes."""
        given = leaves_like(self._structure, gradient)
        needed = [path for path, (x, _) in self.outputs.items() if x.dtype.category >= Kind.FLOAT]
        if not set(needed) <= set(given):
            raise self._error("the pullback takes a gradient in the structure of fn's result")
        seeds = []
        for path in needed:
            out, node = self.outputs[path]
            seed = asarray(given[path], dtype=gradient_spec(out.spec).dtype, copy=True)
            if seed.shape != out.shape:
                problem = f"the gradient{path} is {seed.spec}, but the result{path} is {out.spec}"
                raise DispatchValueError(f"vjp: {problem}, at {caller()}.")
            seeds.append((node, seed))
        return seeds

    def backward(self, seeds: list[tuple[Node | None, Tensor]], is_last_pass: bool) -> Any:
        """The gradients of the arguments and of the weights."""
        if is_intercepted():
            emit(BackwardBegins([seed for _, seed in seeds]))
        backward = Backward(self._cast_cache)
        of_args, of_weights = run_in(
            backward.context, self._gradients, backward, seeds, is_last_pass
        )
        if is_intercepted():
            layers: dict[object, list[Tensor]] = {}
            nodes = leaves_by_path(self._nodes)
            for path, gradient in leaves_by_path((of_args, of_weights)).items():
                layers.setdefault(_layer_of(self.sources[nodes[path]]), []).append(gradient)
            emit(BackwardEnds(layers))
        return tuple(of_args), of_weights

    def _gradients(self, backward: Backward, seeds: Any, is_last_pass: bool) -> Any:
        found = backward.run(seeds, self.sources, is_last_pass)
        finish = functools.partial(_as_returned_gradient, found, set())
        return tree_map(finish, self._nodes, dicts=True, leaf=Node)

    def _error(self, problem: str, hint: str = "") -> DispatchError:
        return DispatchTypeError(f"{self._tool}: {problem}, at {caller()}.{hint}")


def _as_returned_gradient(found: dict[Node, Tensor], owners: set[int], node: Node) -> Tensor:
    """A gradient with the spec of its input, in writable memory that no other gradient shares."""
    gradient, spec = found.get(node), node.spec
    if gradient is None:
        return laid_out_as(zeros_for(spec), spec)
    if gradient._spec is not spec:
        gradient = laid_out_as(gradient.astype(spec.dtype, copy=False), spec)
    if spec.device is CPU:
        data = gradient._data
        owner = data if data.base is None else owner_of(data)
        if id(owner) not in owners and owner.nbytes == data.nbytes and data.flags.writeable:
            owners.add(id(owner))
            return gradient
    return laid_out_as(gradient.copy(), spec)


def _layer_of(source: Tensor) -> object:
    """A bias belongs to the same layer as its weight, where their names show that."""
    name = source._storage.name if source._storage is not None else None
    return name.replace("bias", "weight") if name else id(source)
