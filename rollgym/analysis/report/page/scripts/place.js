// Where the reader is: going somewhere, and staying there while the page changes.

// A card counts as in view if this much of it is.
const LEAST_PIXELS = 100;
// As in the style. Then the open group is below the list, and scrolls with the window.
const oneColumn = matchMedia("(max-width: 800px)");

const topOf = (node) => node.getBoundingClientRect().top;
const bottomOf = (node) => node.getBoundingClientRect().bottom;
const isBelowWindow = (node) => topOf(node) > innerHeight - LEAST_PIXELS;

function jumpTo(target) {
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

function scrollGroupToCard(card) {
  if (bottomOf(card) < topOf(group) + LEAST_PIXELS || topOf(card) > bottomOf(group) - LEAST_PIXELS) {
    scrollWithin(group, card, CARD_PIXELS);
  }
}

function jumpToCard() {
  if (oneColumn.matches) byId("reader").scrollIntoView();
  else byId("browser").scrollIntoView({ block: "nearest" });
  const card = chosenCard();
  if (!card) return;
  scrollGroupToCard(card);
  if (isBelowWindow(card)) card.scrollIntoView();
  card.focus({ preventScroll: true });
}

// Runs `change`, which gives the chosen card another width, and keeps its first visible line where it was.
function keepingPlaceInCard(change) {
  const card = chosenCard();
  const edge = Math.max(topOf(group), 0);
  const parts = [...(card?.querySelectorAll("header, dd, .fold, .tokens > span, .text") ?? [])];
  const part = parts.find((candidate) => bottomOf(candidate) > edge);
  if (!part || topOf(part) > bottomOf(group)) {
    change();
    if (card) scrollWithin(group, card, CARD_PIXELS);
    return;
  }
  // Text that is not split into tokens is one tall part.
  const share = Math.max((edge - topOf(part)) / (bottomOf(part) - topOf(part)), 0);
  const line = () => topOf(part) + share * (bottomOf(part) - topOf(part));
  const before = line();
  change();
  (oneColumn.matches ? window : group).scrollBy(0, line() - before);
}

// A selector that finds the same element in a later version of the page, though others came before it.
function selectorOf(node) {
  if (node.id) return `#${CSS.escape(node.id)}`;
  for (const name of ["data-key", "name"]) {
    if (node.hasAttribute(name)) return `${node.localName}[${name}="${CSS.escape(node.getAttribute(name))}"]`;
  }
  if (node === document.body) return "body";
  const parent = selectorOf(node.parentElement);
  if (node.dataset.episode) return `${parent} > [data-episode="${CSS.escape(node.dataset.episode)}"]`;
  return `${parent} > :nth-child(${[...node.parentElement.children].indexOf(node) + 1})`;
}

// Elements that are in a box's view, each with its distance from the top. The best to hold on to come first.
function anchorsIn(box, candidates) {
  const [top, bottom] = box === window ? [0, innerHeight] : [topOf(box), bottomOf(box)];
  const visible = candidates.filter((node) => node && bottomOf(node) > top && topOf(node) < bottom);
  return visible.map((node) => [selectorOf(node), topOf(node) - top]);
}

function scrollToAnchor(box, anchors) {
  const [selector, distance] = anchors.find(([candidate]) => document.querySelector(candidate)) ?? [];
  if (selector) box.scrollBy(0, topOf(document.querySelector(selector)) - (box === window ? 0 : topOf(box)) - distance);
}

// Everything about the reader's place that the address does not hold.
function currentPlace() {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const cards = [chosenCard(), ...all(".sample")];
  const blocks = all("section, .finding, #curves, #figures > details, #browser");
  const atMiddle = blocks.filter((node) => topOf(node) < innerHeight / 2).reverse();
  const inWindow = [...(oneColumn.matches ? cards : []), ...atMiddle];
  const boxes = all("#list, #group, .table, .changes, .question, dd, .text");
  const focused = document.activeElement ?? document.body;
  return {
    opened: all("details[open]").map(selectorOf),
    scrolled: boxes.filter((box) => box.scrollTop || box.scrollLeft).map((box) => [selectorOf(box), box.scrollLeft, box.scrollTop]),
    // A box that is at its top stays there, so that what is new at the top shows.
    inList: list.scrollTop ? anchorsIn(list, [...list.children]) : [],
    inGroup: group.scrollTop ? anchorsIn(group, cards) : [],
    inWindow: scrollY ? anchorsIn(window, inWindow) : [],
    scrollY,
    focused: selectorOf(focused),
    caret: focused.localName === "input" && [focused.selectionStart, focused.selectionEnd, focused.selectionDirection],
  };
}

function returnTo(place) {
  for (const selector of place.opened) document.querySelector(selector)?.setAttribute("open", "");
  const focused = document.querySelector(place.focused);
  focused?.focus({ preventScroll: true });
  if (place.caret) focused?.setSelectionRange(...place.caret);
  for (const box of [list, group]) box.scrollTop = 0;
  for (const [selector, left, top] of place.scrolled) document.querySelector(selector)?.scrollTo(left, top);
  scrollTo(0, place.scrollY);
  scrollToAnchor(list, place.inList);
  scrollToAnchor(group, place.inGroup);
  scrollToAnchor(window, place.inWindow);
}
