"use strict";
// Text reaches the page only as text nodes and attributes, never as markup.
const { episodes, prompts, curves } = JSON.parse(document.getElementById("data").textContent);
const [filters, list, group] = ["filters", "list", "group"].map((id) => document.getElementById(id));
const fields = filters.elements;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

const short = (number) => (number === null ? "none" : String(+number.toFixed(3)));
const name = (e) => `${e.source}/${e.task_id}${e.step === null ? "" : ` @${e.step}`}`;

function showSegment(segment) {
  const tokens = element("p", { className: "tokens" });
  segment.pieces.forEach((piece, at) => {
    const token = element("span", { className: segment.origin }, piece);
    if (segment.ids) {
      const logprob = segment.logprobs[at];
      token.title = `id ${segment.ids[at]}${logprob === undefined ? "" : `, log-prob ${logprob}`}`;
      if (logprob) token.style.setProperty("--doubt", (0.6 * (1 - Math.exp(logprob / 2))).toFixed(2));
    }
    tokens.append(token);
  });
  if (segment.origin === "text") return [tokens];
  const facts = [
    segment.origin === "env" ? "tool" : "model",
    segment.tokens !== null && `${segment.tokens} tokens`,
    segment.seconds !== null && `${segment.seconds < 1 ? `${short(Math.round(segment.seconds * 1e4) / 10)} ms` : `${short(segment.seconds)} s`}`,
    segment.finish && `ended by ${segment.finish}`,
    segment.reward !== null && `turn reward ${short(segment.reward)}`,
    segment.cut && `${segment.cut} cut`,
  ];
  const beam = segment.ranked.map(([text, logprob]) => element("p", { className: "tokens quiet" }, `${short(logprob)} ${text}`));
  return [element("p", { className: "caption" }, facts.filter(Boolean).join(" · ")), tokens, ...beam];
}

function showSample(episode, chosen) {
  const run = fields.run.hidden ? "" : `${episode.run} `;
  const status = [episode.status, episode.reason].filter(Boolean).join(": ");
  const metrics = Object.entries(episode.metrics).map(([metric, value]) => `${metric}\u00a0${short(value)}`);
  return element(
    "article",
    { className: chosen ? "sample chosen" : "sample" },
    element("h3", {}, `${run}#${episode.sample} · reward ${short(episode.reward)} · `, element("span", { className: episode.status }, status)),
    element("p", { className: "caption" }, metrics.join(" · ")),
    episode.segments.flatMap(showSegment),
  );
}

function open(chosen) {
  const siblings = episodes.filter((episode) => episode.group === chosen.group);
  const prompt = element("details", {}, element("summary", {}, `The prompt of ${name(chosen)}`), element("p", { className: "tokens" }, prompts[chosen.prompt]));
  const samples = siblings.map((episode) => showSample(episode, episode === chosen));
  group.replaceChildren(prompt, element("div", { className: "samples" }, samples));
  const card = samples[siblings.indexOf(chosen)];
  group.scrollTo(Math.max(0, card.offsetLeft + card.offsetWidth - group.offsetLeft - group.clientWidth), 0);
  for (const episode of episodes) episode.row.classList.toggle("open", episode.group === chosen.group);
}

function matches(episode) {
  const [least, most] = [fields.least.valueAsNumber, fields.most.valueAsNumber];
  const ranged = !(isNaN(least) && isNaN(most));
  if (ranged && (episode.reward === null || episode.reward < least || episode.reward > most)) return false;
  if (["run", "status", "source"].some((field) => fields[field].value && fields[field].value !== episode[field])) return false;
  const text = fields.text.value.toLowerCase();
  if (!text) return true;
  episode.text ??= [name(episode), prompts[episode.prompt], episode.segments.flatMap((s) => s.pieces).join("")].join("\n").toLowerCase();
  return episode.text.includes(text);
}

function refilter() {
  const found = episodes.filter(matches);
  list.replaceChildren(...found.map((episode) => episode.row));
  document.getElementById("matches").textContent = `${found.length} episodes`;
  if (found.length) open(found[0]);
  else group.replaceChildren();
}

function drawCurves() {
  const svg = (tag, attributes, text = "") => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
    made.textContent = text;
    return made;
  };
  const range = (axis) => curves.flatMap((curve) => curve.points).reduce(([low, high], p) => [Math.min(low, p[axis]), Math.max(high, p[axis])], [Infinity, -Infinity]);
  const [[first, last], [low, high]] = [range(0), range(1)];
  const x = (step) => 44 + (470 * (step - first)) / (last - first || 1);
  const y = (reward) => 140 - (130 * (reward - low)) / (high - low || 1);
  const chart = svg("svg", { width: 530, height: 162, role: "img", "aria-label": "Reward by step" });
  for (const reward of [low, high]) chart.append(svg("text", { x: 38, y: y(reward) + 4, "text-anchor": "end" }, short(reward)));
  chart.append(svg("text", { x: x(first), y: 158 }, `step ${first}`), svg("text", { x: x(last), y: 158, "text-anchor": "end" }, `step ${last}`));
  const keys = curves.map((curve, at) => {
    const colour = `hsl(${(215 + 137 * at) % 360} 65% 50%)`;
    chart.append(svg("polyline", { points: curve.points.map(([s, r]) => `${x(s)},${y(r)}`).join(" "), fill: "none", stroke: colour, "stroke-width": 1.6 }));
    return element("span", { style: `color: ${colour}` }, curve.name);
  });
  const figure = document.getElementById("curves");
  figure.append(element("figcaption", {}, "Reward by step: ", keys), chart);
  figure.hidden = false;
}

for (const field of ["run", "status", "source"]) {
  const values = [...new Set(episodes.map((episode) => episode[field]))].sort();
  fields[field].append(...values.map((value) => new Option(value, value)));
  fields[field].hidden = field === "run" && values.length < 2;
}
for (const episode of episodes) {
  const outcome = element("span", { className: episode.status }, episode.reward === null ? episode.status : short(episode.reward));
  episode.row = element("button", { onclick: () => open(episode) }, element("span", {}, `${name(episode)} #${episode.sample}`), outcome);
}
for (const button of document.querySelectorAll("[data-episode], [data-task]")) {
  const { episode, source, task } = button.dataset;
  button.onclick = () => {
    open(episodes[episode] ?? episodes.findLast((e) => e.source === source && e.task_id === task));
    document.getElementById("episodes").scrollIntoView();
  };
}
filters.oninput = refilter;
filters.onsubmit = (event) => event.preventDefault();
if (curves.length) drawCurves();
refilter();
