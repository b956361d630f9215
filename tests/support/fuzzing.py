"""Wrong values of every kind, at every parameter of every built-in op.

`python tests/support/fuzzing.py` tries them all and prints each fault; with a number, it tries
that many for each parameter. It caps its own memory and the time of a call, so run it as a process.
"""

import decimal
import fractions
import functools
import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
from samples import SAMPLES, split_sample

import ops
import pynative as pn

MEMORY = 2**28
SECONDS = 2.0


def nested(depth, value=1):
    for _ in range(depth):
        value = [value]
    return value


def containing_itself(*before):
    value = [*before]
    value += [value, value]
    return value


def doubled(times):
    """A few lists that stand for 2**times numbers."""
    value = 1
    for _ in range(times):
        value = [value, value]
    return value


def spread(*shape, dtype="float32"):
    """A tensor of any size that takes no memory."""
    return pn.asarray(np.broadcast_to(np.ones((), dtype), shape))


# As source, so that each call gets a fresh value and a fault is printed as its own repro.
WRONG = """
0; 1; -1; 3; -7; 65; True; 2**31; 2**40; -2**40; 2**62; 2**63 - 1; -2**63; 2**63; 2**64; 10**400
-10**400; 10**5000; 0.0; -0.0; 0.5; -1.5; 1e308; 5e-324; np.nan; np.inf; -np.inf; 1j
complex(np.nan, np.inf); fractions.Fraction(1, 3); decimal.Decimal(2)
""; "x"; "float32"; "same"; "\\0"; "\\ud800"; "->"; "x" * 10**4; b"ab"; bytearray(2)
None; ...; NotImplemented; object(); object; int; np.ndarray; pn.Tensor; len; np; pn.add
slice(None); slice(0, 2, 0); slice("a"); slice(0.5); slice(-10**400, 10**400, 10**400)
(); []; [[]]; {}; {1}; {"a": 1}; (None,); [None]; ["a"]; (0, 0); (1, 1); (-1, -1); (0.5, 1)
(True, False); (2**40, 2**40); (2**62, 0); (0, 2**63); (2**62, 2**62, 0); (1, 10**5000); (-2**63, 1)
((2**40, 0), (0, 2**40)); [10**400, 0.5]; [np.nan, 1]; [1, [2]]; [[1], 2]; [[1, 2], [3]]
(1,) * 64; (1,) * 65; (None,) * 65; nested(64); nested(65); nested(5000); [1, nested(5000)]
[nested(1), nested(5000)]; containing_itself(); containing_itself(1); containing_itself([1, 2, 3])
doubled(60); range(3); range(0); range(2**40); range(10**30); [range(2**40)] * 2
(each for each in [1]); iter([1]); [np.ones(2), np.ones(3)]; [np.ones(2), "a"]
[np.ones((1,) * 64)]; [spread(2**40)] * 2; [spread(2**20, 2**20), [1]]
pn.float32; pn.bool; pn.Float(); np.float16; np.dtype("O"); np.dtype("U3"); pn.Format.FRACTAL_NZ
pn.TensorSpec((2, 3), "float32"); pn.TensorSpec(None, "int8"); [pn.TensorSpec((None,), "int8")]
np.int8(-128); np.uint64(2**64 - 1); np.float16("nan"); np.True_; np.longdouble(1); np.str_("a")
np.datetime64("2020"); np.timedelta64(1, "s"); np.void(b"a"); np.array(None); np.array(["a"])
np.array([1, "a"], object); np.zeros(2, "i4,f4"); np.zeros(2, "m8[s]"); np.ones(3, np.longdouble)
np.ones((2, 3), ">f4"); np.ma.ones(3); np.ma.masked; np.ones((2, 3)).view(np.matrix)
np.zeros(25, "u1")[1:].view("f4").reshape(2, 3); memoryview(b"abc"); np.array(2); np.array(0.5)
np.array([True, False]); np.array([-1, 2**62]); np.array([2**63, 1], "u8"); np.full((2, 3), 2**40)
np.full((2, 3), -128, "i1"); np.full((2, 3), np.nan); np.full((3, 3), np.inf, "f2")
np.zeros((3, 3)); np.ones((2, 3), "c8"); np.ones(0); np.ones(0, int); np.ones((0, 3))
np.ones((2, 0)); np.ones((0, 0)); np.ones((2, 0, 0, 0)); np.ones((1,) * 33); np.ones((1,) * 64)
np.ones((1,) * 64, int); np.ones((1,) * 64, bool); np.ones((2**40, 0))
pn.ones(()); pn.asarray(2); pn.Parameter(np.ones((2, 3), "f2"))
pn.to_format(pn.ones((2, 3)), "FRACTAL_NZ")
"""
WRONG = [each.strip() for line in WRONG.strip().splitlines() for each in line.split("; ")]
NAMES = globals() | {"decimal": decimal, "fractions": fractions}


