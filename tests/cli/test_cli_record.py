"""`pynative record` runs a script as Python does, and reports however it ends."""

import json
import os
import sys

import pytest
from subprocesses import run_python

CAST = "import pynative as pn\npn.ones(2, dtype=pn.int8) + pn.ones(2, dtype=pn.float64)\n"
SURROUNDINGS = """
import atexit, pickle, sys
import neighbour

class Point: ...

print(__name__, __file__, __spec__, __package__, sys.argv, sys.path, neighbour.NAME)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Point)), sys.argv, file=sys.stderr))
"""


def record(folder, source, *options):
    (folder / "train.py").write_text(source)
    return run_python("-m", "pynative", "record", *options, "train.py", cwd=folder)


def test_the_script_sees_what_python_would_show_it(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/neighbour.py").write_text("NAME = 'next door'")
    (tmp_path / "src/train.py").write_text(SURROUNDINGS)
    words = ["src/train.py", "--", "-o", "x.txt", "--help", "-1", "a b", ""]
    plain = run_python(*words, cwd=tmp_path)
    recorded = run_python("-m", "pynative", "record", *words, cwd=tmp_path)
    assert "next door" in plain.stdout
    assert recorded.stdout.startswith(plain.stdout)
    assert (recorded.returncode, recorded.stderr) == (0, plain.stderr)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("raise SystemExit", 0),
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no data')", 1),
        ("open('missing.txt')", 1),
        ("from signal import *; signal(SIGINT, default_int_handler); raise_signal(SIGINT)", 130),
        ("import io, sys; sys.stdout = io.StringIO()", 0),
    ],
)
@pytest.mark.slow
def test_it_reports_however_the_script_ends(ending, code, tmp_path):
    result = record(tmp_path, CAST + ending)
    assert result.returncode == code
    assert result.stdout.startswith("3 calls")
    assert "train.py:2" in result.stdout
    assert result.stderr == run_python("train.py", cwd=tmp_path).stderr


def test_a_syntax_error_is_the_scripts(tmp_path):
    result = record(tmp_path, "def (")
    assert (result.returncode, result.stderr) == (1, run_python("train.py", cwd=tmp_path).stderr)


def test_a_closed_stdout_sends_the_report_to_stderr(tmp_path):
    result = record(tmp_path, CAST + "import sys; sys.stdout.close()")
    assert result.returncode == 0
    assert result.stderr.startswith("3 calls")


def test_it_saves_where_it_was_asked_to_though_the_script_moves_and_fails(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    source = CAST + "import os; os.chdir('elsewhere'); raise SystemExit(3)"
    result = record(tmp_path, source, "-o", "calls.json")
    assert (result.returncode, result.stdout) == (3, "")
    events = json.loads((tmp_path / "calls.json").read_text())["traceEvents"]
    assert "add" in [event["name"] for event in events]


def test_a_failed_save_prints_the_report(tmp_path):
    (tmp_path / "out").mkdir()
    result = record(tmp_path, CAST + "import os; os.rmdir('out')", "-o", "out/calls.html")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stdout.startswith("3 calls")


def test_the_limit_is_stated(tmp_path):
    assert "Dropped 2 calls" in record(tmp_path, CAST, "--limit", "1", "-o", "calls.html").stderr


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (["-o", "calls.txt"], ".html, .json or .safetensors"),
        (["-o", "nowhere/calls.html"], "no folder nowhere"),
        (["-o", "folder.html"], "not a regular file"),
        (["--limit", "-1"], "0 or more"),
        (["trian.py"], "Did you mean 'train.py'?"),
    ],
)
def test_a_bad_command_line_runs_nothing(options, hint, tmp_path):
    (tmp_path / "folder.html").mkdir()
    result = record(tmp_path, "print('ran')", *options)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert hint in result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize(("command", "words"), [("record", "ones"), ("audit", "Inconclusive.")])
def test_a_forked_child_gets_no_report(command, words, tmp_path):
    code = "import os, sys, pynative as pn\npn.ones(1)\n"
    (tmp_path / "forks.py").write_text(f"{code}os.wait() if os.fork() else sys.exit(0)")
    result = run_python("-W", "ignore", "-m", "pynative", command, "forks.py", cwd=tmp_path)
    assert result.stdout.count(words) == 1, result.stdout + result.stderr


THREADS = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
import pynative as pn

pool = ThreadPoolExecutor(1)  # It is never shut down, so its worker stays idle.
pool.submit(pn.tanh, 1.0).result()
threading.Thread(target=lambda: (time.sleep(0.2), pn.cosh(1.0))).start()  # Nobody joins it.
"""


def test_it_records_the_scripts_threads_until_they_end(tmp_path):
    result = record(tmp_path, THREADS)
    assert (result.returncode, result.stderr) == (0, "")
    assert [line.split()[1] for line in result.stdout.splitlines()[2:4]] == ["tanh", "cosh"]


INTERRUPTED_WHILE_WAITING = """
import signal, threading, time
import pynative as pn

def interrupt(main=threading.main_thread()):
    main.join()
    time.sleep(0.2)
    signal.pthread_kill(main.ident, signal.SIGINT)
    time.sleep(0.2)

pn.tanh(1.0)
threading.Thread(target=interrupt).start()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no pthread_kill.")
def test_ctrl_c_during_the_wait_for_threads_still_gives_the_report(tmp_path):
    result = record(tmp_path, INTERRUPTED_WHILE_WAITING)
    assert result.returncode == 130
    assert "tanh" in result.stdout
