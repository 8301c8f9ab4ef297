// Charts of a figure by training step: one for each split, with a line for each source of each run.
// Runs of several checkpoints share one chart, whose lines belong to no run.

const CHART = { height: 230, leastWidth: 240, top: 10, right: 14, bottom: 36, left: 58 };
const HUES = [215, 28, 145, 280, 350, 185, 55, 315];
const DASHES = ["none", "6 4", "2 3", "9 3 2 3"];
// A line with more points than this has no dots.
const MOST_DOTS = 40;
const curveSources = distinct(curves.filter((curve) => !curve.pooled).map((curve) => curve.source));
const curveFigures = distinct(curves.flatMap((curve) => Object.keys(curve.values)));

// A source has the same colour in every chart, and a run the same dashes.
function strokeOf(curve) {
  const number = curveSources.indexOf(curve.source);
  const hue = HUES[number % HUES.length];
  const lightness = number < HUES.length ? 46 : 68;
  return {
    stroke: curve.pooled ? "currentColor" : `hsl(${hue} 70% ${lightness}%)`,
    "stroke-dasharray": DASHES[Math.max(runs.indexOf(curve.run), 0) % DASHES.length],
    "stroke-width": 1.8,
    fill: "none",
  };
}

function showKey(curve, suffix = "") {
  const line = svgElement("line", { x1: 0, x2: 20, y1: 4, y2: 4, ...strokeOf(curve) });
  const swatch = svgElement("svg", { class: "swatch", width: 20, height: 8 }, line);
  return element("div", {}, swatch, dotted(runs.length > 1 && curve.run, curve.source) + suffix);
}

function pointsOf(curve, figure) {
  const values = Object.hasOwn(curve.values, figure) ? curve.values[figure] : [];
  const rangeAt = (at) => (Object.hasOwn(curve.ranges[at], figure) ? curve.ranges[at][figure] : null);
  const points = values.map((value, at) => ({ step: curve.steps[at], value, episodes: curve.episodes[at], range: rangeAt(at) }));
  return points.filter((point) => point.value !== null);
}

// An axis for one value. It runs from 0, and leaves the value off its foot unless that is 0.
function spanAroundValue(value) {
  if (value >= 0 && value <= 1) return [0, 1];
  return [Math.min(0, 2 * value), Math.max(0, 2 * value)];
}

const spanAroundStep = (step) => [Math.max(step - 1, 0), step + 1];

// About `count` round numbers that span the values, at least `leastGap` apart.
function ticksFor(values, count, spanAround, leastGap = 0) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (high === low) [low, high] = spanAround(low);
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = [];
  for (let n = Math.floor(low / gap); n <= Math.ceil(high / gap); n++) ticks.push(n * gap);
  return ticks;
}

// Maps the span of the ticks to the pixels from `start` to `end`.
const scale = (ticks, start, end) => (value) => start + ((end - start) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);

