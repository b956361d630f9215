"""debugpy, driven over its protocol as VS Code drives it: `pytest -m debugpy`.

The package is copied into a folder named site-packages, which makes it a library to debugpy.
"""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from subprocesses import ROOT

pytestmark = pytest.mark.debugpy

LIBRARY = "import pynative as pn\ndef double(x):\n    return x * 2\n"


class Session:
    """A client of the Debug Adapter Protocol, attached to one program."""

    def __init__(self, stream, program, source):
        self._stream, self._program, self._lines = stream, program, source.splitlines()
        self._numbers, self._unread = itertools.count(1), []

    def send(self, command, **arguments):
        number = next(self._numbers)
        message = {"seq": number, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(message).encode()
        self._stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._stream.flush()
        return number

    def receive(self, is_wanted):
        while not (found := [each for each in self._unread if is_wanted(each)]):
            size = int(self._stream.readline().split(b":")[1])
            self._stream.readline()
            self._unread.append(json.loads(self._stream.read(size)))
        self._unread.remove(found[0])
        return found[0]

    def ask(self, command, **arguments):
        number = self.send(command, **arguments)
        reply = self.receive(lambda message: message.get("request_seq") == number)
        if not reply["success"]:
            raise RuntimeError(reply["message"])
        return reply.get("body")

    def event(self, *names):
        return self.receive(lambda message: message.get("event") in names)

    def stop(self):
        """Wait for a stop. Return its file, its function and the text of its line."""
        event = self.event("stopped", "terminated")
        assert event["event"] == "stopped"
        self._thread = event["body"]["threadId"]
        top = self.ask("stackTrace", threadId=self._thread)["stackFrames"][0]
        self._frame, file = top["id"], Path(top["source"]["path"]).name
        line = self._lines[top["line"] - 1].strip() if file == "main.py" else None
        return file, top["name"], line

    def go(self, command="continue"):
        self.ask(command, threadId=self._thread)
        return self.stop()

    def finish(self):
        """Continue to the end, and return the line that the program printed."""
        self.ask("continue", threadId=self._thread)
        assert self.event("stopped", "terminated")["event"] == "terminated"
        assert self._program.wait(timeout=60) == 0
        return self._program.stdout.readline()  # debugpy's adapter keeps the pipe open.

    def evaluate(self, expression):
        return self.ask("evaluate", expression=expression, frameId=self._frame, context="repl")[
            "result"
        ]

    def pane(self, *path):
        """The local variables as the pane shows them, or the members of the one at this path."""
        parent = self.ask("scopes", frameId=self._frame)["scopes"][0]
        for name in (*path, None):
            members = self.ask("variables", variablesReference=parent["variablesReference"])
            by_name = {each["name"]: each for each in members["variables"]}
            parent = by_name.get(name)
        return {name: each["value"] for name, each in by_name.items()}


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    pytest.importorskip("debugpy")
    folder = tmp_path_factory.mktemp("lib") / "site-packages"
    for package in ("pynative", "ops"):
        shutil.copytree(ROOT / package, folder / package)
    (folder / "some_library.py").write_text(LIBRARY)
    return folder


def connect(port):
    for _ in range(600):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), timeout=60)
        time.sleep(0.1)
    raise TimeoutError("debugpy does not listen.")


