"""A real Jupyter kernel: `pytest -m notebook`."""

import os

import pytest
from subprocesses import ROOT

pytestmark = pytest.mark.notebook


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, code, typed=()):
        """What a cell prints, its prompts, and its result by media type."""
        typed, printed, prompts, result = iter(typed), [], [], {}

        def hear(message):
            printed.append(message["content"].get("text", ""))
            result.update(message["content"].get("data", {}))

        def answer(message):
            prompts.append(message["content"]["prompt"])
            self.client.input(next(typed))

        reply = self.client.execute_interactive(
            code, allow_stdin=True, output_hook=hear, stdin_hook=answer, timeout=60
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(printed), prompts, result


@pytest.fixture
def notebook(tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    env = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}
    env.pop("PYTHONBREAKPOINT", None)
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env=env)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=60)
        yield Notebook(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_break_on_gives_a_prompt_and_up_is_the_cell(notebook):
    notebook.run("import pynative as pn\ndef layer(x, mine=1041):\n    return pn.exp(x)")
    cell = "with pn.break_on('exp'):\n    y = layer(pn.zeros(2, dtype=pn.int8))\ny.tolist()"
    printed, prompts, result = notebook.run(cell, ["p info", "up", "p mine + 1", "c"])
    assert len(prompts) == 4
    assert "exp at Cell In[1], line 3\n  x   int8[2]  -> float32" in printed
    assert "1042" in printed
    assert result["text/plain"] == "[1.0, 1.0]"


def test_pythonbreakpoint_still_turns_it_off(notebook):
    notebook.run("import os, pynative as pn\nos.environ['PYTHONBREAKPOINT'] = '0'")
    _, prompts, result = notebook.run("with pn.break_on():\n    y = pn.ones(1)\ny.tolist()")
    assert (prompts, result["text/plain"]) == ([], "[1.0]")


def test_reports_name_the_cell_and_its_line(notebook, tmp_path):
    notebook.run("import pynative as pn")
    _, _, result = notebook.run("with pn.record() as calls:\n    pn.ones(1)\ncalls[0]")
    assert "ones at Cell In[2], line 2" in result["text/html"]
    assert "font-family:monospace;white-space:pre;" in result["text/html"]
    notebook.run(f"calls.save({str(tmp_path / 'trace.json')!r})")
    assert '"location":"Cell In[2], line 2"' in (tmp_path / "trace.json").read_text()