function drawAxes(chart, figure, { x, y, xTicks, yTicks }) {
  const [left, right, bottom, top] = [x(xTicks[0]), x(xTicks.at(-1)), y(yTicks[0]), y(yTicks.at(-1))];
  const label = (attributes, text) => svgElement("text", { "text-anchor": "middle", ...attributes }, text);
  for (const value of yTicks) {
    chart.append(
      svgElement("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      label({ class: "y tick", x: left - 6, y: y(value) + 4, "text-anchor": "end" }, String(Number(value.toPrecision(10)))),
    );
  }
  for (const step of xTicks) {
    chart.append(
      svgElement("line", { class: "axis", x1: x(step), x2: x(step), y1: bottom, y2: bottom + 4 }),
      label({ class: "x tick", x: x(step), y: bottom + 16 }, String(step)),
    );
  }
  chart.append(
    svgElement("path", { class: "axis", d: `M${left} ${top}V${bottom}H${right}`, fill: "none" }),
    label({ x: (left + right) / 2, y: bottom + 31 }, "step"),
    label({ transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }, figure),
  );
}

function drawLine(chart, { curve, points }, { x, y }) {
  const stroke = strokeOf(curve);
  const pixels = points.map((point) => [x(point.step), y(point.value)]);
  chart.append(svgElement("polyline", { points: pixels.join(" "), ...stroke }));
  for (const { step, range } of points.filter((point) => point.range)) {
    const ends = { x1: x(step), x2: x(step), y1: y(range[0]), y2: y(range[1]) };
    chart.append(svgElement("line", { class: "range", ...ends, stroke: stroke.stroke, "stroke-width": 5, opacity: 0.3 }));
  }
  if (points.length > MOST_DOTS) return;
  for (const [cx, cy] of pixels) chart.append(svgElement("circle", { cx, cy, r: 2.5, fill: stroke.stroke }));
}

// Shows each line's value at the step under the pointer, or at the one that the arrow keys reach.
function addReadout(frame, chart, lines, { x }, onStep) {
  const steps = distinct(lines.flatMap((line) => line.points.map((point) => point.step))).sort((a, b) => a - b);
  const rule = svgElement("line", { class: "rule", y1: CHART.top, y2: CHART.height - CHART.bottom, visibility: "hidden" });
  const readout = element("div", { className: "readout", role: "status", hidden: true });
  let current = steps.at(-1);

  function showStep(step) {
    current = step;
    readout.replaceChildren(element("strong", {}, dotted(`step ${step}`, checkpoints && runs[checkpoints.indexOf(step)])));
    for (const { curve, points } of lines) {
      const point = points.find((candidate) => candidate.step === step);
      if (point) readout.append(showKey(curve, `: ${short(point.value)} (${counted(point.episodes, "episode")})${couldBe(point.range)}`));
    }
    const onLeft = x(step) > frame.clientWidth / 2;
    readout.style.left = onLeft ? `${CHART.left + 8}px` : "";
    readout.style.right = onLeft ? "" : `${CHART.right}px`;
    readout.hidden = false;
    for (const name of ["x1", "x2"]) rule.setAttribute(name, x(step));
    rule.setAttribute("visibility", "visible");
  }

  function showNearest(event) {
    const distance = (step) => Math.abs(x(step) - (event.clientX - chart.getBoundingClientRect().left));
    showStep(steps.reduce((best, step) => (distance(step) < distance(best) ? step : best)));
  }

  function hide() {
    readout.hidden = true;
    rule.setAttribute("visibility", "hidden");
  }

  chart.onpointermove = chart.onpointerdown = showNearest;
  // A finger cannot hover, so its tap shows the values, and they stay.
  chart.onpointerleave = (event) => event.pointerType === "touch" || hide();
  chart.onclick = (event) => event.pointerType === "touch" || onStep(current);
  chart.onblur = hide;
  chart.onfocus = () => showStep(current);
  chart.onkeydown = (event) => {
    const place = placeAfterKey(event, steps.indexOf(current), steps.length);
    if (place !== null) showStep(steps[place]);
    if (event.key === "Enter") onStep(current);
  };
  chart.append(rule);
  frame.append(readout);
}

// `onStep(split, step)` is called when the reader picks a step.
function showCurves(figure, onStep) {
  const lines = curves.map((curve) => ({ curve, points: pointsOf(curve, figure) })).filter((line) => line.points.length);
  const points = lines.flatMap((line) => line.points);
  const bySplit = [...groupBy(lines, (line) => line.curve.split)];
  // The frames come first, since a chart is drawn to the width that its frame gets.
  const frames = bySplit.map(([split, some]) => {
    const keys = some.map((line) => showKey(line.curve));
    return element("figure", {}, element("figcaption", {}, split && element("strong", {}, split), keys));
  });
  byId("charts").replaceChildren(...frames);
  bySplit.forEach(([split, some], at) => {
    const width = Math.max(frames[at].clientWidth, CHART.leastWidth);
    // The charts share their axes, so that training and validation can be compared by eye.
    const xTicks = ticksFor(points.map((point) => point.step), width / 70, spanAroundStep, 1);
    const yTicks = ticksFor(points.flatMap((point) => [point.value, ...(point.range ?? [])]), 5, spanAroundValue);
    const x = scale(xTicks, CHART.left, width - CHART.right);
    const y = scale(yTicks, CHART.height - CHART.bottom, CHART.top);
    const label = `${dotted(split, figure)} by step. The arrow keys read its values.`;
    const chart = svgElement("svg", { class: "chart", width, height: CHART.height, tabindex: 0, role: "img", "aria-label": label });
    drawAxes(chart, figure, { x, y, xTicks, yTicks });
    for (const line of some) drawLine(chart, line, { x, y });
    frames[at].append(chart);
    addReadout(frames[at], chart, some, { x }, (step) => onStep(split, step));
  });
}
