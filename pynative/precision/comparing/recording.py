"""``pn.record(values=True)``: a recording that can also be saved for ``compare``."""

import os
import sys
from typing import Any

from ops.errors import DispatchValueError
from ops.op_def import AnyOp
from pynative.call_site import caller
from pynative.context import Call, Frame, Interceptor, Proceed
from pynative.debug.recording import Recorder, Recording
from pynative.precision.comparing.results import finish_run
from pynative.precision.comparing.run_file import write_run
from pynative.precision.comparing.runs import FAILED, Run
from pynative.precision.comparing.tracer import Tracer
from pynative.tensor import READ


class _RecordingTracer(Tracer):
    """A frame has one interceptor, so the tracer passes each call on to the recording's own."""

    def __init__(self, inner: Interceptor) -> None:
        super().__init__()
        self._inner, self._location, self._outer_error = inner, caller(), sys.exception()
        self._run: Run | None = None

    def intercepts(self, op: AnyOp) -> bool:
        return True

    def call(self, call: Call, proceed: Proceed) -> Any:
        if call.op is READ:
            return super().call(call, proceed)
        return super().call(call, lambda call: self._inner.call(call, proceed))

    def finish(self) -> None:
        if self._run is None:
            if sys.exception() is not self._outer_error:
                self.gaps[FAILED] = None
            self._run = self.run()
        self.close()

    def run(self) -> Run:
        return self._run or self.untraced(finish_run, self, None, self._location)

    def save(self, path: str | os.PathLike[str]) -> None:
        run = self.run()
        if not any(each.real for each in run.results):
            raise DispatchValueError(
                "save: no op of this recording computed floats from data, so there is nothing to "
                "compare. PyTorch's ops are seen only inside pn.torch.wrap, or with --torch."
            )
        write_run(run, path)


class ValueRecorder(Recorder):
    """The scope behind ``pn.record(values=True)``."""

    def _open(self, frame: Frame) -> Recording:
        recording = super()._open(frame)
        assert frame.interceptor is not None
        frame.interceptor = self._tracer = tracer = _RecordingTracer(frame.interceptor)
        frame.cleanups.append(tracer.finish)
        recording._save_values = tracer.save
        return recording

    def note_failure(self) -> None:
        """Note that the script which the open block runs has failed."""
        self._tracer.gaps[FAILED] = None
