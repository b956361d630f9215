"""Recordings as a Chrome trace, as a page and in a notebook."""

import itertools
import json
import re
import tempfile
import threading
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import this_line

import ops
import pynative as pn
from pynative.debug.trace import timeline

MARKUP = ["<script>", "</script>", "<!--<script>", '"><img src=x>', "&amp;", "</td></table>"]


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts, self.data = [], [], [], None
        self.feed(source.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.append(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text)
        if self.data is None and self.attributes and self.attributes[-1].get("id") == "data":
            self.data = json.loads(text)


def saved(calls, suffix):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"calls{suffix}"
        calls.save(path)
        return path.read_text(encoding="utf-8")


def events(calls, category):
    trace = json.loads(saved(calls, ".json"), parse_constant=pytest.fail)
    return [event for event in trace["traceEvents"] if event.get("cat") == category]


def adds(count=1, scope="s", **options):
    x, y = pn.ones(3, dtype=pn.int8), pn.ones(3, dtype=pn.float32)
    with pn.record(**options) as calls, pn.scope(scope):
        for _ in range(count):
            x + y
    return calls


def named(name):
    """A call that casts, whose op, scope and file all have this name."""
    definition = ops.OpDef(name=name, args=(ops.Arg("x", ops.Input()),), kernel=lambda x: x)
    calls = adds(scope=name)
    calls[0].op_def = definition
    calls[0].location = calls[0].location._replace(file=name)
    return calls


def spans(*calls):
    """The timeline of calls given as (scope, start, end)."""
    fakes = [SimpleNamespace(scope=s, started=a, duration=b - a, thread=1) for s, a, b in calls]
    (own,) = timeline(fakes).values()
    return [(s.scope if s.call is None else s.call, s.start, s.end, s.depth) for s in own]


def test_a_call_is_a_complete_event_in_microseconds():
    calls = adds(2)
    first, second = events(calls, "op")
    assert (first["name"], first["ph"], first["ts"]) == ("add", "X", 0)
    assert second["ts"] == pytest.approx((calls[1].started - calls[0].started) / 1000, abs=1e-3)
    assert second["dur"] == pytest.approx(calls[1].duration / 1000, abs=1e-3)
    assert first["args"]["location"].startswith(f"{__file__}:")
    assert first["args"]["outputs"] == "float32[3]"
    assert first["args"]["casts"][0].startswith("x1: int8 -> float32 (signature_cast: ")


def test_a_scope_spans_its_consecutive_calls():
    assert spans(("a.b", 100, 101), ("a", 102, 103), ("", 104, 105), ("a", 106, 107)) == [
        ("a", 0, 3, 0),
        ("a.b", 0, 1, 1),
        (0, 0, 1, 2),
        (1, 2, 3, 1),
        (2, 4, 5, 0),
        ("a", 6, 7, 0),
        (3, 6, 7, 1),
    ]


def test_a_scope_opened_in_a_kernel_ends_inside_its_call():
    assert spans(("a.k", 1, 2), ("a", 0, 3), ("a.k", 4, 5)) == [
        ("a", 0, 5, 0),
        (1, 0, 3, 1),
        ("a.k", 1, 2, 2),
        (0, 1, 2, 3),
        ("a.k", 4, 5, 1),
        (2, 4, 5, 2),
    ]


def test_spans_never_cross():
    for scopes in itertools.product(["", "a", "a.b", "ab", "a..b"], repeat=4):
        times = [(1, 2), (3, 4), (0, 5), (6, 7)]
        found = spans(*((scope, *time) for scope, time in zip(scopes, times, strict=True)))
        for (_, _, end, depth), (_, start, later_end, deeper) in itertools.combinations(found, 2):
            assert end <= start or (later_end <= end and deeper > depth), scopes


def test_each_thread_has_its_own_track():
    calls = adds(3)
    calls[1].thread = threading.get_ident() + 1
    assert [event["tid"] for event in events(calls, "op")] == [1, 1, 2]
    assert [event["tid"] for event in events(calls, "scope")] == [1, 2]


def test_both_files_name_their_format(tmp_path):
    for name in ("calls.json", "calls.html"):
        adds().save(tmp_path / name)
    about = json.loads((tmp_path / "calls.json").read_bytes())["otherData"]
    assert (about["format"], about["version"]) == ("pynative-trace", 1)
    page = Parsed((tmp_path / "calls.html").read_text(encoding="utf-8"))
    assert {"name": "format", "content": "pynative-recording"} in page.attributes
    assert {"name": "format-version", "content": "1"} in page.attributes


def test_the_page_refers_to_nothing_outside_itself():
    source = saved(adds(), ".html")
    assert not any({"src", "href"} & set(each) for each in Parsed(source).attributes)
    assert not re.search(r"https?:|url\(|@import", source)
    headers = {each.get("http-equiv"): each.get("content") for each in Parsed(source).attributes}
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_the_page_stores_a_repeated_call_once_with_its_reasons():
    calls = adds(50)
    page = Parsed(saved(calls, ".html"))
    (kind,) = page.data["kinds"]
    assert len(page.data["calls"]) == 50
    assert calls[0].casts[0].reason in kind[-1]
    assert "50 calls, 50 implicit casts" in page.texts


@pytest.mark.parametrize("name", MARKUP)
def test_names_stay_text(name):
    calls, plain = named(name), named("plain")
    page, fragment = Parsed(saved(calls, ".html")), Parsed(calls._repr_html_())
    assert page.tags == Parsed(saved(plain, ".html")).tags
    assert fragment.tags == Parsed(plain._repr_html_()).tags
    assert page.data["kinds"][0][:2] == [name, name]
    assert name in page.texts
    assert name in fragment.texts
    assert events(calls, "op")[0]["name"] == events(calls, "scope")[0]["name"] == name


def test_lone_surrogates_are_spelled_out():
    calls, spelled = named("é😀\udc80"), "é😀\\udc80"
    assert events(calls, "scope")[0]["name"] == spelled
    assert spelled in Parsed(calls._repr_html_()).texts
    for data in (json.loads(saved(calls, ".json")), Parsed(saved(calls, ".html")).data):
        assert "\udc80" not in json.dumps(data, ensure_ascii=False)


def test_an_empty_recording():
    calls = adds(0)
    assert events(calls, "op") == []
    data = Parsed(saved(calls, ".html")).data
    assert data == {"kinds": [], "keys": [], "calls": [], "threads": {}}
    assert "0 calls" in calls._repr_html_()


def test_every_form_says_what_was_dropped():
    calls = adds(5, limit=2)
    assert calls.dropped_note
    assert json.loads(saved(calls, ".json"))["otherData"]["dropped"] == calls.dropped_note
    assert calls.dropped_note in Parsed(saved(calls, ".html")).texts
    assert calls.dropped_note in Parsed(calls._repr_html_()).texts


def test_the_notebook_fragment_is_bounded_and_has_no_script():
    source = adds(1000, scope="s" * 10_000)._repr_html_()
    fragment = Parsed(source)
    assert len(source) < 15_000
    assert not {"script", "style"} & set(fragment.tags)
    assert {"0", "9", "990", "999"} <= set(fragment.texts)
    assert "10" not in fragment.texts


def test_in_a_trace_no_op_ends_after_its_scope(tmp_path):
    x = pn.ones(1)
    with pn.record() as calls:
        for i in range(400):
            with pn.scope("ab"[i // 2 % 2]):
                x + x
    calls.save(tmp_path / "trace.json")
    end = None
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event.get("cat") == "scope":
            end = event["ts"] + event["dur"]
        elif event.get("cat") == "op":
            assert event["ts"] + event["dur"] <= end


def test_the_summary_names_the_line_where_a_float64_began():
    x, stray = pn.ones(2), pn.ones(2, dtype=pn.float64)
    with pn.record() as calls:
        promoted, first = x + stray, this_line()
        asked, second = x.astype(pn.float64), this_line()
        with pn.scope("later"):
            pn.tanh(promoted) * x
            asked - x
            y = pn.maximum(asked * promoted, x)
        x + pn.ones(2, dtype=pn.int8)
    name = Path(__file__).name
    notes = [f"upcast to float64; it began at {name}:{line}" for line in (first, second, first)]
    assert calls.why(y).location.line == first
    for source in (saved(calls, ".html"), calls._repr_html_()):
        shown = [text for text in Parsed(source).texts if text.startswith("upcast")]
        assert shown == ["upcast to float64; ◆ it began here", *notes]
    texts = Parsed(saved(calls.filter(scope="later"), ".html")).texts
    assert [text for text in texts if text.startswith("upcast")] == notes
    assert [text.partition(": ")[0] for text in texts if text.startswith("float64 began")] == [
        f"float64 began in add at {name}:{first}",
        f"float64 began in astype at {name}:{second}",
    ]


def test_the_page_lists_at_most_three_lines_where_a_float64_began():
    x, stray = pn.ones(2), pn.ones(2, dtype=pn.complex128)
    with pn.record() as calls:
        exec("x + stray\n" * 5, {"x": x, "stray": stray})
    texts = Parsed(saved(calls, ".html")).texts
    assert sum(text.startswith("float64 began") for text in texts) == 3
    assert "and on 2 more lines" in texts
