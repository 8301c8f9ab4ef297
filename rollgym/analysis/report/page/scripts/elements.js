// Making elements. Text reaches the page only as text nodes and attributes, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    if (child) made.append(child);
  }
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A number to three decimals, or to three digits if it is so small that it would look like 0.
function short(number) {
  if (number === null) return "none";
  return String(Number(Math.abs(number) < 0.001 ? number.toPrecision(3) : number.toFixed(3)));
}

// The words that follow a mean, if failed episodes leave it a range.
const couldBe = (range) => (range ? ` (could be ${range.map(short).join(" to ")})` : "");

const withCommas = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${withCommas(count)} ${noun}${count === 1 ? "" : "s"}`;
const dotted = (...facts) => facts.filter(Boolean).join(" · ");
const distinct = (values) => [...new Set(values)];

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const ARROW_STEPS = {
  ArrowDown: 1, ArrowRight: 1, PageDown: 10, End: Infinity,
  ArrowUp: -1, ArrowLeft: -1, PageUp: -10, Home: -Infinity,
};

// The place among `count` that a key moves to from `place`, or null if the key does not move.
function placeAfterKey(event, place, count) {
  // With Alt or Meta, an arrow is the browser's Back or Forward.
  if (!(event.key in ARROW_STEPS) || event.altKey || event.metaKey) return null;
  event.preventDefault();
  return Math.min(Math.max(place + ARROW_STEPS[event.key], 0), count - 1);
}

// Makes `stop` the only one of a container's buttons that Tab stops at.
function setTabStop(container, stop = container.querySelector("button")) {
  for (const button of container.querySelectorAll("button")) button.tabIndex = button === stop ? 0 : -1;
}

// Lets the arrow keys move among a container's buttons, so that Tab can pass them all at once.
function moveWithArrows(container, onMove = () => {}) {
  setTabStop(container);
  container.addEventListener("keydown", (event) => {
    const buttons = [...container.querySelectorAll("button")];
    const button = buttons[placeAfterKey(event, buttons.indexOf(event.target), buttons.length)];
    if (!button) return;
    setTabStop(container, button);
    button.focus();
    onMove(button);
  });
}

// Scrolls a box, and not the page around it, until the top `height` pixels of a child show.
function scrollWithin(box, child, height) {
  const top = child.offsetTop;
  height = Math.min(height, box.clientHeight);
  if (top < box.scrollTop) box.scrollTop = top;
  else if (top + height > box.scrollTop + box.clientHeight) box.scrollTop = top + height - box.clientHeight;
}