@pytest.fixture
def debug(site_packages, tmp_path):
    def start(source, just_my_code=True, breakpoints=()):
        source = f"import pynative as pn{source}"
        (tmp_path / "main.py").write_text(source)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        listen = ["-m", "debugpy", "--listen", f"127.0.0.1:{port}", "--wait-for-client"]
        env = os.environ | {"PYTHONPATH": str(site_packages)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-X", "frozen_modules=off", *listen, "main.py"]
        program = stack.enter_context(
            subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(program.kill)
        link = stack.enter_context(connect(port))
        session = Session(stack.enter_context(link.makefile("rwb")), program, source)
        session.ask("initialize", adapterID="test", pathFormat="path")
        session.send("attach", justMyCode=just_my_code)
        session.event("initialized")
        file = {"path": str(tmp_path / "main.py")}
        session.ask("setBreakpoints", source=file, breakpoints=breakpoints)
        session.ask("configurationDone")
        return session

    with contextlib.ExitStack() as stack:
        yield start


LAYERS = """
def layer(x, mine):
    y = pn.exp(x)
    return y, mine
with pn.break_on("exp"):
    first = layer(pn.zeros(2, dtype=pn.int8), 1)
    second = layer(pn.zeros(3), 2)
    third = pn.exp(pn.zeros(1))
print(first[1], second[1], "info" in globals(), "site-packages" in pn.__file__)
"""


@pytest.mark.parametrize("just_my_code", [True, False])
def test_it_stops_in_the_users_frame_with_the_run_info_in_view(debug, just_my_code):
    session = debug(LAYERS, just_my_code)
    assert session.stop() == ("main.py", "layer", "y = pn.exp(x)")
    variables = session.pane()
    assert variables.keys() == {"x", "mine", "info"}
    assert variables["info"].startswith("exp at main.py:3\n  x   int8[2]  -> float32")
    assert session.pane("info")["stage"] == "'predict'"
    assert session.evaluate("layer(x, mine + 40)[1]") == "41"  # This does not stop again.
    session.evaluate("mine = 7")
    assert session.go() == ("main.py", "layer", "y = pn.exp(x)")
    assert session.evaluate("info.inputs, mine") == "((float32[3],), 2)"
    assert session.go("next") == ("main.py", "layer", "return y, mine")
    assert session.go() == ("main.py", "<module>", "third = pn.exp(pn.zeros(1))")
    assert session.evaluate("info.location.line") == "8"
    assert session.finish() == "7 2 False True\n"


def test_the_users_own_info_is_left_alone(debug):
    source = """
def later():
    pn.exp(0.0)
    info = "local"
    return info
with pn.break_on("exp"):
    later()
    info = info_ = "global"
    print(pn.exp(0.0).item(), info, info_)
    pn.exp(1.0)"""
    session = debug(source)
    session.stop()
    assert session.pane().keys() == {"info_"}
    session.go()
    assert session.evaluate("info, info_, info__.op_name") == "('global', 'global', 'exp')"
    assert session.go() == ("main.py", "<module>", "pn.exp(1.0)")  # The last statement.
    assert session.finish() == "1.0 global global\n"


def test_edits_at_the_console_take_effect(debug):
    source = """
x = pn.full((1, 2), 300.0)
with pn.autocast(pn.float16), pn.break_on("matmul", stage="signature_cast"):
    product = x @ x.T
with pn.break_on("sum"):
    total = pn.sum(x)
with pn.break_on("exp", stage="execute"):
    print(product.tolist(), total.tolist(), pn.exp(x).tolist())
"""
    session = debug(source)
    session.stop()
    session.evaluate('info.cast(info.operands[0], "debugger", pn.float32, "by hand")')
    session.go()
    with pytest.raises(RuntimeError, match="cannot cast x after predict"):
        session.evaluate('info.cast(info.operands[0], "debugger", pn.float64, "by hand")')
    session.evaluate('info.attrs["axis"] = 1')
    session.go()
    session.evaluate("info.result = x + 1")
    assert session.finish() == "[[180000.0]] [600.0] [[301.0, 301.0]]\n"


def test_threads_libraries_and_backward_passes(debug):
    source = """
import asyncio, threading, some_library
def work():
    with pn.break_on("exp"):
        pn.exp(0.0)
thread = threading.Thread(target=work)
thread.start()
thread.join()
with pn.break_on("multiply"):
    some_library.double(pn.ones(2))
    asyncio.run(asyncio.to_thread(some_library.double, pn.ones(3)))
def loss(x):
    return pn.sum(pn.sin(x))
with pn.break_on("cos"):
    print(pn.grad(loss)(pn.zeros(1)).tolist())
"""
    session = debug(source)
    assert session.stop() == ("main.py", "work", "pn.exp(0.0)")
    assert session.evaluate("info.op_name") == "'exp'"
    assert session.go() == ("main.py", "<module>", "some_library.double(pn.ones(2))")
    assert session.evaluate("info.inputs[0]") == "float32[2]"
    assert session.go()[0] == "break_on"  # No frame of this thread is the user's.
    assert session.pane()["info"].startswith("multiply at some_library.py:3\n  x1  float32[3]")
    assert session.go() == ("main.py", "<module>", "print(pn.grad(loss)(pn.zeros(1)).tolist())")
    assert session.evaluate("info.op_grad_info.op_name, info.location.line") == "('sin', 13)"
    assert session.finish() == "[1.0]\n"


def test_no_tool_sees_what_the_debugger_evaluates(debug):
    source = """
class Model:
    def __repr__(self):
        return f"Model({pn.sum(x).item()})"
def run(x, model):
    y = pn.exp(x)
    y = pn.sin(y)
    y = pn.cos(y)
    return pn.tanh(y)
x, seen = pn.ones((2, 2)), set()
with pn.record() as calls, pn.observe(lambda info: seen.add(info.op_name)):
    with pn.break_on("real"), pn.break_on("tanh"):
        run(x, Model())
print(*[call.op_name for call in calls], sorted(seen))
"""
    breakpoints = [
        {"line": 6},
        {"line": 7, "condition": "pn.max(y) < 0"},
        {"line": 8, "logMessage": "{pn.min(y)}"},
    ]
    session = debug(source, breakpoints=breakpoints)
    for line in ("y = pn.exp(x)", "return pn.tanh(y)"):
        assert (session.stop() if "exp" in line else session.go())[2] == line
        assert session.pane()["model"] == "Model(4.0)"
        assert session.pane("x").keys() >= {"T", "mT", "real", "imag"}
        session.evaluate("with pn.record() as own: x + x")
        assert session.evaluate("len(own)") == "1"
    assert session.finish() == "exp sin cos tanh ['cos', 'exp', 'sin', 'tanh']\n"
