"""Following a run's backward passes and optimizer steps, to decide which failure to save.

A gradient scaler makes gradients overflow on purpose, and then skips the step. So bad gradients
are a failure only if they reach an optimizer, or if many steps in a row are skipped.
"""

import math
from collections.abc import Mapping

import attrs
import torch

from pynative.torch.watching.calls import SavedCall
from pynative.torch.watching.checks import read, total
from pynative.torch.watching.failures import Failure

MAX_SKIPS = 32
"""A scaler that halves its scale this often has gone from its usual 2**16 to 2**-16."""


@attrs.define(eq=False)
class Call:
    """An outermost call. The hooks on its outputs hold it, so it lives as long as their graph."""

    serial: int
    saved: SavedCall | None
    """None after its backward pass, since a program may keep the graph of every loss."""


@attrs.define(eq=False)
class BackwardPass:
    """What the hooks have seen of a backward pass. None of its values has been read yet."""

    calls: dict[Call, SavedCall] = attrs.Factory(dict)
    argument_gradients: list[tuple[SavedCall, torch.Tensor]] = attrs.Factory(list)
    totals: dict[int, torch.Tensor] = attrs.Factory(dict)
    """The sum of each gradient by the ``id`` of its weight, in the order they were stored."""
    total_before: torch.Tensor | None = None
    """The sum of the marker's gradient when the pass began."""

    def as_failure(self, step: int, weight: str | None) -> Failure:
        """Return the pass as a failure, with its calls in their original order."""
        calls = [self.calls[each] for each in sorted(self.calls, key=lambda each: each.serial)]
        return Failure(step, calls, None, weight, self.argument_gradients)


class Steps:
    """Counts steps, skipped ones too, and holds the first bad backward pass of each."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        self.count = 0
        self.first_bad: Failure | None = None
        """The first bad pass of the step that is under way."""
        self._first_skipped: Failure | None = None
        self._skips_in_a_row = 0
        self._passes, self._passes_per_step = 0, math.inf
        self._marker: str | None = None
        """If this step may be skipped, a weight whose gradient is not 0. No optimizer is called for
        a skipped step, so a skip shows only as this gradient being cleared."""
        self._fed_arguments = self._steps_feed_arguments = True
        """Whether gradients went on to the arguments, in the last pass and in that of the last
        update. If the updates' passes do not, such a pass trains another model, as a GAN's
        discriminator trains its generator. Clearing its gradients is no skip."""

    def begin_pass(self) -> BackwardPass:
        """Note that a backward pass starts."""
        self.notice_dropped_gradients()
        gradient = self._marked_gradient()
        return BackwardPass(total_before=None if gradient is None else total(gradient))

    def notice_dropped_gradients(self) -> None:
        """Count a skip if the gradients have been set to None. This reads no value."""
        if self._marker is not None and self._marked_gradient() is None:
            self.end_step(is_skipped=True)

    def _marked_gradient(self) -> torch.Tensor | None:
        return getattr(self._weights.get(self._marker or ""), "grad", None)

    def end_pass(
        self, finished: BackwardPass, totals: dict[str, float], is_cleared: bool, has_peers: bool
    ) -> None:
        """Note a pass's values. With ``has_peers``, another rank may make this step be skipped."""
        if is_cleared:
            self.end_step(is_skipped=True)
        self._passes, self._fed_arguments = self._passes + 1, bool(finished.argument_gradients)
        bad = next((name for name, each in totals.items() if not math.isfinite(each)), None)
        if bad is not None and self.first_bad is None:
            self.first_bad, self._marker = finished.as_failure(self.count, bad), bad
        elif has_peers and self.first_bad is None:
            self._marker = next((name for name, each in totals.items() if each), None)

    def end_step(self, is_skipped: bool) -> None:
        """Count a step, unless it has had no backward pass, as with a second optimizer."""
        if not self._passes:
            return
        if not is_skipped:
            self.count, self._passes_per_step = self.count + 1, self._passes
            self._skips_in_a_row, self._first_skipped = 0, None
            self._steps_feed_arguments = self._fed_arguments
        elif not self._is_for_another_model():
            self.count, self._passes_per_step = self.count + 1, self._passes
            self._skips_in_a_row += 1
            self._first_skipped = self._first_skipped or self.first_bad
        self._passes, self.first_bad, self._marker = 0, None, None

    def _is_for_another_model(self) -> bool:
        return self._fed_arguments and not self._steps_feed_arguments

    def stuck_since(self) -> Failure | None:
        """Return the first of the skipped steps, if there have been too many in a row."""
        return self._first_skipped if self._skips_in_a_row >= MAX_SKIPS else None

    def step_of_forward_pass(self) -> int:
        """Return the current step, although the skip of the last one may not have shown yet."""
        gradient = self._marked_gradient()
        if gradient is None or self._is_for_another_model():
            return self.count
        is_skipped = self._passes >= self._passes_per_step or read([total(gradient)]) == [0]
        return self.count + is_skipped
