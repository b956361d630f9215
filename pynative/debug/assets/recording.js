"use strict";

// Recorded text reaches the document through textContent alone, so it is never parsed as HTML.

const PAGE = 100; // Rows in the document at once, however long the recording is.
const byId = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const data = JSON.parse(byId("data").textContent);
const kinds = data.kinds.map((texts, index) => {
  const [op, scope, line, , , casts, path, detail] = texts;
  const [aliases, castRows] = data.keys[index];
  const cells = texts.slice(0, 6);
  const words = `${cells.join("\n")}\n${detail}`.toLowerCase();
  return { op, names: [op, ...aliases], scope, line, casts, castRows, path, detail, cells, words };
});
const kindOf = (call) => kinds[data.calls[call][0]];
const isScope = (what) => typeof what === "string";
const castRows = [...document.querySelectorAll("#casts tbody tr")];
const opened = new Set(); // The calls whose details are shown.
let terms = [];
let found = []; // The indices of the calls that pass the filter.
let first = 0; // Where in `found` the page starts.

function filter() {
  terms = parse(byId("filter").value, kinds);
  if (byId("only-casts").checked) {
    terms.push({ text: "“with casts only”", test: (kind) => kind.casts !== "" });
  }
  for (const kind of kinds) kind.matches = terms.every(({ test }) => test(kind));
  found = [...data.calls.keys()].filter((call) => kindOf(call).matches);
  castRows.forEach((row, i) => row.setAttribute("aria-current", hasTerm("cast", `${i + 1}`)));
  const unmatched = terms.filter(({ test }) => !kinds.some(test)).map(({ text }) => text);
  byId("help").hidden = found.length > 0 || kinds.length === 0;
  byId("unmatched").textContent = unmatched.length
    ? `No call matches ${unmatched.join(" or ")}.`
    : "No call matches all of these terms together.";
  turnTo(0);
}

const hasTerm = (field, value) => terms.some((t) => t.field === field && t.value === value);

function search(query) {
  byId("filter").value = query;
  byId("only-casts").checked = false;
  filter();
}

// The help shows each form of term with an example that finds calls in this recording.
function showExamples() {
  const deepest = kinds.reduce((a, b) => (b.scope.length > a.scope.length ? b : a));
  const { op, scope, line, cells } = kinds.find((kind) => kind.casts) ?? deepest;
  const parts = (scope || deepest.scope).split(".");
  const examples = {
    op: [op.split(".").at(-1)],
    scope: [parts.at(-1), parts.length > 2 && `${parts[0]}.*.${parts.at(-1)}`, parts.join(".")],
    line: [line.match(/\d+$/)?.[0], line],
    cast: [castRows.length > 0 && "1"],
    text: [cells[4].split("[")[0]],
  };
  const hints = [];
  for (const [field, values] of Object.entries(examples)) {
    const prefix = field === "text" ? "" : `${field}:`;
    const queries = [...new Set(values.filter(Boolean))].map((value) => prefix + quoted(value));
    for (const query of queries) {
      const button = byId(`help-${field}`).appendChild(element("button", { textContent: query }));
      button.onclick = () => {
        search(query);
        byId("filter").focus();
      };
    }
    if (queries.length) hints.push(queries[0]);
    else byId(`help-${field}`).remove();
  }
  byId("filter").placeholder = `Filter: ${hints.join(", ")}`;
}

function turnTo(start) {
  first = start;
  const page = found.slice(first, first + PAGE);
  const [from, to, all] = [first + 1, first + page.length, found.length].map((count) =>
    count.toLocaleString("en"),
  );
  const rows = page.map(rowOf);
  opened.clear();
  byId("rows").replaceChildren(...rows);
  makeSelectable(rows, (i) => toggle(rows[i], page[i]));
  byId("count").textContent = page.length ? `${from}–${to} of ${all}` : "No calls";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE >= found.length;
  drawTimeline();
}

