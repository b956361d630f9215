"""Interleaved timing, and the other helpers that the benchmarks share.

Contenders take turns in short rounds, so that a change in the machine's load or clock falls on
all of them alike, and each is credited with its best round.
"""

import argparse
import importlib.util
import os
import platform
import sys
import timeit
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType


def interleaved(
    timers: Mapping[str, timeit.Timer], *, rounds: int = 40, round_seconds: float = 0.003
) -> dict[str, float]:
    """Seconds per call for each timer, in the best of `rounds` turns."""
    calls = {name: _calls_per_round(timer, round_seconds) for name, timer in timers.items()}
    best = dict.fromkeys(timers, float("inf"))
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            best[name] = min(best[name], timers[name].timeit(calls[name]) / calls[name])
        order.append(order.pop(0))  # Nobody always runs first.
    return best


def _calls_per_round(timer: timeit.Timer, seconds: float) -> int:
    timer.timeit(1)  # A first call fills caches, and would spoil the estimate.
    calls = 1
    while timer.timeit(calls) < seconds:
        calls *= 2
    return calls


def load_example(name: str) -> ModuleType:
    """A fresh copy of an example, with globals of its own."""
    folder = Path(__file__).parents[1] / "examples"
    sys.path.append(str(folder))
    spec = importlib.util.spec_from_file_location(f"{name}_example", folder / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def model_from_arguments(example: ModuleType, doc: str):
    """The example's model, or the one that `--model` names on the command line."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--model", default=example.DEFAULT_MODEL, help="a hub name or a folder")
    try:
        return example.load_model(parser.parse_args().model)
    except ValueError as error:
        parser.error(str(error))


def machine(*packages: str) -> str:
    """The hardware and versions that a figure belongs to."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu = next(names, platform.processor() or platform.machine())
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table with labels in the first column and figures in the rest."""
    first, *rest = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    return "\n".join(
        "| " + " | ".join([label.ljust(first), *map(str.rjust, figures, rest)]) + " |"
        for label, *figures in (header, rule, *rows)
    )