class TooSlow(BaseException):
    pass


def _too_slow(*_):
    raise TooSlow


def cap():
    """Allow this process `MEMORY` more than it has, and let `fault_of` time a call."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, _too_slow)


def outcome(call):
    """What a call returns or raises, in `SECONDS` of the processor's time."""
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            return call()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, TooSlow) as error:
        return error


def fault_of(call):
    """What is wrong with the way a call ends, or None."""
    error = outcome(call)
    if not isinstance(error, BaseException):
        return None
    if not isinstance(error, pn.DispatchError):
        return f"raised {error!r:.150}"
    if not isinstance(error.__cause__, pn.DispatchError | MemoryError | None):
        return f"leaked {error.__cause__!r:.150}"
    if len(str(error)) > 2000:
        return f"has a message of {len(str(error))} characters"
    if isinstance(unprintable := outcome(lambda: str(error.run_info)), BaseException):
        return f"has a run-info that raises {unprintable!r:.150}"
    return None


def calls(name):
    """Each sample of an op, as a value for each parameter that it gives."""
    op = ops.get_op_def(name)
    for sample in SAMPLES[name]:
        args, kwargs = split_sample(sample)
        bound = op.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        yield op, bound.arguments


def run(op, arguments, name=None, wrong=None):
    # Copies, because some ops write.
    values = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    if name:
        values[name] = (*values[name][:-1], wrong) if op.by_name[name].variadic else wrong
    args, kwargs = op.arrange(list(values.values()))
    return pn.run_op(op, *args, **kwargs)


def at_rank(value, rank):
    if isinstance(value, list | tuple):
        return type(value)(at_rank(each, rank) for each in value)
    return np.array(value, ndmin=rank) if isinstance(value, np.ndarray) else value


def faults(count, seed=0, names=SAMPLES):
    for name in names:
        choose = random.Random(f"{seed} {name}")
        samples = list(calls(name))
        for op, arguments in samples:
            run(op, arguments)  # So that the wrong values meet a plan.
            for rank in (33, 61, 64):  # NumPy's routines have several limits of their own.
                deeper = {name: at_rank(value, rank) for name, value in arguments.items()}
                if fault := fault_of(functools.partial(run, op, deeper)):
                    yield f"{name}, at rank {rank}: {fault}"
        for parameter in samples[0][1]:
            for source in choose.sample(WRONG, count or len(WRONG)):
                i = choose.randrange(len(samples))
                call = functools.partial(run, *samples[i], parameter, eval(source, NAMES))
                if fault := fault_of(call) or fault_of(call):  # A first call, then its replay.
                    yield f"{name}, sample {i}, {parameter}={source}: {fault}"


if __name__ == "__main__":
    warnings.simplefilter("error")
    cap()
    for each in faults(int(sys.argv[1]) if sys.argv[1:] else None, names=sys.argv[2:] or SAMPLES):
        print(each, flush=True)