function rowOf(call) {
  const row = element("tr", { className: "call" });
  for (const text of [`${call}`, ...kindOf(call).cells, timeText(data.calls[call][1])]) {
    // A line breaks between the items of a list or the parts of a name, if it can.
    const pieces = text.split(/(?<=, )(?![^[]*\])|(?<=\D\.)/).filter(Boolean);
    row.insertCell().append(...pieces.map((textContent) => element("span", { textContent })));
  }
  row.setAttribute("aria-expanded", false);
  return row;
}

function toggle(row, call) {
  if (opened.delete(call)) {
    row.nextSibling.remove();
  } else {
    opened.add(call);
    const below = element("tr", { className: "detail" });
    const cell = Object.assign(below.insertCell(), { colSpan: row.cells.length });
    // Each line is a block, so that the rest of a long line is indented under its start.
    const lines = `${kindOf(call).detail}\n${kindOf(call).path}`.split("\n");
    cell.append(...lines.map((textContent) => element("pre", { textContent })));
    row.after(below);
    for (const each of [below, row]) each.scrollIntoView({ block: "nearest" });
  }
  row.setAttribute("aria-expanded", opened.has(call));
  drawTimeline();
}

function reveal(call) {
  if (!kindOf(call).matches) search("");
  const position = found.indexOf(call);
  turnTo(position - (position % PAGE));
  const row = byId("rows").rows[position % PAGE];
  toggle(row, call);
  row.focus();
}

// A table is one stop for Tab. The arrow keys move between its rows.
function makeSelectable(rows, select) {
  rows.forEach((row, i) => {
    row.tabIndex = i === 0 ? 0 : -1;
    row.onfocus = () => rows.forEach((each) => (each.tabIndex = each === row ? 0 : -1));
    row.onclick = () => select(i);
    row.onkeydown = (event) => {
      const next = { ArrowUp: i - 1, ArrowDown: i + 1, Home: 0, End: rows.length - 1 }[event.key];
      if (next !== undefined) rows[next]?.focus();
      else if (event.key === "Enter" || event.key === " ") select(i);
      else return;
      event.preventDefault();
    };
  });
}

const isSelected = (what) => (isScope(what) ? hasTerm("scope", what) : opened.has(what));

// The fill of a span, and the colour of its label.
function coloursOf(what) {
  if (isSelected(what)) return ["ink", "page"];
  if (isScope(what)) return ["rule", "ink"];
  const kind = kindOf(what);
  if (!kind.matches) return ["panel", "quiet"];
  const hue = kind.casts ? "warn" : "accent";
  return terms.length ? [hue, "page"] : [`${hue}-fill`, "ink"];
}

const drawTimeline = timeline({
  canvas: byId("timeline"),
  hover: byId("hover"),
  reset: byId("reset"),
  threads: data.threads,
  nameOf: (what) => (isScope(what) ? what : `${kindOf(what).op}, call ${what}`),
  labelOf: (what) => (isScope(what) ? what : kindOf(what).op).split(".").at(-1),
  coloursOf,
  isSelected,
  standsOut: (what) => !isScope(what) && terms.length > 0 && kindOf(what).matches,
  onPick: (what) => (isScope(what) ? search(`scope:${quoted(what)}`) : reveal(what)),
});

function turnBy(step, button, other) {
  turnTo(first + step);
  if (button.disabled) other.focus(); // A disabled button would drop the focus.
}

makeSelectable(castRows, (i) => search(`cast:${i + 1}`));
if (kinds.length) showExamples();
byId("filter").oninput = byId("only-casts").onchange = filter;
byId("previous").onclick = () => turnBy(-PAGE, byId("previous"), byId("next"));
byId("next").onclick = () => turnBy(PAGE, byId("next"), byId("previous"));
// After Back, the browser restores the filter's text once this script has run, with no event.
addEventListener("pageshow", (event) => event.persisted || setTimeout(filter));
filter();
