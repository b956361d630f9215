"""The recording's page in a real browser: `pytest -m browser`."""

import shutil
from pathlib import Path

import pytest
from helpers import this_line
from scope_patterns import SCOPE_PATTERNS, in_scopes

import pynative as pn

pytestmark = pytest.mark.browser

SELECTED_PIXELS = """canvas => {
    const ink = getComputedStyle(document.body).color.match(/\\d+/g);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((_, i) => i % 4 == 0 && ink.every((c, k) => data[i + k] == c)).length;
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if shutil.which("chromium") is None:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    errors = []

    def open_page(calls, width=1280, theme="light"):
        calls.save(tmp_path / "calls.html")
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "calls.html").as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors


def column(page, number, query=None):
    if query is not None:
        page.fill("#filter", query)
    return page.locator(f".call td:nth-child({number})").all_text_contents()


def layers(count=3):
    """Each layer makes two products on one line. Both cast the weight, and one casts the input."""
    x, w = pn.ones((2, 2)), pn.Parameter(pn.ones((2, 2)), name="a_weight_with_a_long_name")
    with pn.record() as calls, pn.autocast(pn.float16):
        for i in range(count):
            with pn.scope(f"model.layers.{i}.mlp"):
                y, line = x @ w @ w, this_line()
                pn.relu(y)
    return calls, line


def test_scopes_match_as_in_python(show):
    page = show(in_scopes())
    for pattern, expected in SCOPE_PATTERNS.items():
        assert column(page, 3, f'scope:"{pattern}"') == expected, pattern


def test_ops_and_lines_match_as_people_write_them(show):
    calls, line = layers(1)
    page, file = show(calls), Path(__file__).name
    products = ["op:matmul", "op:MatMul", "OP: mat*", f"line:{line}", f"line:{file}:{line}"]
    for query in [*products, f"line:debug/{file} op:matmul", "matmul scope:"]:
        assert column(page, 1, query) == ["0", "1"], query
    for query in ["op:mul", f"line:{line // 10}", f"line:{file[1:]}", "line:other.py"]:
        assert column(page, 1, query) == [], query


def test_torchs_ops_match_as_in_python(show):
    torch = pytest.importorskip("torch")
    with pn.record() as calls:
        pn.torch.wrap(None, lambda x: (x @ x + x).add_(1))(torch.ones(2, 2))
    page = show(calls)
    adds = ["aten.add", "aten.add_"]
    for name, ops in [("mm", ["aten.mm"]), ("matmul", ["aten.mm"]), ("add", adds)]:
        assert column(page, 2, f"op:{name}") == [call.op_name for call in calls.filter(name)] == ops


def test_an_empty_result_offers_filters_that_work(show):
    page = show(layers()[0])
    assert page.is_hidden("#help")
    for button in page.locator("#help button").all():
        assert column(page, 1, "op:relu scope:nowhere") == []
        assert page.inner_text("#unmatched") == "No call matches scope:nowhere."
        button.click()
        assert column(page, 1)
    examples = page.get_attribute("#filter", "placeholder").removeprefix("Filter: ").split(", ")
    assert [bool(column(page, 1, query)) for query in examples] == [True] * 5


def test_back_restores_the_filtered_table(show):
    page = show(layers()[0])
    page.fill("#filter", "op:relu")
    page.goto("about:blank")
    page.go_back()
    page.locator("#count", has_text="of 3").wait_for(timeout=5000)
    assert (page.input_value("#filter"), column(page, 2)) == ("op:relu", ["relu"] * 3)


def test_a_row_of_the_summary_lists_the_calls_that_it_counts(show):
    page = show(layers()[0])
    for argument, expected in [("x1", [0, 3, 6]), ("x2", [0, 1, 3, 4, 6, 7])]:
        page.locator("#casts tbody tr", has_text=argument).click()
        assert column(page, 1) == list(map(str, expected))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_keyboard_reaches_everything_and_the_selection_shows(show, theme):
    page = show(layers()[0], theme=theme)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    unselected = page.eval_on_selector("#timeline", SELECTED_PIXELS)
    press("Tab", "ArrowDown", "Enter")
    assert page.input_value("#filter") == "cast:2"
    press("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "Enter")
    assert column(page, 3) == ["model.layers.1.mlp"] * 3
    press("+")
    assert page.is_enabled("#reset")
    press("0", "Tab")
    assert page.is_disabled("#reset")
    assert page.eval_on_selector("#timeline", SELECTED_PIXELS) > unselected + 200
    press("Shift+Tab", "ArrowDown", "ArrowDown", "End", "Enter")
    assert page.inner_text(".detail").startswith("relu at")
    assert page.inner_text(".call:focus td") == "8"
    press("Home", " ")
    assert "a_weight_with_a_long_name" in page.inner_text(".detail")


@pytest.mark.parametrize("width", [1280, 480])
def test_the_page_fits_the_window(show, width):
    page = show(layers(40)[0], width)
    page.click(".call")
    boxes = "cells => cells.map(cell => cell.getBoundingClientRect().toJSON())"
    assert max(box["right"] for box in page.eval_on_selector_all("td, pre", boxes)) <= width
    casts = page.eval_on_selector_all(".call td:nth-child(7) span", boxes)
    assert max(box["height"] for box in casts) < 20  # Each cast is on one line.
    if width == 1280:
        page.evaluate("scrollTo(0, 2000)")
        assert abs(page.locator("#calls th").first.bounding_box()["y"]) <= 1


@pytest.mark.parametrize("width", [1280, 480])
def test_a_call_that_opens_at_the_windows_edge_shows_its_reasons(show, width):
    page = show(layers(40)[0], width)
    row = page.locator(".call").nth(60)
    row.evaluate("row => row.scrollIntoView({ block: 'end' })")
    row.press("Enter")
    box = page.locator(".detail").bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"] + 1


def test_an_empty_recording_opens(show):
    page = show(layers()[0][:0])
    page.press("#timeline", "ArrowDown")
    assert page.inner_text("#count") == "No calls"
