"""A real pdb, driven through the sessions that docs/debugging.md shows."""

import re

import pytest
from subprocesses import ROOT, run_python

PAGE = (ROOT / "docs" / "debugging.md").read_text(encoding="utf-8")
SCRIPT = re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1]
STEPPING, POST_MORTEM = re.findall(r"```pdb\n\$ .*?\n(.*?)```", PAGE, re.DOTALL)
PM = ("-m", "pdb", "-c", "continue")


def drive(tmp_path, script, commands, *options):
    (tmp_path / "model.py").write_text(script)
    typed = "".join(f"{command}\n" for command in commands)
    return run_python("-W", "ignore", *options, "model.py", cwd=tmp_path, typed=typed).stdout


@pytest.mark.parametrize(("session", "options"), [(STEPPING, ()), (POST_MORTEM, PM)])
def test_the_transcripts_are_what_pdb_prints(session, options, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0" if options else "")
    exchanges = [each.partition("\n") for each in session.split("(Pdb) ")[1:]]
    printed = drive(tmp_path, SCRIPT, [command for command, _, _ in exchanges], *options)
    for (command, _, shown), reply in zip(exchanges, printed.split("(Pdb) ")[1:], strict=False):
        assert not command.startswith("p ") or reply == shown
    assert printed.count("(Pdb) ") >= len(exchanges)


def test_a_condition_picks_the_call(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "")
    script = """
import pynative as pn
with pn.break_on(pn.add, stage="execute", when=lambda info: info.outputs[0].item() > 2):
    x = pn.ones(()) * 7
    for i in range(3):
        pn.ones(()) + i
"""
    printed = drive(tmp_path, script, ["p info.args[1], (info.outputs[0] + 1).item()", "c"])
    assert printed.count("(Pdb) ") == 2
    assert "(2, 4.0)" in printed


def test_the_prompt_has_pn_for_edits(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "")
    script = """
from pynative import break_on, ones
with break_on("sum", stage="signature_cast"):
    print("It is", ones(2).sum().dtype)
"""
    cast = "info.cast(info.operands[0], 'pdb', pn.float64, 'to try it')"
    assert "It is float64" in drive(tmp_path, script, [cast, "c"])


def test_post_mortem_reaches_the_run_info_of_a_replay(tmp_path):
    script = (
        "import pynative as pn\nx = pn.ones(1, dtype=pn.uint8)\nfor n in (1, 256):\n    x + n\n"
    )
    assert "('add', 256)" in drive(tmp_path, script, ["p info.op_name, info.args[1]", "q"], *PM)


def test_one_step_up_is_the_users_frame(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "")
    script = """
import pynative as pn
def layer(x, mine):
    return x.sum()
with pn.break_on("sum"):
    layer(pn.ones(2), 0)
"""
    commands = ["up", "p mine + 1000", "up", "p 'layer' in dir()", "down 2", "p info.op_name", "c"]
    replies = drive(tmp_path, script, commands).split("(Pdb) ")[1:]
    assert [replies[i] for i in (1, 3, 5)] == ["1000\n", "True\n", "'sum'\n"]


def test_ops_at_the_prompt_are_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "")
    script = """
import pynative as pn
x = pn.ones((2, 2))
with pn.record() as calls, pn.break_on("sum", stage="execute"):
    breakpoint()
    y = pn.sum(x)
print([call.op_name for call in calls], y.item())
"""
    commands = ["p x.T, x.real, x.sum()", "c", "info.result = info.result + 1", "c"]
    assert drive(tmp_path, script, commands).endswith("['sum'] 5.0\n")


@pytest.mark.parametrize(("command", "is_harmless"), [("p y, y.T", True), ("x[0] = y[0]", False)])
def test_an_audit_follows_the_debuggers_writes_alone(command, is_harmless, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "")
    script = """
import pynative as pn
def unused_overflow():
    x = pn.full(2, 300.0, dtype=pn.float16)
    y = x * x
    breakpoint()
    return x
print(pn.audit(unused_overflow).culprit is None)
"""
    assert drive(tmp_path, script, [command, "c"]).endswith(f"{is_harmless}\n")
