"""The parser of specs and literals."""

import random

import pytest

import ops
import pynative as pn
from pynative.cli import main
from pynative.cli.syntax import parse_call, parse_shape
from pynative.cli.usage import UsageError

SPELLINGS = {
    pn.float16: ["float16", "f16", "fp16", "half"],
    pn.bfloat16: ["bfloat16", "bf16"],
    pn.float64: ["float64", "f64", "fp64", "double"],
    pn.int8: ["int8", "i8"],
    pn.uint64: ["uint64", "u64"],
    pn.complex64: ["complex64", "c64"],
    pn.bool: ["bool"],
}
PIECES = [
    *"[[]](),,,=?@:-+.'\"\\ \n\0é٣²",
    *["f16", "int8", "f32[2,3]", "i64[2]", "bool[?]", "u8[...]", "f16[2,3,4,5]@NC1HWC0", "..."],
    *["0", "1", "-1", "2.5", "1e999", "2j", "0x", "9" * 30, "9" * 5000, "1:", "::0", "nan"],
    *["None", "true", "axis=", "dtype=", "shape=", "c0=", "FRACTAL_Z", "'a'", "(0,1)", "[]"],
]


def test_a_spec_survives_spaces_and_letter_case():
    rng = random.Random(0)
    for _ in range(500):
        dtype = rng.choice(list(SPELLINGS))
        shape = [rng.choice([None, 0, 1, 7, 4096]) for _ in range(rng.randrange(5))]
        name = "".join(rng.choice([c, c.upper()]) for c in rng.choice(SPELLINGS[dtype]))
        sizes = " , ".join("?" if size is None else str(size) for size in shape).split()
        text = "".join(part + " " * rng.randrange(3) for part in [name, "[", *sizes, "]"])
        assert parse_call(text) == ([pn.TensorSpec(shape, dtype)], {}), text


@pytest.mark.parametrize(
    "value",
    [0, -7, 2**70, 1.0, -1e-07, 2j, 1 - 2.5j, "a b", "it's \"\n", (), (1,), [[1, 2.0], []], ...],
    ids=repr,
)
def test_a_literal_reads_as_in_python(value):
    text = "..." if value is ... else repr(value)
    assert repr(parse_call(f"{text} x={text}")) == repr(([value], {"x": value}))


@pytest.mark.parametrize("text", ["2,3", "[2, 3]", "(2,3,)", "2x3", " 2 3 "])
def test_shapes(text):
    assert parse_shape(text) == (2, 3)


@pytest.mark.parametrize("text", ["", "2,,3", "2,?", "-1", "2.0", "[2,3"])
def test_what_is_no_shape(text):
    with pytest.raises(UsageError, match="not a shape"):
        parse_shape(text)


@pytest.mark.parametrize("text", ["1+1", "2*3", "[" * 5000, "f32[2.5]", "f32[-2]", "f32[2 3]"])
def test_what_is_no_value(text):
    with pytest.raises(UsageError):
        parse_call(text)


@pytest.mark.parametrize("seed", range(3))
def test_any_text_is_explained_or_refused_in_one_line(seed, capsys):
    rng, codes = random.Random(seed), set()
    names = [name for name in ops.list_ops() if ops.get_op_def(name).builtin]
    for _ in range(500):
        pieces = rng.choice([PIECES, [each for each in PIECES if len(each) > 1]])
        text = rng.choice(["", " "]).join(rng.choices(pieces, k=rng.randint(1, 4)))
        code = main(["explain", rng.choice(names), f" {text}", *rng.choice([[], ["--json"]])])
        out, err = capsys.readouterr()
        assert (code, bool(out), len(err.splitlines())) in [(0, True, 0), (2, False, 1)], text
        codes.add(code)
    assert codes == {0, 2}
