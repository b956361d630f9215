"""Following one call: bringing the other runs up to the real one."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ops.casting import Array, cast, widened
from ops.dtype import NARROW, Number
from pynative.precision import detect
from pynative.precision.faults import Fault, Run, runs_for, runs_for_write
from pynative.precision.measures import has_faded, relative_error, same, values_of
from pynative.precision.outputs import Result
from pynative.precision.reruns import RerunError, bounds_at_the_limit, reads_numbers, rerun
from pynative.precision.shadows import Memory, owner_of, widen
from pynative.precision.state import Blame, Ledger
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap

_MASK = -1e8  # A value this low is taken for a mask.
_REPEATS = 8  # Of a user's kernel whose result is in doubt, to see whether it is random.


class Step:
    """One call. It is made before the kernel runs, and ``finish`` is called after."""

    def __init__(self, info: FrontendOpRunInfo, ledger: Ledger) -> None:
        self.info, self.op, self.ledger = info, info.op_def, ledger
        self.low = narrowest([each.spec.dtype for each in info.operands])
        """The narrow dtype that the call or an op in its kernel rounds to, if any."""
        self._memories = ledger.memories
        self._tensors = [each for each in info.operands if isinstance(each.value, Tensor)]
        self._targets = [each for each in self._tensors if each.input_rule.write]
        self._is_setitem = self.op.trusted and info.op_name == "setitem"
        # `x[i] = v` reads nothing of x, and following it must not cost all of x.
        self._read = self._tensors[1:] if self._is_setitem else self._tensors
        self._real_inputs: dict[Operand, Tensor] = {}
        """Copies of the inputs that the call is about to overwrite."""
        self._lifted: dict[Operand, float] = {}
        """For a clamp to float16's range, the bounds that the other runs use instead."""

        if self.op.writes or not self.op.view:
            self._take_in_outside_writes()
        if self._targets and (self.low or self._inputs() or not self.op.trusted):
            for each in self._targets:
                ledger.before_write(each.value)
            owners = {id(owner_of(each.value)) for each in self._targets}
            for each in self._read:
                if id(owner_of(each.value)) in owners:
                    self._real_inputs[each] = widen(each.value, copy=True)

    def finish(self) -> None:
        """Compute the call's results in the other runs, and look for what goes wrong in it."""
        self.low = narrowest([self.low, *(each.dtype for each in self.info.outputs)])
        results, views = self._results()
        if views and not results:
            self._follow_views(views)
            return
        if self.op.view and not self.op.writes:  # It has turned out to be a copy.
            self._take_in_outside_writes()
        for each in self._read:
            self.ledger.unused.pop(self._memories.find(each.value), None)
        hides_casts = self.op.is_torch and not self.op.trusted  # We see no op inside its kernel.
        is_wide = self.low is None and not hides_casts
        if not self._inputs() and (is_wide or self._only_moves_data()):
            return
        if self.low:
            self.ledger.lows[self.low] = None
        for result in results:
            result.actual = result.part_of(result.tensor)

        if not results or self.op.random:
            what = "is random" if results else "returns no tensor"
            is_lost = self.low and not self.op.trusted  # The trusted only read, or only draw.
            self._lose_sight(results, f"{what}, and computes in {self.low}" if is_lost else None)
        else:
            try:
                self._follow(results)
            except RerunError as error:
                self._lose_sight(results, str(error))
        for result in results:
            if result.is_written and result.memory.seen is not None:
                result.store(result.memory.seen, result.actual)

    def _inputs(self) -> list[Memory]:
        """The memories of the inputs that differ from run to run."""
        read = [each.value for each in self._tensors if each.input_rule.reads != "shape"]
        found = dict.fromkeys(map(self._memories.find, read))
        return [each for each in found if each is not None and each.wide is not None]

    def _take_in_outside_writes(self) -> None:
        for each in self._read:
            self.ledger.take_in_outside_writes(each.value, self.info.location)

    def _only_moves_data(self) -> bool:
        """Whether it is a built-in such as a gather or a comparison, which rounds nothing."""
        info, op = self.info, self.op
        has_numbers = any(each.given.weak for each in info.operands)
        may_round = op.writes or info.casts or has_numbers or "dtype" in info.attrs
        return op.trusted and op.autocast == "never" and not may_round

    def _results(self) -> tuple[list[Result], list[Tensor]]:
        """What the call wrote or made, and the outputs that are mere views."""
        info, results, views = self.info, [], []
        for each in {id(each.value): each for each in self._targets}.values():
            index = info.values[1] if self._is_setitem else None
            results.append(Result(each.value, self._memories.of(each.value), each, index))
        first = info.operands[0].value if self.op.view else None
        viewed = owner_of(first) if isinstance(first, Tensor) and not reads_numbers(info) else None
        for position, tensor in enumerate(info.outputs):
            if owner_of(tensor) is viewed:
                views.append(tensor)
            else:
                memory = self._memories.of(tensor)
                memory.made(info.location)
                results.append(Result(tensor, memory, position))
        return results, views

    def _follow_views(self, views: list[Tensor]) -> None:
        """A view is the same view of each mirror, unless a user's kernel chose it by values."""
        ledger, memory = self.ledger, self._memories.find(views[0])
        if ledger.unused.pop(memory, None):  # Now the views are what has not been used.
            for blame in filter(None, map(ledger.blame_in, views)):
                ledger.unused[memory] = blame
        if views[0].dtype is not self._tensors[0].value.dtype and self.op.is_torch:
            if self.low and self._inputs():
                self._lose_sight([], "takes a tensor's bits as another dtype")
            return
        if self.op.trusted or not self._inputs():
            return
        try:
            found = list(map(values_of, rerun(self.info, self._in_run, {})))
        except RerunError:
            found = []
        expected = list(map(self._memories.true_values, views))
        if len(found) != len(expected) or not all(map(_are_equal, found, expected)):
            self._gap("gives another view of the float32 run's values")

    def _follow(self, results: list[Result]) -> None:
        inputs = self._inputs()
        faults = list(dict.fromkeys(fault for each in inputs for fault in each.faulty))
        has_faults = any(each.is_serious or each.parts for each in faults)
        if self.low or has_faults:
            self._lifted = bounds_at_the_limit(self.info, has_faults)
        rounds = (self.low is not None or not self.op.trusted) and not self._only_moves_data()
        actuals = [each.actual for each in results]
        expected = self._from_real_inputs(results) if rounds else actuals

        in_runs = {}
        for name, members in self._runs(results, faults):
            try:
                in_runs[name] = self._run(results, functools.partial(self._in_run, faults=members))
            except RerunError:  # As when the fault alone makes an index too large.
                in_runs[name] = actuals
        # If no input differs from run to run, the wide run's values are known already.
        trues = expected if rounds and not inputs else self._run(results, self._in_run)
        if not self.op.trusted:
            self._check_repeats(results, expected, trues)

        inherited = detect.inherited_inaccuracy(self.info, inputs)
        if _shapes(trues) != _shapes(actuals):
            guilty = [name for name, found in in_runs.items() if _shapes(found) != _shapes(trues)]
            if guilty:
                self.ledger.condemn(Blame(guilty))
            elif inherited is not None:
                self.ledger.condemn(Blame(inaccuracy=inherited.magnified(self.info)))
            else:
                raise RerunError("gives another shape in float32")
            self._lose_sight(results, None)
            return

        in_casts = detect.findings_in_casts(self.info, self.ledger, self._real_inputs)
        for i, result in enumerate(results):
            result.true = trues[i]
            result.expected = expected[i] if expected[i].shape == actuals[i].shape else actuals[i]
            for name, found in in_runs.items():
                result.faulty[name] = found[i] if found[i].shape == trues[i].shape else actuals[i]
            self._drop_absorbed(result)
            detect.examine(self.info, self.ledger, result, self.low, in_casts, inherited)
        self._store(results)

    def _runs(self, results: list[Result], faults: list[Fault]) -> list[Run]:
        written = list(dict.fromkeys(each.memory for each in results if each.is_written))
        if not written:
            return runs_for(faults)
        present = list(dict.fromkeys(fault for each in written for fault in each.faulty))
        runs = runs_for_write(present, [each for each in faults if each not in present])
        for memory in written:
            for name, members in runs:
                memory.join_run(name, members)
        return runs

    def _in_run(self, operand: Operand, faults: Sequence[Fault] = ()) -> Tensor:
        memory = self._memories.find(operand.value)
        if memory is not None and memory.wide is not None:
            return memory.in_run(operand.value, faults)
        # A gather must not cost its whole table.
        return operand.value if self._only_moves_data() else widen(operand.value)

    def _from_real_inputs(self, results: list[Result]) -> list[Array]:
        def real(operand: Operand) -> Tensor:
            if self._is_setitem and operand in self._targets:  # Only what is written is read.
                return wrap(np.empty(operand.value.shape, widened(operand.value.dtype).dtype))
            tensor = self._real_inputs.get(operand, operand.value)
            return widen(tensor, copy=operand.input_rule.write)

        return self._run(results, real)

    def _run(self, results: list[Result], tensor_for: Callable[[Operand], Tensor]) -> list[Array]:
        """The values of the results, when the call is made on other tensors."""
        tensors = {each: tensor_for(each) for each in self._tensors}
        outputs = rerun(self.info, tensors.__getitem__, self._lifted)
        if len(outputs) != len(self.info.outputs):
            raise RerunError("gives another number of tensors in float32")
        found = []
        for result in results:
            source, actual = result.source, result.actual
            whole = tensors[source] if isinstance(source, Operand) else outputs[source]
            values = result.part_of(whole)
            if values.dtype != actual.dtype:
                values = cast(values, widened(result.tensor.dtype))
            if self._lifted:  # A mask stays clamped, and so does what is infinite in this run too.
                values = np.where(np.isinf(values) | (values <= _MASK), actual, values)
            found.append(values)
        return found

    def _check_repeats(
        self, results: list[Result], expected: list[Array], trues: list[Array]
    ) -> None:
        """See that a user's kernel is not random: once for each line, and more if in doubt."""
        passed = self.ledger.repeats_passed
        place, tolerance = (self.op, self.info.location), self.ledger.tolerance / 4
        is_in_doubt = any(
            relative_error(result.actual, other) > tolerance
            for others in (expected, trues)
            for result, other in zip(results, others, strict=True)
        )
        while 0 <= passed[place] < (_REPEATS if is_in_doubt else 1):
            is_same = all(map(_are_equal, self._from_real_inputs(results), expected))
            passed[place] = passed[place] + 1 if is_same else -1
        if passed[place] < 0:
            raise RerunError("gives different answers to the same inputs")

    def _drop_absorbed(self, result: Result) -> None:
        for fault, values in list(result.faulty.items()):
            is_gone = bool(same(values, result.true).all())
            if is_gone or has_faded(values, result.true):
                del result.faulty[fault]
                if not is_gone:
                    self.ledger.lingering.add(fault)
                if result.index is None and result.memory.is_all(result.tensor):
                    result.memory.faulty.pop(fault, None)

    def _store(self, results: list[Result]) -> None:
        """Keep the results' values in the mirrors of their memories."""
        differing = [
            each
            for each in results
            if each.is_written or each.faulty or not same(each.actual, each.true).all()
        ]
        for result in differing:  # First, as several outputs may share one memory.
            result.store(result.memory.mirror(), result.true)
        for result in differing:
            memory = result.memory
            for fault, values in result.faulty.items():
                result.store_fault(fault, values)
            # Torch's ops give statistics and indices beside their result, which few programs use.
            is_auxiliary = self.op.is_torch and (self.info.op_grad_info or result is not results[0])
            if is_auxiliary:
                continue
            blame = self.ledger.blame(result.actual, result.true, result.faulty, memory.inaccuracy)
            if blame:
                self.ledger.unused[memory] = blame

    def _lose_sight(self, results: list[Result], reason: str | None) -> None:
        """The inputs count as read, and every run goes on from the real results."""
        if reason is not None:
            self._gap(reason)
        for each in self._read:
            if each.input_rule.reads == "shape":
                continue
            if each not in self._real_inputs:
                self.ledger.judge(each.value)
            elif self._memories.of(each.value).faulty:  # It has been overwritten by now.
                self._gap("wrote over a tensor that held a fault")
        for result in results:
            if result.is_written:
                for mirror in (result.memory.mirror(), *result.memory.faulty.values()):
                    result.store(mirror, result.actual)

    def _gap(self, reason: str) -> None:
        self.ledger.add_gap(self.info.location, f"{self.info.op_name} {reason}")


def narrowest(dtypes: Sequence[Number | None]) -> Number | None:
    """The narrowest of the narrow floats among some dtypes, if there is one."""
    return next((each for each in NARROW if each in dtypes), None)


def _shapes(arrays: list[Array]) -> list[tuple[int, ...]]:
    return [each.shape for each in arrays]


def _are_equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(same(a, b).all())
