"use strict";

function timeText(ns) {
  const [size, unit] = ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${(ns / size).toFixed(1)} ${unit}`;
}

// A flame chart for each thread. A span is [start, end, depth, what], where `what` is a scope's
// name or a call's index. Returns the function that draws it.
function timeline(options) {
  const { canvas, hover, reset, threads, nameOf, labelOf, onPick } = options;
  const { coloursOf, isSelected, standsOut } = options;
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
  let cursor = { lane: 1, index: 0 }; // The span that the keyboard is on.
  const hint = hover.textContent;
  const pen = canvas.getContext("2d");
  const timeAt = (x) => from + (x / canvas.clientWidth) * (to - from);
  const isInView = ([start, end]) => end >= from && start <= to;
  const atCursor = () => lanes[cursor.lane]?.[cursor.index];
  const describe = (span) => {
    hover.textContent = span ? `${nameOf(span[3])}, ${timeText(span[1] - span[0])}` : hint;
  };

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
    const endsOf = ([start, end]) => [Math.max(xAt(start), 0), Math.min(xAt(end), width)];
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
      const paint = (span, least) => {
        const [left, right] = endsOf(span);
        const [fill, ink] = coloursOf(span[3]);
        if (right < painted[fill]) return;
        painted[fill] = Math.max(right, left + 1);
        pen.fillStyle = colour(fill);
        pen.fillRect(left, lane * LANE, Math.max(right - left - 1, least), LANE - 2);
        const room = Math.floor((right - left - 8) / letter);
        const label = labelOf(span[3]);
        if (room >= Math.min(label.length, 3)) write(label.slice(0, room), left, lane, ink);
      };
      // What matters most is painted last and wider, so that no neighbour hides it.
      const layers = [[], [], []];
      for (const span of spans.filter(isInView)) {
        layers[isSelected(span[3]) ? 2 : standsOut(span[3]) ? 1 : 0].push(span);
      }
      layers.forEach((layer, rank) => layer.forEach((span) => paint(span, 2 ** rank)));
    });
    if (canvas.matches(":focus-visible") && atCursor() && isInView(atCursor())) {
      const [left, right] = endsOf(atCursor());
      for (const [name, lineWidth] of [["page", 4], ["ink", 2]]) {
        Object.assign(pen, { strokeStyle: colour(name), lineWidth });
        pen.strokeRect(left, cursor.lane * LANE, Math.max(right - left - 1, 4), LANE - 2);
      }
    }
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

  // Show `length` nanoseconds around the cursor.
  function centre(length) {
    const [start, end] = atCursor();
    length = Math.min(Math.max(length, 1000), total);
    const left = Math.min(Math.max((start + end - length) / 2, 0), total - length);
    zoom(left, left + length);
  }

  function moveTo(lane, index) {
    cursor = { lane, index: Math.min(Math.max(index, 0), lanes[lane].length - 1) };
    describe(atCursor());
    if (isInView(atCursor())) draw();
    else centre(to - from);
    const panel = canvas.parentElement;
    const [least, most] = [(lane + 1) * LANE - panel.clientHeight, (lane - 1) * LANE];
    panel.scrollTop = Math.min(Math.max(panel.scrollTop, least), most);
  }

  // Go to the next lane up or down, and to its first span that ends after the cursor's starts.
  function changeLane(step) {
    const lane = cursor.lane + (typeof lanes[cursor.lane + step] === "string" ? 2 * step : step);
    if (!lanes[lane]) return;
    const index = lanes[lane].findIndex(([, end]) => end > Math.max(atCursor()[0], from));
    moveTo(lane, index < 0 ? Infinity : index);
  }

  const KEYS = {
    ArrowLeft: () => moveTo(cursor.lane, cursor.index - 1),
    ArrowRight: () => moveTo(cursor.lane, cursor.index + 1),
    ArrowUp: () => changeLane(-1),
    ArrowDown: () => changeLane(1),
    Home: () => moveTo(cursor.lane, 0),
    End: () => moveTo(cursor.lane, Infinity),
    Enter: () => onPick(atCursor()[3]),
    " ": () => onPick(atCursor()[3]),
    "+": () => centre((to - from) / 2),
    "=": () => centre((to - from) / 2),
    "-": () => centre((to - from) * 2),
    0: () => zoom(0, total),
  };
  canvas.onkeydown = (event) => {
    const isBrowsers = event.ctrlKey || event.metaKey || event.altKey;
    if (isBrowsers || !KEYS[event.key] || !atCursor()) return;
    event.preventDefault();
    KEYS[event.key]();
  };
  canvas.onfocus = canvas.onblur = () => {
    describe(canvas.matches(":focus-visible") && atCursor());
    draw();
  };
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
    describe(spanAt(event));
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
  canvas.onpointerleave = () => describe(null);
  reset.onclick = () => zoom(0, total);
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return draw;
}
