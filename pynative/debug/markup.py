"""What every HTML report shares: escaping, tables, and the frame of a self-contained page."""

import html
import json
from collections.abc import Container, Iterable, Sequence
from importlib import resources

# With this policy, the browser blocks any request that the page might make.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def encodable(value: str) -> str:
    """Return text that UTF-8 can encode. Lone surrogates, as in undecodable paths, are escaped."""
    return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()


def text(value: object) -> str:
    """Return any value as HTML text."""
    return html.escape(encodable(str(value)))


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, figures: Container[str] = ()
) -> str:
    """Return a table of text. The columns named in ``figures`` are aligned to the right."""
    styles = [f' style="text-align:{"right" if name in figures else "left"}"' for name in header]

    def line(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(styles, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{style}>{text(cell)}</{tag}>' for style, cell in pairs)}</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>\n{body}</tbody></table>"


def without_mathjax(fragment: str) -> str:
    """Enclose HTML, so that Jupyter does not typeset a name between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{fragment}</div>'


def asset(name: str) -> str:
    """Return the text of a file in ``assets/``."""
    return (resources.files("pynative.debug") / "assets" / name).read_text(encoding="utf-8")


def data_block(data: object) -> str:
    """Return the element ``#data``, which holds JSON for a page's script to read."""
    # With no "<" left, no string can close the element or open a comment in it.
    encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f'<script type="application/json" id="data">{encoded}</script>'


def document(
    title: str,
    body: str,
    *,
    format_name: str,
    version: int,
    styles: Sequence[str] = (),
    scripts: Sequence[str] = (),
) -> str:
    """Return a page around the HTML ``body``, with ``base.css`` and the named assets inlined."""
    css = "".join(map(asset, ("base.css", *styles)))
    js = "".join(f"<script>\n{asset(name)}</script>\n" for name in scripts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="format" content="{text(format_name)}">
<meta name="format-version" content="{version}">
<title>{text(title)}</title>
<style>
{css}</style>
</head>
<body>
<h1>{text(title)}</h1>
{body}
{js}</body>
</html>
"""
