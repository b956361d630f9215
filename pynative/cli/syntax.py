"""The parser of specs, literals and ``name=value``. Nothing is ever evaluated.

call   = value* (name "=" value)*
value  = spec | word | number | string | slice | "..." | "[" values "]" | "(" values ")"
spec   = dtype "[" (sizes | "...") "]" ["@" format]
format = name ["(" name "=" int, ... ")"]
"""

import ast
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import attrs

from ops.errors import shown
from ops.formats import as_format
from ops.layouts import Layout
from ops.spec import TensorSpec
from pynative.cli.names import DTYPE_NAMES, dtype_named
from pynative.cli.usage import UsageError, unknown

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?P<slice>(?:-?\d+)?:(?:-?\d+)?(?::(?:-?\d+)?)?)
      | (?P<number>[-+]?\.?\d[\w.]*(?:[-+][\w.]+)* | [-+](?:inf|nan)\b)
      | (?P<word>[^\W\d]\w*)
      | (?P<string>'(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*")
      | (?P<mark>\.\.\. | \S)""",
    re.VERBOSE | re.IGNORECASE,
)
_MAX_DEPTH = 64


@attrs.frozen
class Word:
    """A bare word. Its parameter decides whether the word is a dtype, a constant or text."""

    text: str


class _Token(NamedTuple):
    kind: str | None
    text: str
    start: int


def parse_call(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Parse the positional and the named arguments of a call."""
    reader = _Reader(text)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    while reader.peek().kind:
        if reader.peek().kind == "word" and reader.peek(1).text == "=":
            name = reader.take().text
            if name in kwargs:
                raise UsageError(f"{name} is given twice. Drop one.")
            reader.take()
            kwargs[name] = reader.value()
        elif kwargs and reader.peek().text != ",":
            raise reader.expected("name=value, since positional arguments come first")
        else:
            args.append(reader.value())
    return args, kwargs


def parse_shape(text: str) -> tuple[int, ...]:
    """Parse a fully known shape: ``2,3``, ``[2, 3]``, ``(2, 3)``, ``2x3`` or ``2 3``."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()"):
        inner = inner[1:-1].strip()
    sizes = re.split(r"\s*[,xX]\s*|\s+", inner.removesuffix(",").strip()) if inner else []
    if not text.strip() or not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise UsageError(f"{shown(text)} is not a shape. Give every size, as in 2,3,224,224.")
    return tuple(map(int, sizes))


def parse_layout(text: str) -> Layout:
    """Parse a format with its settings, such as ``NHWC`` or ``FRACTAL_Z(groups=2)``."""
    reader = _Reader(text)
    layout = reader.layout()
    if reader.peek().kind:
        raise reader.expected("nothing after the format")
    return layout


class _Reader:
    """A recursive-descent parser, with a method for each rule of the grammar."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [_Token(m.lastgroup, m[0], m.start()) for m in _TOKEN.finditer(text)]
        self.position = 0

    def peek(self, ahead: int = 0) -> _Token:
        at = self.position + ahead
        return self.tokens[at] if at < len(self.tokens) else _Token(None, "", len(self.text))

    def take(self) -> _Token:
        self.position += 1
        return self.peek(-1)

    def skip(self, mark: str) -> bool:
        """Take the next token if it is ``mark``."""
        return self.peek().text == mark and bool(self.take())

    def expected(self, what: str) -> UsageError:
        token = self.peek()
        before = self.text[: token.start].strip()
        place = f" after {shown(before[-24:])}" if before else ""
        found = f"found {shown(token.text)}" if token.kind else "nothing follows"
        return UsageError(f"expected {what}{place}, but {found}.")

    def value(self, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise UsageError(f"brackets nest at most {_MAX_DEPTH} deep.")
        token, following = self.peek(), self.peek(1)
        if token.kind == "word":
            # `int8 [2]` is a spec that a space has split, and `NHWC [2]` is two values.
            touches = following.start == token.start + len(token.text)
            if following.text == "[" and (touches or token.text.lower() in DTYPE_NAMES):
                return self.spec()
            return Word(self.take().text)
        if token.kind in _LITERALS:
            return self.literal()
        if self.skip("..."):
            return ...
        if self.skip("["):
            return self.items(lambda: self.value(depth + 1), "]")
        if self.skip("("):
            values = self.items(lambda: self.value(depth + 1), ")")
            return values[0] if len(values) == 1 and self.peek(-2).text != "," else tuple(values)
        raise self.expected("a value such as float32[2,3], 1.5 or (0,1)")

    def items(self, item: Callable[[], T], closing: str) -> list[T]:
        values = []
        while not self.skip(closing):
            values.append(item())
            if not self.skip(",") and self.peek().text != closing:
                raise self.expected(f"',' or '{closing}'")
        return values

    def literal(self) -> Any:
        kind, text, _ = self.take()
        try:
            return _LITERALS[kind](text)
        except (ValueError, SyntaxError):
            raise UsageError(f"{shown(text)} is not a {kind} as Python writes one.") from None

    def spec(self) -> TensorSpec:
        dtype = dtype_named(self.take().text)
        self.take()
        shape = None if self.skip("...") else self.items(self.size, "]")
        if shape is None and not self.skip("]"):
            raise self.expected("']'")
        if not self.skip("@"):
            return TensorSpec(shape, dtype)
        layout = self.layout()
        return TensorSpec(shape, dtype, layout.format, layout.c0, layout.groups)

    def size(self) -> int | None:
        if self.peek().text.lower() in ("?", "-1", "none"):
            self.take()
            return None
        return self.count("a size or '?'")

    def count(self, what: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", self.peek().text):
            raise self.expected(what)
        return int(self.take().text)

    def layout(self) -> Layout:
        if self.peek().kind != "word":
            raise self.expected("a format such as NHWC or FRACTAL_NZ")
        format = as_format(self.take().text)
        # A tuple may follow as the next argument.
        has_settings = self.peek(2).text == "=" and self.skip("(")
        return Layout(format, **dict(self.items(self.setting, ")") if has_settings else ()))

    def setting(self) -> tuple[str, int]:
        name = self.take().text.lower()
        if name not in ("c0", "groups"):
            raise unknown(name, "a setting of a format", ("c0", "groups"))
        if not self.skip("="):
            raise self.expected("'='")
        return name, self.count("a whole number")


def _number(text: str) -> complex:
    if text.lower().endswith("j"):
        return complex(text)
    is_float = re.search(r"[.e]|inf|nan", text.lower()) and "x" not in text.lower()
    return float(text) if is_float else int(text, 0)


def _string(text: str) -> Any:
    with warnings.catch_warnings(action="error"):  # A bad escape is then a SyntaxError.
        return ast.literal_eval(text)


def _slice(text: str) -> slice:
    return slice(*(int(end) if end else None for end in text.split(":")))


_LITERALS: dict[str | None, Callable[[str], Any]] = {
    "number": _number,
    "string": _string,
    "slice": _slice,
}
