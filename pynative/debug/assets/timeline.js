"use strict";

function timeText(ns) {
  const [size, unit] = ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${(ns / size).toFixed(1)} ${unit}`;
}

// A flame chart for each thread. A span is [start, end, depth, what], where `what` is a scope's
// name or a call's index. Returns the function that draws it.
function timeline({ canvas, hover, reset, threads, nameOf, labelOf, fillOf, onPick }) {
  const LANE = 20;
  const lanes = []; // Each is a heading or a list of spans in order of time.
  let total = 1;
  for (const [label, spans] of Object.entries(threads)) {
    const top = lanes.push(label);
    for (const span of spans) {
      (lanes[top + span[2]] ??= []).push(span);
      total = Math.max(total, span[1]);
    }
  }
  let [from, to] = [0, total];
  let pressedAt = null;
  const hint = hover.textContent;
  const pen = canvas.getContext("2d");
  const timeAt = (x) => from + (x / canvas.clientWidth) * (to - from);

  function draw() {
    const height = Math.max(lanes.length, 1) * LANE + 4;
    canvas.style.height = `${height}px`;
    const width = canvas.clientWidth;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const xAt = (time) => ((time - from) / (to - from)) * width;
    pen.font = colour("mono");
    const letter = pen.measureText("m").width;
    const write = (words, x, lane, ink) => {
      pen.fillStyle = colour(ink);
      pen.fillText(words, x + 4, lane * LANE + 14);
    };
    lanes.forEach((spans, lane) => {
      if (typeof spans === "string") {
        return write(`${spans}, ${timeText(to - from)} from ${timeText(from)}`, 0, lane, "quiet");
      }
      const painted = {}; // Spans can outnumber pixels, so each colour paints a pixel once.
      for (const [start, end, , what] of spans) {
        if (end < from || start > to) continue;
        const [left, right] = [Math.max(xAt(start), 0), Math.min(xAt(end), width)];
        const fill = fillOf(what);
        if (right < painted[fill]) continue;
        painted[fill] = Math.max(right, left + 1);
        pen.fillStyle = colour(fill);
        pen.fillRect(left, lane * LANE, Math.max(right - left - 1, 1), LANE - 2);
        const room = Math.floor((right - left - 8) / letter);
        const label = labelOf(what);
        if (room >= Math.min(label.length, 3)) write(label.slice(0, room), left, lane, "ink");
      }
    });
    reset.disabled = from === 0 && to === total;
  }

  function spanAt({ offsetX, offsetY }) {
    const spans = lanes[Math.floor(offsetY / LANE)];
    const [early, late] = [timeAt(offsetX - 1), timeAt(offsetX + 1)];
    return Array.isArray(spans) && spans.find(([start, end]) => start <= late && end >= early);
  }

  function zoom(start, end) {
    [from, to] = [Math.max(start, 0), Math.min(end, total)];
    draw();
  }

  canvas.onpointerdown = (event) => {
    pressedAt = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (pressedAt !== null) {
      draw();
      pen.fillStyle = "#8884";
      pen.fillRect(pressedAt, 0, event.offsetX - pressedAt, canvas.clientHeight);
      return;
    }
    const span = spanAt(event);
    hover.textContent = span ? `${nameOf(span[3])}, ${timeText(span[1] - span[0])}` : hint;
  };
  canvas.onpointerup = (event) => {
    if (pressedAt === null) return;
    const [left, right] = [pressedAt, event.offsetX].sort((a, b) => a - b);
    pressedAt = null;
    if (right - left > 4) return zoom(timeAt(left), timeAt(right));
    const span = spanAt(event);
    if (span) onPick(span[3]);
    draw();
  };
  canvas.onpointercancel = () => (pressedAt = null);
  canvas.onpointerleave = () => (hover.textContent = hint);
  reset.onclick = () => zoom(0, total);
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return draw;
}
