"use strict";

// Recorded text reaches the document through textContent alone, so it is never parsed as HTML.

const PAGE = 100; // Rows in the document at once, however long the recording is.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const kinds = data.kinds.map((texts) => {
  const [op, scope, line, , , casts, path, detail] = texts;
  const cells = texts.slice(0, 6);
  const words = `${cells.join("\n")}\n${detail}`.toLowerCase();
  return { op, scope, line, casts, path, detail, cells, words, matches: true };
});
const kindOf = (call) => kinds[data.calls[call][0]];
const isScope = (what) => typeof what === "string";
let found = []; // The indices of the calls that pass the filter.
let first = 0; // Where in `found` the page starts.

const FIELDS = new Map([
  ["op", (kind, name) => kind.op === name],
  ["line", (kind, line) => kind.line === line],
  ["scope", (kind, name) => `${kind.scope}.`.startsWith(`${name}.`)],
]);

// A query is terms that must all hold. Double quotes keep spaces in one, and "" is a quote.
const quoted = (value) => (/[\s"]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value);

function parse(query) {
  const terms = query.matchAll(/(?:(op|line|scope):)?(?:"((?:[^"]|"")*)"|(\S+))/g);
  return Array.from(terms, ([, field, inQuotes, bare]) => {
    const value = bare ?? inQuotes.replaceAll('""', '"');
    const lower = value.toLowerCase();
    return field ? (kind) => FIELDS.get(field)(kind, value) : (kind) => kind.words.includes(lower);
  });
}

function filter() {
  const tests = parse(byId("filter").value);
  if (byId("only-casts").checked) tests.push((kind) => kind.casts !== "");
  for (const kind of kinds) kind.matches = tests.every((test) => test(kind));
  found = [...data.calls.keys()].filter((call) => kindOf(call).matches);
  turnTo(0);
  drawTimeline();
}

function search(query) {
  byId("filter").value = query;
  byId("only-casts").checked = false;
  filter();
}

function turnTo(start) {
  first = start;
  const page = found.slice(first, first + PAGE);
  const [from, to, all] = [first + 1, first + page.length, found.length].map((count) =>
    count.toLocaleString("en"),
  );
  byId("rows").replaceChildren(...page.map(rowOf));
  byId("count").textContent = page.length ? `${from}–${to} of ${all}` : "No calls";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE >= found.length;
}

function rowOf(call) {
  const row = Object.assign(document.createElement("tr"), { className: "call" });
  for (const cell of [call, ...kindOf(call).cells, timeText(data.calls[call][1])]) {
    row.insertCell().textContent = cell;
  }
  row.setAttribute("aria-expanded", false);
  onActivate(row, () => toggle(row, kindOf(call)));
  return row;
}

function toggle(row, kind) {
  const open = row.getAttribute("aria-expanded") === "true";
  row.setAttribute("aria-expanded", !open);
  if (open) return row.nextSibling.remove();
  const below = document.createElement("tr");
  below.insertCell();
  const cell = Object.assign(below.insertCell(), { colSpan: row.cells.length - 1 });
  cell.appendChild(document.createElement("pre")).textContent = `${kind.detail}\n${kind.path}`;
  row.after(below);
}

function reveal(call) {
  if (!kindOf(call).matches) search("");
  const position = found.indexOf(call);
  turnTo(position - (position % PAGE));
  const row = byId("rows").rows[position % PAGE];
  toggle(row, kindOf(call));
  row.nextSibling.scrollIntoView({ block: "nearest" });
}

function onActivate(row, action) {
  row.tabIndex = 0;
  row.onclick = action;
  row.onkeydown = (event) => {
    if (event.key === "Enter") action();
  };
}

function fillOf(what) {
  if (isScope(what)) return "rule";
  const kind = kindOf(what);
  if (!kind.matches) return "panel";
  return kind.casts ? "warn-fill" : "accent-fill";
}

const drawTimeline = timeline({
  canvas: byId("timeline"),
  hover: byId("hover"),
  reset: byId("reset"),
  threads: data.threads,
  nameOf: (what) => (isScope(what) ? what : kindOf(what).op),
  labelOf: (what) => (isScope(what) ? what : kindOf(what).op).split(".").at(-1),
  fillOf,
  onPick: (what) => (isScope(what) ? search(`scope:${quoted(what)}`) : reveal(what)),
});

for (const row of document.querySelectorAll("#casts tbody tr")) {
  const [line, op] = Array.from(row.cells, (cell) => quoted(cell.textContent));
  onActivate(row, () => search(`line:${line} op:${op}`));
}
byId("filter").oninput = byId("only-casts").onchange = filter;
byId("previous").onclick = () => turnTo(first - PAGE);
byId("next").onclick = () => turnTo(first + PAGE);
filter();
