"""Fixtures for the whole suite."""

from importlib.util import find_spec

import pytest

from pynative.replay import forget_plans

pytest.register_assert_rewrite("helpers")

# These need the test-torch extra. A folder named "torch" would pass for PyTorch where it is absent.
collect_ignore = [] if find_spec("torch") and find_spec("transformers") else ["pytorch"]


@pytest.fixture
def twice(request, monkeypatch):
    """Run the test's body with no plans, then again on the plans that the first run made."""
    body = request.node.obj

    def first_call_then_replay(**fixtures):
        forget_plans()
        body(**fixtures)
        try:
            body(**fixtures)
        except BaseException as error:
            error.add_note("The first call passed: this is the replay.")
            raise

    monkeypatch.setattr(request.node, "obj", first_call_then_replay)
